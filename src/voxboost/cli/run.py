"""`voxboost run`. It never imports torch."""

import argparse
import json
import os
import shutil
import tempfile
import time
from pathlib import Path

from voxboost import launch
from voxboost.cli.printing import note
from voxboost.core import files
from voxboost.core.run_variables import FOLDER_VARIABLE, OPTIONS_VARIABLE, TOTALS_VARIABLE
from voxboost.core.settings import PRECISIONS
from voxboost.launch import inheritance, process, summary

_NOT_FOUND, _NOT_RUNNABLE = 127, 126  # as in a shell


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "voxboost run [options] COMMAND ..."
    parser.epilog = "Example: voxboost run TotalSegmentator -i ct.nii.gz -o seg"
    add = parser.add_argument
    add("--report", type=Path, metavar="FILE", help="write the time by operator here, as JSON if it ends in .json")
    add("--gpu", action="store_true", help="accelerate calls on a GPU too, which are otherwise left to PyTorch")
    add("--precision", choices=PRECISIONS, default="float32", help="half is faster, for inference (default: float32)")
    add("--no-winograd", action="store_true", help="make every convolution direct: slower, with less rounding")
    add("--no-channels-last", action="store_true", help="compute each layer at once, in PyTorch's layout")
    add("command", nargs=argparse.REMAINDER, metavar="COMMAND", help="the program, and then its own arguments")


def run(options: argparse.Namespace) -> int:
    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    if not command:
        raise ValueError("run needs a command, as in: voxboost run TotalSegmentator -i ct.nii.gz -o seg")
    if report := options.report and options.report.expanduser():
        files.check_writable(report)
    with tempfile.TemporaryDirectory(prefix="voxboost-run-", ignore_cleanup_errors=True) as name:
        folder, start = Path(name), time.perf_counter()
        try:
            status = process.run(command, _environment(options, folder), lambda: shutil.rmtree(folder))
        except OSError as error:
            is_missing = isinstance(error, FileNotFoundError)
            note(f"cannot run {command[0]}: {'there is no such command' if is_missing else error.strerror}")
            return _NOT_FOUND if is_missing else _NOT_RUNNABLE
        try:
            if report:
                as_json = report.suffix.lower() == ".json"
                files.write_text(report, summary.report(folder, time.perf_counter() - start, as_json))
        except OSError as error:
            note(str(error))
            status = status or 1
        note(summary.closing_line(folder))
    return process.exit_as(status)


def _environment(options: argparse.Namespace, folder: Path) -> dict[str, str]:
    startup = Path(launch.__file__).with_name("startup")
    environment = {name: value for name, value in inheritance.environment().items() if name != TOTALS_VARIABLE}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(startup), os.environ.get("PYTHONPATH")]))
    environment[FOLDER_VARIABLE] = str(folder.absolute())
    environment[OPTIONS_VARIABLE] = json.dumps(
        {
            "winograd": not options.no_winograd,
            "channels_last": not options.no_channels_last,
            "precision": options.precision,
            "gpu": options.gpu,
        }
    )
    if options.report:
        environment[TOTALS_VARIABLE] = "1"
    return environment
