"""nnU-Net on several ranks of one thread each, beside `accelerate` in one process of one thread."""

import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from voxboost import distributed
from voxboost.accelerate import accelerate
from voxboost.bench import networks, worker
from voxboost.bench.studies import sharding_costs
from voxboost.bench.studies.findings import Findings, Inputs

_ROUNDS = 3
_PATCH, _LARGE = (1, 1, 128, 128, 128), (1, 1, 256, 128, 128)
_HALF, _APART = (1, 1, 64, 128, 128), "2, each a half alone"  # with no halos: what the machine allows
_CAP = 2_000_000_000  # bytes of address space, beyond what a warmed-up process has


class _Job:
    """What one process holds."""

    def __init__(self, rank: int, ranks: int, rendezvous: str) -> None:
        torch.set_num_threads(1)
        torch.manual_seed(0)
        self.model, self.mesh = networks.nnunet(), None
        if ranks > 1:
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
            dist.init_process_group("gloo", Path(rendezvous).as_uri(), rank=rank, world_size=ranks)
            self.mesh = init_device_mesh("cpu", (ranks,))
        self.model = distributed.shard(self.model, self.mesh) if self.mesh else accelerate(self.model)

    def step(self, shape: tuple[int, ...], training: bool) -> dict[str, float]:
        x = torch.randn(shape, generator=torch.Generator().manual_seed(0))
        x = distributed.load(x, self.mesh) if self.mesh else x
        self.model.zero_grad(set_to_none=False)
        worker.reset_peak_memory()
        before, start = worker.memory("VmRSS") or 0, time.perf_counter()
        with torch.set_grad_enabled(training):
            y = self.model(x)
            y = y.to_local() if self.mesh else y
            if training:
                y.backward(y.detach())
        seconds, peak = time.perf_counter() - start, (worker.memory("VmHWM") or 0) - before
        return {"seconds": seconds, "peak": peak, "squares": float(y.detach().double().square().sum())}

    def fits(self, shape: tuple[int, ...]) -> bool:
        process = psutil.Process()
        process.rlimit(psutil.RLIMIT_AS, (process.memory_info().vms + _CAP, psutil.RLIM_INFINITY))
        try:
            return self.step(shape, training=True)["squares"] > 0
        except (RuntimeError, MemoryError) as error:
            if "memory" not in repr(error).lower():
                raise
            return False


_job: list[_Job] = []


def _call(method: str, *arguments: Any) -> Any:
    return _job.append(_Job(*arguments)) if method == "start" else getattr(_job[0], method)(*arguments)


def _group(ranks: int, folder: str, pools: list[ProcessPoolExecutor], sharded: bool = True) -> Callable[..., list[Any]]:
    """A function that calls a method on every rank."""
    own = [ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) for _ in range(ranks)]
    pools += own
    for future in [
        pool.submit(_call, "start", rank, ranks if sharded else 1, f"{folder}/{ranks}") for rank, pool in enumerate(own)
    ]:
        future.result()
    return lambda *call: [future.result() for future in [pool.submit(_call, *call) for pool in own]]


def run(inputs: Inputs) -> Findings:
    found = Findings()
    pools: list[ProcessPoolExecutor] = []
    with tempfile.TemporaryDirectory(prefix="voxboost-") as folder:
        try:
            one, two, four = (_group(ranks, folder, pools) for ranks in (1, 2, 4))
            apart = _group(2, folder, pools, sharded=False)
            for name, training in (("inference", False), ("training", True)):
                _compare(found, name, {"1": one, "2": two, _APART: apart, "4": four}, training)
            fitting = {ranks: all(group("fits", _LARGE)) for ranks, group in ((1, one), (4, four))}
        finally:
            for pool in pools:
                pool.shutdown(cancel_futures=True)
    for ranks, fits in fitting.items():
        found.rows[f"training at 256×128×128 within {_CAP / 1e9:g} GB a process, on {ranks}"] = {"fits": fits}
    found.at_least("only the sharded run fits under the cap", float(fitting == {1: False, 4: True}), 1)
    layers = sharding_costs.layers(networks.nnunet(), (1, 1, 2048, 2048, 2048), (4, 4, 4))
    found.rows["predicted for each of 64 ranks at 2048³, forward"] = {
        "halo GB": sum(layer.halo_bytes for layer in layers) / 64e9,
        "TFLOP": sum(layer.flops for layer in layers) / 64e12,
    }
    return found


def _compare(found: Findings, name: str, groups: dict[str, Callable[..., list[Any]]], training: bool) -> None:
    rounds: dict[str, list[list[Any]]] = {ranks: [] for ranks in groups}
    for number in range(1 + _ROUNDS):
        for ranks, group in groups.items():
            if ranks != "4" or number < 2:  # four ranks are there for their memory
                rounds[ranks].append(group("step", _HALF if ranks == _APART else _PATCH, training))
    rows = {}
    for ranks, (_, *timed) in rounds.items():
        rows[ranks] = found.rows[f"{name} on {ranks}"] = {
            "seconds": statistics.median(max(each["seconds"] for each in answers) for answers in timed),
            "MB a rank": max(each["peak"] for each in timed[-1]) / 1e6,
            "norm of logits": sum(each["squares"] for each in timed[-1]) ** 0.5,
        }
    found.at_least(f"parallel efficiency of two ranks, {name}", rows["1"]["seconds"] / rows["2"]["seconds"] / 2, 0.85)
    found.at_most(
        f"a rank of four's share of the memory, {name}", rows["4"]["MB a rank"] / rows["1"]["MB a rank"], 0.35
    )
