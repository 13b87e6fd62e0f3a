"""Segment scans, from file to file."""

import argparse
import functools
import math
import re
import signal
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from voxboost.cli import arguments
from voxboost.cli.arguments import positive, sizes
from voxboost.core import files
from voxboost.volume.crew import ALONE, Crew

if TYPE_CHECKING:
    from voxboost.volume.recipes import Recipe

_FOR_NNUNET = ("folds", "checkpoint", "no_postprocessing", "any_trainer")
_FOR_OTHERS = ("patch", "weights", "spacing", "normalise", "regions")


def _orientation(text: str) -> str:
    axes = text.upper().translate(str.maketrans("LPI", "RAS"))
    if text != "stored" and sorted(axes) != sorted("RAS"):
        raise argparse.ArgumentTypeError(f"{text!r} is neither 'stored' nor three directions such as RAS or LPS")
    return text if text == "stored" else text.upper()


def _overlap(text: str) -> float:
    if not re.fullmatch(r"0?\.\d+|0", text) or float(text) > 0.9:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from 0 to 0.9")
    return float(text)


def _spacing(text: str) -> tuple[float, ...]:
    values = tuple(map(float, re.split("[,x×]", text)))
    if len(values) not in (1, 3) or not all(0 < value < math.inf for value in values):
        raise argparse.ArgumentTypeError(f"{text!r} is not one or three lengths, such as 1.5 or 1,1,2.5")
    return values * (3 // len(values))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "inputs",
        nargs="+",
        type=Path,
        metavar="INPUT",
        help="a NIfTI, NRRD or MetaImage file, or a folder of scans or DICOM",
    )
    add("--model", required=True, help="an nnU-Net v2 results folder, a TorchScript or .pt2 file, or module:factory")
    add("-o", "--output", type=Path, required=True, metavar="OUT", help="a folder or, for one scan, a file")
    add(
        "--mirror",
        action=argparse.BooleanOptionalAction,
        help="average reflections, up to 8 times the work (default: as nnU-Net's trainer allowed)",
    )
    add("--overlap", type=_overlap, default=0.5, help="of neighbouring patches (default: 0.5)")
    add(
        "--orientation",
        type=_orientation,
        help="that the model was trained in, such as RAS; or 'stored' to turn nothing",
    )
    add("--probabilities", action="store_true", help="also write them, as 4D NIfTI")
    add("--overwrite", action="store_true", help="redo scans that the output folder already has")
    add(
        "--max-voxels",
        type=positive,
        default=2_000_000_000,
        metavar="N",
        help="refuse larger scans (default: 2000000000)",
    )
    add("--device", default="cpu", help="such as cuda (default: cpu)")
    add("--threads", type=positive, help="(default: torch's)")
    add = parser.add_argument_group("for nnU-Net").add_argument
    add("--folds", type=lambda text: text.split(","), metavar="0,1", help="(default: every numbered fold)")
    add("--checkpoint", metavar="NAME", help="(default: checkpoint_final.pth)")
    add("--no-postprocessing", action="store_true", help="ignore a saved postprocessing.pkl")
    add("--any-trainer", action="store_true", help="a custom trainer used the planned network unchanged")
    add = parser.add_argument_group("for other models").add_argument
    add("--patch", type=sizes, help="its size, such as 96 or 128,128,64; required, unless a .pt2 file fixes it")
    add("--weights", type=Path, metavar="FILE", help="a state_dict for module:factory")
    add("--spacing", type=_spacing, metavar="MM", help="resample to these voxels")
    add("--normalise", choices=["none", "zscore", "zscore-nonzero", "minmax"], help="each channel (default: none)")
    add("--regions", type=sizes, metavar="1,2,3", help="classes are sigmoids, which paint these labels in turn")


def _likely_channels(recipe: "Recipe") -> int | None:
    """It decides only how files are grouped. If it is wrong, the model will say so."""
    return next((each.shape[1] for each in recipe.models[0].parameters() if each.dim() == 5), None)


