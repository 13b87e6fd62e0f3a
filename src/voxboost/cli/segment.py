"""Segment scans, from file to file."""

import argparse
import contextlib
import signal
import time

import torch

from voxboost.cli.printing import note, tell
from voxboost.cli.segment_options import add_arguments, joined
from voxboost.core.messages import counted, duration
from voxboost.windows.crew import Crew

__all__ = ["add_arguments", "joined", "run"]

_FOR_THE_MODEL = (
    *("configuration", "folds", "checkpoint", "any_trainer", "postprocessing", "patch", "weights", "spacing", "window"),
    *("normalise", "regions", "labels", "mirror", "overlap", "orientation", "device", "precision", "max_voxels"),
    "model_axes",
)
_FOR_THE_FILES = (
    *("match", "format", "voxel_size", "masks", "probabilities", "npz", "overwrite"),
    *("dataset", "axes", "channels", "time", "as_image", "block", "scheduler"),
)


def run(options: argparse.Namespace) -> int:
    terminate = signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that partial files go
    try:
        with Crew.joined() as crew:
            return _segment(options, crew)
    finally:
        signal.signal(signal.SIGTERM, terminate)


def _segment(options: argparse.Namespace, crew: Crew) -> int:
    # These need the [segment] extra, so they are imported only after the options are read.
    from voxboost.cli.segment_display import Display
    from voxboost.segmenter.api import Segmenter

    start, is_first = time.perf_counter(), crew.rank == 0
    warn = note if is_first else lambda text: None
    if options.threads and options.scheduler:
        raise ValueError("--threads is not for --scheduler: each worker uses its own --nthreads")
    if options.threads:
        torch.set_num_threads(options.threads)
    for flag in sorted(options.overridden):
        warn(f"{flag} is given more than once: the last counts.")
    model, files = ({name: getattr(options, name) for name in names} for names in (_FOR_THE_MODEL, _FOR_THE_FILES))
    with contextlib.closing(Segmenter(options.models, **model, warn=warn)) as segmenter:
        report = segmenter.segment_files(
            options.inputs, options.output, **files, _watcher=Display(is_first), _crew=crew
        )
    written, kept, failures, cohort = report
    if is_first:
        for path in cohort:
            tell(f"The cohort is in {path}")
        if failures and len(written) + len(kept) + len(failures) > 1:
            note(f"{len(failures)} of {len(written) + len(failures)} scans failed.")
        if written:
            tell(f"Segmented {counted(len(written), 'scan')} in {duration(time.perf_counter() - start)}.")
    return int(bool(failures))
