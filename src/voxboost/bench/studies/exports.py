"""The nnU-Net patch from a C program, beside `accelerate` and the runtimes that take ONNX."""

import contextlib
import copy
import functools
import operator
import os
import shutil
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy
import torch

from voxboost.accelerate import accelerate
from voxboost.bench import networks, peers
from voxboost.bench.studies.findings import Findings, Inputs
from voxboost.bench.studies.processes import seconds_of, temporary_folder
from voxboost.exporting.api import export
from voxboost.integrations import model_files

METHOD = "The sides take turns, and the second of two calls in a row counts. Times and ratios are medians."
_TURNS, _SLOW_TURNS, _STARTS = 15, 2, 3
_RECLAIMED_SECONDS = 5  # after which a virtual machine may have handed idle memory back to its host
# Runs once at its start and once for each line of its input, and answers each run with a line.
_PROGRAM = r"""
#include <stdio.h>
#include <stdlib.h>
#include "model.h"
int main(int count, char **arguments) {
    float *x = malloc(4 * MODEL_INPUT_COUNT), *y = malloc(4 * MODEL_OUTPUT_COUNT);
    model_context *context;
    if (!fread(x, 4, MODEL_INPUT_COUNT, fopen("in.raw", "rb")) || model_create(atoi(arguments[1]), &context)) return 1;
    do {
        if (model_run(context, x, y)) return 1;
        puts(""), fflush(stdout);
    } while (getchar() != EOF);
    return count > 2 && !fwrite(y, 4, MODEL_OUTPUT_COUNT, fopen(arguments[2], "wb"));
}
"""


@contextlib.contextmanager
def _started(folder: Path, *output: str) -> Iterator[Callable[[], None]]:
    """Once the program has its first result, gives a function that makes it run again."""
    command, pipe = [str(folder / "program"), str(torch.get_num_threads()), *output], subprocess.PIPE
    with subprocess.Popen(command, cwd=folder, stdin=pipe, stdout=pipe, bufsize=0) as process:
        streams: Any = process

        def wait() -> None:
            if not streams.stdout.readline():
                raise ChildProcessError("the exported library has failed")

        def again() -> None:
            streams.stdin.write(b"\n")
            wait()

        wait()
        yield again


def _extra_for_first(folder: Path, pause: float) -> float:
    """From the start of the process to its first result, less a later run."""
    extras = []
    for _ in range(1 + _STARTS):
        time.sleep(pause)
        start = time.perf_counter()
        with _started(folder) as again:
            extras.append(time.perf_counter() - start - statistics.median(seconds_of(again) for _ in range(3)))
    return statistics.median(extras[1:])


def _built(model: torch.nn.Module, x: torch.Tensor, folder: Path, precision: str) -> dict[str, float]:
    start = time.perf_counter()
    made = export(model, x, folder, precision=precision)
    figures = {"seconds to export": time.perf_counter() - start}
    x.numpy().tofile(folder / "in.raw")
    (folder / "program.c").write_text(_PROGRAM, encoding="utf-8")
    subprocess.run(["cc", "-O2", "program.c", "model.a", "-lm", "-pthread", "-o", "program"], cwd=folder, check=True)
    return figures | {
        "MB beside the weights": (made.archive.stat().st_size - made.weight_bytes) / 1e6,
        "extra seconds for the first result": _extra_for_first(folder, 0),
        "the same after a pause": _extra_for_first(folder, _RECLAIMED_SECONDS),
    }


@torch.no_grad()
def run(inputs: Inputs) -> Findings:
    if not shutil.which("cc"):
        raise ValueError("this suite needs a C compiler, as cc")
    torch.manual_seed(inputs.seed)
    found, model, x = Findings(method=METHOD), networks.nnunet().eval(), torch.randn(1, 1, 128, 128, 128)
    expected, libraries = model(x), {"from C": "float32", "from C, half": "half"}
    os.environ.update(peers.NO_ONNX_RUNTIME_TELEMETRY)
    with temporary_folder() as root:
        found.rows = {name: _built(model, x, root / name, precision) for name, precision in libraries.items()}
        path = peers.onnx_file(model, [x], root)
        in_python = {
            "accelerate": accelerate(model),
            "accelerate, from ONNX": accelerate(model_files.load(path)),
            "accelerate, half": accelerate(copy.deepcopy(model), precision="half"),
        }
        slow = {"ONNX Runtime": peers.onnxruntime_function(path), "OpenVINO": peers.openvino_function(path, "f32", [])}
        results = {name: function(x) for name, function in (in_python | slow).items()}
        with contextlib.ExitStack() as stack:
            sides: dict[str, Any] = {name: stack.enter_context(_started(root / name, "out.raw")) for name in libraries}
            sides |= {name: functools.partial(function, x) for name, function in (in_python | slow).items()}
            seconds: dict[str, list[float]] = {name: [] for name in sides}
            for turn in range(_TURNS):
                for name in (
                    name
                    for name in sorted(sides, key=lambda name: "half" in name)
                    if turn < _SLOW_TURNS or name not in slow
                ):
                    sides[name]()
                    seconds[name].append(seconds_of(sides[name]))
        results |= {name: torch.from_numpy(numpy.fromfile(root / name / "out.raw", "float32")) for name in libraries}
    for name, times in seconds.items():
        error = float((results[name].flatten() - expected.flatten()).abs().max() / expected.abs().max())
        found.rows[name] = {"seconds": statistics.median(times), "error": error, **found.rows.get(name, {})}
    ours, ratios = found.rows["from C"], map(operator.truediv, seconds["accelerate"], seconds["from C"])
    found.at_least("speed from C over accelerate's", statistics.median(ratios), 1)
    for figure, goal in {"error": 1e-4, "extra seconds for the first result": 0.2, "MB beside the weights": 10}.items():
        found.at_most(figure, ours[figure], goal)
    return found
