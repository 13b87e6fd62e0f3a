"""The host's share of the CUDA path, which needs no GPU to measure."""

import copy
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import nn

from voxboost.accelerate import accelerate
from voxboost.bench.studies.findings import Findings, Inputs
from voxboost.segment import segment

METHOD = (
    "Tiny CPU tensors take the CUDA path, on one thread. Triton binds their arguments and compiles for sm_90, but its "
    "driver is a stand-in that launches nothing, and a CUDA graph's replay does nothing. So the figures leave out the "
    "CUDA driver's few microseconds for each launch, and include the CPU's arithmetic in stock operators. Each is the "
    "median of 9 rounds of calls in a row, which the cases take in turn."
)
_ROUNDS, _ROUND_SECONDS = 9, 0.05
_NNUNET_NORMS = 22
_BLOCK = "convolution, norm and activation in a model"
_GOALS = {
    "max pooling": 30,
    "instance norm": 60,
    "instance norm, both passes": 150,
    _BLOCK: 200,
    "a window of segment": 1000,
}

Case = tuple[str, Callable[[], object], int]  # its name, a call, and the number of things that the call does


def run(inputs: Inputs) -> Findings:
    """In a process of its own, which the stand-ins change."""
    import triton  # noqa: F401  # so that its absence is named

    environment = {**os.environ, "TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run([sys.executable, "-m", __name__], env=environment, capture_output=True, text=True)
    if done.returncode:
        last_words = done.stderr.strip().rpartition("\n")[2] or done.returncode
        raise ChildProcessError(f"the measurement failed: {last_words}")
    found = Findings(json.loads(done.stdout), method=METHOD)
    for name, goal in _GOALS.items():
        found.at_most(f"µs for {name}", found.rows[name]["µs"], goal)
    return found


def _volume(channels: int) -> torch.Tensor:
    return torch.randn(2, channels, 4, 4, 4).contiguous(memory_format=torch.channels_last_3d)


def _both_passes(forward: Callable[[], torch.Tensor], *sources: torch.Tensor) -> Callable[[], object]:
    gradient = torch.ones_like(forward())
    return lambda: torch.autograd.grad(forward(), sources, gradient)


def _layers() -> Iterator[Case]:
    from voxboost import functional

    x, trained = _volume(32), _volume(32).requires_grad_()
    weight, bias = (torch.ones(32, requires_grad=True) for _ in range(2))
    yield "max pooling", partial(functional.max_pool3d, x, 2), 1
    yield "max pooling in three passes", partial(functional.max_pool3d, x, 3, 1), 1
    yield "max pooling, both passes", _both_passes(partial(functional.max_pool3d, trained, 2), trained), 1
    yield "instance norm", partial(functional.instance_norm, x, weight=weight.detach(), bias=bias.detach()), 1
    norm = partial(functional.instance_norm, trained, weight=weight, bias=bias)
    yield "instance norm, both passes", _both_passes(norm, trained, weight, bias), 1


def _networks() -> Iterator[Case]:
    def block() -> nn.Module:
        return nn.Sequential(nn.Conv3d(8, 8, 1), nn.InstanceNorm3d(8, affine=True), nn.LeakyReLU(inplace=True))

    stock, x = nn.Sequential(*(block() for _ in range(_NNUNET_NORMS))), _volume(8)
    model = accelerate(copy.deepcopy(stock))
    yield _BLOCK, torch.no_grad()(partial(model, x)), _NNUNET_NORMS
    yield f"{_BLOCK}, both passes", _both_passes(partial(model, x), *model.parameters()), _NNUNET_NORMS
    yield "the same three layers in PyTorch, forward", torch.no_grad()(partial(stock, x)), _NNUNET_NORMS

    # A replay costs the same whatever it holds, and these layers give finite logits without a launch.
    network, windows = nn.Sequential(nn.Conv3d(1, 8, 3, padding=1), nn.ReLU(), nn.Conv3d(8, 118, 1)), []
    whole_scan = partial(segment, network, torch.randn(14, 14, 62), 4)
    whole_scan(progress=lambda done, _: windows.append(done))
    yield "a window of segment", whole_scan, len(windows)
    yield "a window of segment, 8 reflections", partial(whole_scan, mirror=(0, 1, 2)), len(windows)


def _microseconds(call: Callable[[], object]) -> float:
    start, calls = time.perf_counter(), 0
    while (spent := time.perf_counter() - start) < _ROUND_SECONDS:
        call()
        calls += 1
    return spent / calls * 1e6


def _measure() -> dict[str, dict[str, float]]:
    from voxboost.bench.studies import absent_gpu

    launches = 0

    def count(*_: object) -> None:
        nonlocal launches
        launches += 1

    absent_gpu.install(on_launch=count)
    torch.set_num_threads(1)
    rows, cases = {}, [*_layers(), *_networks()]
    for name, call, things in cases:
        call()  # which compiles
        before = launches
        call()
        rows[name] = {"Triton launches": round((launches - before) / things, 2)}
    rounds = [{name: _microseconds(call) / things for name, call, things in cases} for _ in range(_ROUNDS)]
    return {name: {**row, "µs": statistics.median(each[name] for each in rounds)} for name, row in rows.items()}


if __name__ == "__main__":
    print(json.dumps(_measure()))
