"""Segment scans, from file to file."""

import argparse
import functools
import math
import re
import signal
from pathlib import Path

import torch

from voxboost.cli.arguments import KeepLast, KeepLastSwitch, device, model_name, positive, sizes
from voxboost.cli.printing import note
from voxboost.core import files
from voxboost.core.settings import PRECISIONS
from voxboost.windows.crew import ALONE, Crew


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
    try:
        values = tuple(map(float, re.split("[,x×]", text)))
    except ValueError:
        values = ()
    if len(values) not in (1, 3) or not all(0 < value < math.inf for value in values):
        raise argparse.ArgumentTypeError(f"{text!r} is not one or three lengths, such as 1.5 or 1,1,2.5")
    return values * (3 // len(values))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.register("action", None, KeepLast)
    parser.set_defaults(overridden=())
    add = parser.add_argument
    add(
        "inputs",
        nargs="+",
        type=Path,
        metavar="INPUT",
        help="a NIfTI, NRRD or MetaImage file, or a folder of scans or DICOM",
    )
    add(
        "--model",
        type=model_name,
        required=True,
        help="an nnU-Net v2 results folder, a TorchScript or .pt2 file, or module:factory",
    )
    add("-o", "--output", type=Path, required=True, metavar="OUT", help="a folder or, for one scan, a file")
    add(
        "--mirror",
        action=KeepLastSwitch,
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
    add("--precision", choices=PRECISIONS, default="float32", help="half is faster, on a CPU (default: float32)")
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


def run(options: argparse.Namespace) -> int:
    if "--model" in options.overridden:
        raise ValueError("--model is given more than once: run the command once for each model")
    terminate = signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that partial files go
    try:
        with Crew.joined() as crew:
            return _segment(options, crew)
    finally:
        signal.signal(signal.SIGTERM, terminate)


def _segment(options: argparse.Namespace, crew: Crew) -> int:
    from voxboost.cli import segment_display as display  # these need the [segment] extra
    from voxboost.cli.segment_model import likely_channels, recipe_of
    from voxboost.cli.segment_settings import settings_of, version_1_settings
    from voxboost.scans import cases
    from voxboost.scans.batch import Batch
    from voxboost.scans.results import Request, Results

    if options.threads:
        torch.set_num_threads(options.threads)
    target, recipe = device(options.device), recipe_of(options)
    if options.precision == "half" and target.type != "cpu":
        raise ValueError("--precision half is for the CPU")
    recipe.models = [model.to(target) for model in recipe.models]
    planned = cases.plan(options.inputs, options.output, recipe.channels or likely_channels(recipe), recipe.files)
    if crew.rank == 0:
        repeats = [f"{flag} is given more than once: the last counts." for flag in sorted(options.overridden)]
        for text in (*repeats, *(recipe.notes if planned.cases else ()), *planned.notes, *planned.failures):
            note(text)
    if not planned.cases:
        return 1
    is_named = cases.is_one_file(options.output)
    _prepare_output(options.output, is_named)
    earlier = functools.partial(version_1_settings, options, recipe)
    request = Request(settings_of(options, recipe), options.probabilities, options.overwrite, is_named, earlier)
    pending = [
        case for case in planned.cases if options.overwrite or is_named or not Results(case, request).is_finished()
    ]
    if len(set(crew.gather(tuple(case.name for case in pending)))) > 1:
        raise ValueError("the ranks see different scans: they must share the input and output folders")
    if (finished := len(planned.cases) - len(pending)) and crew.rank == 0:
        note(f"skipping {finished} finished of {len(planned.cases)}; --overwrite redoes them.")

    by_scan = len(pending) >= crew.size
    own, failures = pending[crew.rank :: crew.size] if by_scan else pending, 0
    with display.progress_bar(own, is_shown=crew.rank == 0) as advance:
        batch = Batch(
            recipe, request, options.overlap, options.max_voxels, advance, ALONE if by_scan else crew, options.precision
        )
        for outcome in batch.run(own):
            if by_scan or crew.rank == 0:
                failures += outcome.error is not None
                display.report(outcome, with_table=len(planned.cases) == 1)
    # `torchrun` would stop the rest as soon as one rank failed.
    failures, tried = sum(crew.gather(failures)) + len(planned.failures), len(pending) + len(planned.failures)
    if failures and tried + finished > 1 and crew.rank == 0:
        note(f"{failures} of {tried} scans failed.")
    return int(failures > 0)


def _prepare_output(output: Path, is_one_file: bool) -> None:
    if not is_one_file and not output.is_file():
        output.mkdir(parents=True, exist_ok=True)
    files.check_writable(output if is_one_file else output / "labels.nii.gz")
    files.clear_partial(output.parent if is_one_file else output)
