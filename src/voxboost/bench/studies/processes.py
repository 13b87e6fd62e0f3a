"""Times whole commands, start-up included."""

import contextlib
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil
import torch

FIGURE = "figure: "  # a measured program may print lines of `figure: name=number`, which join its own figures


@contextlib.contextmanager
def temporary_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="voxboost-") as folder:
        yield Path(folder)


def seconds_of(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def _own_share(process: psutil.Process) -> int:
    """Linux divides a page among the processes that share it, as forked workers do most of theirs."""
    return process.memory_full_info().pss if psutil.LINUX else process.memory_info().rss


def measure(*command: object, **variables: object) -> dict[str, float]:
    """A command's seconds, and the most memory that it and its children held at once."""
    variables = {**os.environ, "OMP_NUM_THREADS": torch.get_num_threads(), **variables}
    environment = {name: str(value) for name, value in variables.items()}
    with tempfile.TemporaryFile() as log:
        start, peak = time.perf_counter(), 0
        process = psutil.Popen(list(map(str, command)), stdout=log, stderr=log, env=environment)
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                peak = max(peak, sum(map(_own_share, (process, *process.children(True)))))
            time.sleep(0.1)
        seconds = time.perf_counter() - start
        log.seek(0)
        lines = log.read().decode(errors="replace").splitlines()
    if process.returncode:
        raise ChildProcessError(f"{command[0]} failed: {' / '.join(lines[-3:])}")
    printed = (line.removeprefix(FIGURE).split("=") for line in lines if line.startswith(FIGURE))
    return {"seconds": seconds, "peak GB": peak / 1e9, **{name: float(number) for name, number in printed}}
