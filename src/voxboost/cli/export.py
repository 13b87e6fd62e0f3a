"""Write a network as a static C library, which needs no Python."""

import argparse
import signal
from pathlib import Path

from voxboost.cli import printing, segment_options
from voxboost.cli.arguments import KeepLast, model_name, sizes
from voxboost.cli.segment_options import joined
from voxboost.core.settings import PRECISIONS
from voxboost.exporting.targets import TARGETS

__all__ = ["add_arguments", "joined", "run"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.register("action", None, KeepLast)
    parser.set_defaults(overridden=())
    add = parser.add_argument
    add("model", type=model_name, metavar="MODEL", help="any that `voxboost segment` takes")
    add("--shape", type=sizes, help="of the input, such as 1,1,128,128,128 (default: the model's own, if it has one)")
    add("-o", "--output", type=Path, required=True, metavar="DIR", help="for NAME.h, NAME.a and example.c")
    add("--name", default="model", help="of the files, and the start of each name in C (default: model)")
    add("--target", help=f"one of {', '.join(TARGETS)} (default: this machine)")
    add("--precision", choices=PRECISIONS, help="half is faster (default: float32)")
    segment_options.add_for_windows(add)
    segment_options.add_labels(add)
    segment_options.add_for_nnunet(parser.add_argument_group("for nnU-Net").add_argument)
    remark = "The library does not prepare scans: --spacing, --window and --normalise are stated in its header."
    segment_options.add_for_other_models(parser.add_argument_group("for other models", remark).add_argument)


def run(options: argparse.Namespace) -> int:
    # These need the [segment] extra, so they are imported only after the options are read.
    from voxboost.segmenter import exports
    from voxboost.segmenter.options import Options

    for flag in sorted(options.overridden):
        printing.note(f"{flag} is given more than once: the last counts.")
    if options.orientation == "auto":
        raise ValueError("--orientation auto needs scans: `voxboost segment` can find it")
    chosen = Options.checked(options.model, {name: vars(options).get(name) for name in Options._field_defaults})
    terminate = signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that partial files go
    try:
        where = options.output, options.name, options.target
        made = exports.export(chosen, options.shape, *where, printing.note, lambda stage: printing.tell(f"{stage}..."))
    finally:
        signal.signal(signal.SIGTERM, terminate)
    checked = "It matches" if made.has_run else "It cannot run here, but on this machine's kernels its network matches"
    printing.say(f"Wrote {made.archive}, {made.header} and {made.example}.")
    printing.say(f"{checked} the model within {made.error:.1e} of the largest result.")
    return 0