def _recipe(options: argparse.Namespace) -> "Recipe":
    from voxboost.integrations import model_files
    from voxboost.integrations.nnunet import folder
    from voxboost.volume import recipes

    is_nnunet = Path(options.model).is_dir()
    for name in _FOR_OTHERS if is_nnunet else _FOR_NNUNET:
        if getattr(options, name):
            raise ValueError(
                f"--{name.replace('_', '-')} is {'not' if is_nnunet else 'only'} for an nnU-Net results folder"
            )
    if is_nnunet:
        checkpoint = options.checkpoint or folder.Choices().checkpoint
        choices = (
            options.folds or (),
            checkpoint,
            options.orientation,
            not options.no_postprocessing,
            options.any_trainer,
        )
        recipe = folder.load(Path(options.model), folder.Choices(*choices))
        recipe.mirror = () if options.mirror is False else recipe.mirror
        return recipe
    model = model_files.load(options.model, options.weights)
    _, channels, *size = model_files.input_shape(model, options.model)
    options.patch = options.patch or (tuple(size) if all(size) else None)
    if len(options.patch or ()) not in (1, 3):
        raise ValueError("this model needs --patch, with one size or three")
    orientation = None if options.orientation == "stored" else options.orientation or "RAS"
    prepare = functools.partial(
        recipes.prepare_plainly,
        orientation=orientation,
        spacing=options.spacing,
        normalisation=options.normalise or "none",
    )
    patch, mirror = options.patch * (3 // len(options.patch)), (0, 1, 2) if options.mirror else ()
    if any(fixed not in (None, side) for fixed, side in zip(size, patch, strict=True)):
        raise ValueError(f"{options.model} was exported for patches of {size}, not {list(patch)}")
    assumed = None if options.orientation else "RAS"
    return recipes.Recipe([model], patch, prepare, channels, mirror, options.regions, assumed_orientation=assumed)


def _settings(options: argparse.Namespace) -> object:
    from voxboost.volume import receipts

    model = Path(options.model)
    paths = [model, *sorted(model.glob("*.json")), *sorted(model.glob("*/*.p[kt][lh]")), options.weights or model]
    chosen = (*_FOR_NNUNET, *_FOR_OTHERS, "model", "mirror", "overlap", "orientation", "probabilities")
    return receipts.describe(paths), [getattr(options, name) for name in chosen]


def run(options: argparse.Namespace) -> int:
    terminate = signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that partial files go
    try:
        with Crew.joined() as crew:
            return _segment(options, crew)
    finally:
        signal.signal(signal.SIGTERM, terminate)


def _segment(options: argparse.Namespace, crew: Crew) -> int:
    from voxboost.cli import segment_display as display
    from voxboost.volume import cases, receipts
    from voxboost.volume.batch import Batch

    if options.threads:
        torch.set_num_threads(options.threads)
    device, recipe = arguments.device(options.device), _recipe(options)
    recipe.models = [model.to(device) for model in recipe.models]
    protected = [Path(each) for each in (options.model, options.weights) if each]
    planned = cases.plan(options.inputs, options.output, recipe.channels or _likely_channels(recipe), protected)
    if not cases.is_one_file(options.output) and not options.output.is_file():
        options.output.mkdir(parents=True, exist_ok=True)
    files.check_writable(planned[0].labels)
    redo = options.overwrite or cases.is_one_file(options.output)
    settings = _settings(options)
    if not options.overwrite:
        receipts.check_unclaimed(planned, options.probabilities, named_by_user=redo)
    pending = [case for case in planned if redo or not receipts.is_finished(case, settings, options.probabilities)]
    if len(set(crew.gather(tuple(case.name for case in pending)))) > 1:
        raise ValueError("the ranks see different scans: they must share the input and output folders")
    if len(pending) < len(planned) and crew.rank == 0:
        display.note(f"skipping {len(planned) - len(pending)} finished of {len(planned)}; --overwrite redoes them.")

    by_scan = len(pending) >= crew.size
    own, failures = pending[crew.rank :: crew.size] if by_scan else pending, 0
    with display.progress_bar(own, is_shown=crew.rank == 0) as advance:
        batch = Batch(
            recipe,
            settings,
            options.overlap,
            options.max_voxels,
            options.probabilities,
            advance,
            ALONE if by_scan else crew,
        )
        for outcome in batch.run(own):
            if by_scan or crew.rank == 0:
                failures += outcome.error is not None
                display.report(outcome, with_table=len(planned) == 1)
    failures = sum(crew.gather(failures))  # `torchrun` would stop the rest as soon as one rank failed
    if failures and len(planned) > 1 and crew.rank == 0:
        display.note(f"{failures} of {len(pending)} scans failed.")
    return int(failures > 0)
