"""A network's first call in a new process, with voxboost's imports and compiling inside the time."""

import shutil
import statistics
import sys
from pathlib import Path

from voxboost.bench.studies.findings import Findings, Inputs
from voxboost.bench.studies.processes import FIGURE, measure, temporary_folder
from voxboost.bench.studies.tools import RUN

_ROUNDS = 3
_FIRST_CALL = f"""
import sys, time, torch
from voxboost.bench import networks
model, side = getattr(networks, sys.argv[1])().eval(), int(sys.argv[2])
x = torch.randn(1, 1, side, side, side)
with torch.no_grad():
    start = time.perf_counter()
    model(x)
print("{FIGURE}call=", time.perf_counter() - start)
"""
_START = f"""
import subprocess, sys, time
def once():
    start = time.perf_counter()
    subprocess.run([sys.executable, "-c", "pass"], check=True)
    return time.perf_counter() - start
print("{FIGURE}start=", min(once() for _ in range(30)))
"""


def _first_calls(cache: Path, network: str, side: int) -> dict[str, float]:
    seconds: dict[str, list[float]] = {"stock": [], "empty cache": [], "warm cache": []}
    for _ in range(_ROUNDS):
        shutil.rmtree(cache, ignore_errors=True)
        for name, times in seconds.items():
            command = *(() if name == "stock" else RUN), sys.executable, "-c", _FIRST_CALL, network, side
            times.append(measure(*command, VOXBOOST_CACHE_DIR=cache)["call"])
    return {name: statistics.median(times) for name, times in seconds.items()}


def run(inputs: Inputs) -> Findings:
    found = Findings()
    with temporary_folder() as root:
        for network, side in (("nnunet", 128), ("deepbet", 256)):
            row = found.rows[network] = _first_calls(root / "kernels", network, side)
            found.at_most(f"{network}: extra seconds with an empty cache", row["empty cache"] - row["warm cache"], 1.5)
    deepbet = found.rows["deepbet"]
    found.at_least("deepbet: speed-up of the first call", deepbet["stock"] / deepbet["warm cache"], 2.5)
    plain, hooked = (measure(*prefix, sys.executable, "-c", _START)["start"] for prefix in ((), RUN))
    found.at_most("extra milliseconds to start a Python that imports no torch", (hooked - plain) * 1e3, 20)
    return found
