"""Segment scans, from file to file."""

import argparse
import functools
import math
import re
import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from voxboost.cli.arguments import positive, sizes
from voxboost.core import files
from voxboost.core.messages import cause, printable

if TYPE_CHECKING:
    from voxboost.volume.batch import Outcome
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
    add("--patch", type=sizes, help="its size, such as 96 or 128,128,64; required")
    add("--weights", type=Path, metavar="FILE", help="a state_dict for module:factory")
    add("--spacing", type=_spacing, metavar="MM", help="resample to these voxels")
    add("--normalise", choices=["none", "zscore", "zscore-nonzero", "minmax"], help="each channel (default: none)")
    add("--regions", type=sizes, metavar="1,2,3", help="classes are sigmoids, which paint these labels in turn")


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
    assumed = None if options.orientation else "RAS"
    return recipes.Recipe([model], patch, prepare, mirror=mirror, regions=options.regions, assumed_orientation=assumed)


def _device(name: str) -> torch.device:
    try:
        return torch.empty(0, device=name).device
    except Exception as error:
        raise ValueError(f"cannot use the device {name}: {cause(error)[:200]}") from None


def run(options: argparse.Namespace) -> int:
    from rich import progress as bars
    from rich.console import Console

    from voxboost.volume import cases
    from voxboost.volume.batch import Batch

    if options.threads:
        torch.set_num_threads(options.threads)
    device, recipe = _device(options.device), _recipe(options)
    recipe.models = [model.to(device) for model in recipe.models]
    protected = [Path(each) for each in (options.model, options.weights) if each]
    planned = cases.plan(options.inputs, options.output, recipe.channels, protected)
    if not cases.is_one_file(options.output) and not options.output.is_file():
        options.output.mkdir(parents=True, exist_ok=True)
    files.check_writable(planned[0].labels)
    redo = options.overwrite or cases.is_one_file(options.output)
    pending = [case for case in planned if redo or not case.is_finished(options.probabilities)]

    out, log = (
        Console(markup=False, highlight=False, emoji=False),
        Console(stderr=True, markup=False, highlight=False, emoji=False),
    )
    if len(pending) < len(planned):
        log.print(f"Skipping {len(planned) - len(pending)} finished of {len(planned)}; --overwrite redoes them.")
    columns = (
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.TaskProgressColumn(),
        bars.TimeRemainingColumn(),
    )
    failures, terminate = 0, signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that partial files go
    try:
        with bars.Progress(
            *columns, console=log, transient=True, speed_estimate_period=3600, disable=not log.is_terminal
        ) as bar:
            task, places = bar.add_task("reading", total=len(pending)), {case.name: i for i, case in enumerate(pending)}

            def advance(case: Any, done: int, total: int) -> None:
                label = printable(f"{case.name} ({places[case.name] + 1} of {len(pending)})")
                bar.update(task, description=label, completed=places[case.name] + done / total)

            for outcome in Batch(recipe, options.overlap, options.max_voxels, options.probabilities, advance).run(
                pending
            ):
                failures += outcome.error is not None
                _report(outcome, out, with_table=len(planned) == 1)
    finally:
        signal.signal(signal.SIGTERM, terminate)
    if failures and len(planned) > 1:
        log.print(f"{failures} of {len(pending)} scans failed.")
    return int(failures > 0)


def _report(outcome: "Outcome", console: Any, with_table: bool) -> None:
    from rich import box
    from rich.table import Column, Table

    if outcome.error:
        print(printable(f"voxboost: {outcome.error}"), file=sys.stderr)
        return
    if outcome.turned_from:
        note = f"turned {outcome.case.name} from {outcome.turned_from} to RAS"
        print(printable(f"voxboost: {note}. If the model was trained otherwise, pass --orientation."), file=sys.stderr)
    if with_table:
        table = Table(Column("label", justify="right"), "name", Column("mL", justify="right"), box=box.SIMPLE_HEAD)
        for label, name, _, millilitres in (row for row in outcome.volumes if row.voxels):
            table.add_row(str(label), printable(name), f"{millilitres:,.2f}")
        console.print(table)
    print(printable(f"Wrote {outcome.case.labels}"))
