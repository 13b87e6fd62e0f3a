"""Segment scans, from file to file."""

import argparse
import contextlib
import functools
import signal
import time
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from voxboost.cli.arguments import device
from voxboost.cli.printing import note, tell
from voxboost.cli.segment_options import add_arguments, joined
from voxboost.core import devices, files
from voxboost.core.messages import counted, duration
from voxboost.windows.crew import ALONE, Crew

if TYPE_CHECKING:  # `scans` needs the [segment] extra, so it is imported only after the options are read
    from voxboost.scans.cases import Plan
    from voxboost.scans.recipes import Recipe

__all__ = ["add_arguments", "joined", "run"]


def run(options: argparse.Namespace) -> int:
    terminate = signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that partial files go
    try:
        with Crew.joined() as crew, contextlib.ExitStack() as unpacked:
            start = time.perf_counter()
            recipe = _recipe(options, unpacked)
            planned = _plan(options, recipe, crew)
            return _segment(options, recipe, planned, crew, start) if planned.cases else 1
    finally:
        signal.signal(signal.SIGTERM, terminate)


def _recipe(options: argparse.Namespace, unpacked: contextlib.ExitStack) -> "Recipe":
    from voxboost.cli.segment_model import recipe_of

    if options.threads:
        torch.set_num_threads(options.threads)
    target = device(options.device)
    if options.precision == "half" and target.type not in ("cpu", "cuda"):
        raise ValueError("--precision half is for the CPU and for CUDA")
    recipe = recipe_of(options, unpacked)
    is_half_usual = devices.is_cuda(target) and recipe.for_nnunet is not None  # as in nnU-Net itself
    options.precision = options.precision or ("half" if is_half_usual else "float32")
    for stage in recipe.stages():
        stage.models = [model.to(target) for model in stage.models]
    return recipe


def _plan(options: argparse.Namespace, recipe: "Recipe", crew: Crew) -> "Plan":
    from voxboost.cli.segment_model import likely_channels
    from voxboost.scans import cases

    ending = options.format and f".{options.format}"
    if ending and cases.is_one_file(options.output) and not options.output.name.lower().endswith(ending):
        raise ValueError(f"--format {options.format} does not fit the name {options.output}")
    if options.match and not any(path.is_dir() for path in options.inputs):
        raise ValueError("--match is for the scans in a folder")
    protected, channels = (
        [path for stage in recipe.stages() for path in stage.files],
        recipe.channels or likely_channels(recipe),
    )
    planned = cases.plan(options.inputs, options.output, channels, protected, ending, options.match, recipe.trained_on)
    if crew.rank == 0:
        repeats = [f"{flag} is given more than once: the last counts." for flag in sorted(options.overridden)]
        notes = dict.fromkeys(text for stage in recipe.stages() for text in stage.notes if planned.cases)
        for text in (*repeats, *notes, *planned.notes, *planned.failures):
            note(text)
    return planned


def _segment(options: argparse.Namespace, recipe: "Recipe", planned: "Plan", crew: Crew, start: float) -> int:
    from voxboost.cli import segment_display, segment_settings
    from voxboost.scans import cases, shared_files
    from voxboost.scans.batch import Batch
    from voxboost.scans.results import Request, Results

    is_named = cases.is_one_file(options.output)
    _prepare_output(options.output, is_named, {case.labels.parent for case in planned.cases})
    settings, method = segment_settings.settings_of(options, recipe), segment_settings.method_of(options, recipe)
    asked = {"probabilities": options.probabilities, "npz": options.npz, "pkl": options.npz, "masks": options.masks}
    earlier = functools.partial(segment_settings.version_1_settings, options, recipe)
    request = Request(settings, set(filter(asked.get, asked)), options.overwrite, is_named, earlier)
    pending = [
        case for case in planned.cases if options.overwrite or is_named or not Results(case, request).is_finished()
    ]
    if len(set(crew.gather(tuple(case.name for case in pending)))) > 1:
        raise ValueError("the ranks see different scans: they must share the input and output folders")
    if (finished := len(planned.cases) - len(pending)) and crew.rank == 0:
        note(f"skipping {finished} finished of {len(planned.cases)}; --overwrite redoes them.")

    by_scan = len(pending) >= crew.size or len(recipe.stages()) > 1
    own, errors = pending[crew.rank :: crew.size] if by_scan else pending, dict[str, str]()
    with segment_display.Progress(own, options, is_shown=crew.rank == 0) as progress:
        limits = options.overlap, options.max_voxels
        batch = Batch(
            recipe,
            request,
            method,
            *limits,
            progress.announce,
            progress.advance,
            ALONE if by_scan else crew,
            options.precision,
            options.voxel_size,
        )
        for outcome in batch.run(own):
            if by_scan or crew.rank == 0:
                errors |= {outcome.case.name: outcome.error} if outcome.error else {}
                segment_display.report(outcome, with_table=len(planned.cases) == 1)
    # `torchrun` would stop the rest as soon as one rank failed.
    errors = {name: error for theirs in crew.gather(errors) for name, error in theirs.items()}
    failures = [*planned.failures, *(errors[name] for name in sorted(errors))]
    if crew.rank == 0:
        documents = recipe.for_nnunet.documents if options.npz and recipe.for_nnunet else {}
        done, failed = ([case for case in planned.cases if (case.name in errors) == each] for each in (False, True))
        shared = shared_files.Run(options.output, is_named, method, documents, options.overwrite)
        for path, is_written in shared_files.write(shared, done, failed, failures):
            if not is_written:
                note(f"{path} was edited, or not written by voxboost, and is left as it is: move it to get a new one")
            elif path.stem == cases.COHORT:
                tell(f"The cohort is in {path}")
        if failures and len(planned.cases) + len(planned.failures) > 1:
            note(f"{len(failures)} of {len(pending) + len(planned.failures)} scans failed.")
        if count := len(pending) - len(errors):
            tell(f"Segmented {counted(count, 'scan')} in {duration(time.perf_counter() - start)}.")
    return int(bool(failures))


def _prepare_output(output: Path, is_one_file: bool, folders: set[Path]) -> None:
    if not is_one_file and not output.is_file():
        output.mkdir(parents=True, exist_ok=True)
    files.check_writable(output if is_one_file else output / "labels.nii.gz")
    for folder in {output.parent if is_one_file else output, *folders}:
        files.clear_partial(folder)
