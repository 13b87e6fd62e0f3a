"""Layers, an nnU-Net training step and a scan on a GPU. Peers take turns in one process, with cuDNN's search on."""

import copy
import importlib.metadata
import math
import platform
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from voxboost.accelerate import accelerate
from voxboost.bench import workloads
from voxboost.bench.studies.findings import Findings
from voxboost.bench.workloads import OURS, Workload
from voxboost.core import devices, recorder
from voxboost.core.messages import cause

_CALLS, _COMPARED_STEPS = 3, 5
_HURRIED_SECONDS = 420  # which leaves a minute of eight for whatever is running as the time ends
_LEAST_STREAMED_BYTES = 100e6  # a smaller tensor may come from a cache
_HALF = ("convolution", "convolution-backward")
_PUBLISHED = {"convolution": 2.69, "convolution-backward": 1.65}  # cuDNN's channels-last over its channels-first
_PASSES_OVER_MEMORY = {"norm": 3, "norm-backward": 8}  # the least that the arithmetic allows
SCAN = "scan"
# With their shares of the time. One that finishes early leaves its rest to those after it.
SUITES = {
    **{"nnunet-training": 5, SCAN: 4, "convolution": 2, "convolution-backward": 2, "norm": 1, "norm-backward": 1},
    **{"bilinear-backward": 1, "pooling": 2, "pooling-backward": 2},
}

Step = Callable[[], torch.Tensor]


def chosen(suite: str, match: str) -> list[Any]:
    if suite == SCAN:
        return [SCAN] if match in SCAN else []
    return [each for each in workloads.suites(Path())[suite] if match in each.name]


def run(
    suites: Sequence[str], device: torch.device, match: str, rounds: int, is_hurried: bool
) -> Iterator[tuple[str, Findings]]:
    """In a hurry, workloads that their suite has no time left for are listed as skipped."""
    end, copying = time.monotonic() + (_HURRIED_SECONDS if is_hurried else math.inf), _copy_bandwidth(device)
    for position, suite in enumerate(suites):
        share = SUITES[suite] / sum(map(SUITES.__getitem__, suites[position:]))
        deadline = time.monotonic() + share * (end - time.monotonic())
        with devices.cudnn_searching():
            found = _scan(device) if suite == SCAN else _suite(suite, match, device, rounds, copying, deadline)
        yield suite, found


def _suite(suite: str, match: str, device: torch.device, rounds: int, copying: float, deadline: float) -> Findings:
    found = Findings()
    for workload in chosen(suite, match):
        if found.rows and time.monotonic() > deadline:
            found.rows[workload.name] = {"skipped": "no time; name this suite to run it whole"}
            continue
        try:
            found.rows[workload.name] = _measure(suite, workload, device, rounds, copying)
        except ModuleNotFoundError as error:
            found.rows[workload.name] = {"skipped": f"{error.name} is not installed"}
        except RuntimeError as error:  # most often, the device's memory
            found.rows[workload.name] = {"error": cause(error)[:80]}
    if rows := [row for row in found.rows.values() if "differs" in row]:
        _judge(found, suite, rows, device)
    return found


def _scan(device: torch.device) -> Findings:
    if device.index:
        return Findings({SCAN: {"skipped": "nnU-Net takes the first GPU: choose it with CUDA_VISIBLE_DEVICES"}})
    try:
        from voxboost.bench.studies import scans

        return scans.on_gpu(device)
    except ModuleNotFoundError as error:
        return Findings({SCAN: {"skipped": f"{error.name} is not installed"}})
    except ChildProcessError as error:
        return Findings({SCAN: {"error": cause(error)[-80:]}})


def describe(device: torch.device) -> str:
    if device.type != "cuda":
        return f"{device.type} on {platform.machine()}, {platform.system()} {platform.release()}"
    triton = "".join(f", Triton {each.version}" for each in importlib.metadata.distributions(name="triton"))
    libraries = f"CUDA {torch.version.cuda}, cuDNN {torch.backends.cudnn.version()}{triton}"
    return f"{torch.cuda.get_device_name(device)}, {libraries}"


def _copy_bandwidth(device: torch.device) -> float:
    source, target = (torch.zeros(1 << 26, device=device) for _ in range(2))
    return 2 * source.nbytes / min(devices.seconds(lambda: target.copy_(source), device, _CALLS) for _ in range(5))


def _measure(suite: str, workload: Workload, device: torch.device, rounds: int, copying: float) -> dict[str, Any]:
    torch.manual_seed(0)
    dtype = torch.float16 if suite in _HALF else torch.float32
    with device:  # so that random weights are made there
        model = workload.model().to(device, dtype)
    inputs = [torch.randn(shape, device=device, dtype=dtype) for shape in workload.shapes]
    steps = {peer: _step(workload, *contender) for peer, *contender in _peers(suite, model, inputs)}
    count = _COMPARED_STEPS if workload.passes == "training" else 1
    # The first calls also compile, search and hold the trials.
    results = {peer: torch.stack([step() for _ in range(count)]) for peer, step in steps.items()}
    expected = results["stock"].float()
    row: dict[str, Any] = {"differs": float((results[OURS] - expected).norm() / expected.norm())}
    if workload.passes == "training":
        row |= {f"{peer} losses": " ".join(f"{each:.4f}" for each in results[peer]) for peer in ("stock", OURS)}
    moved = inputs[0].nbytes * _PASSES_OVER_MEMORY.get(suite, 1) + expected.nbytes * (suite == "pooling")
    del results, expected
    with recorder.recording() as records:
        steps[OURS]()
    steps[OURS]()  # which settles a network's layout
    times = [{peer: devices.seconds(step, device, _CALLS) for peer, step in steps.items()} for _ in range(rounds)]
    row |= {f"{peer} ms": 1e3 * statistics.median(each[peer] for each in times) for peer in steps}
    if (suite == "pooling" or suite in _PASSES_OVER_MEMORY) and inputs[0].nbytes > _LEAST_STREAMED_BYTES:
        row["of copy bandwidth"] = moved / (row[f"{OURS} ms"] / 1e3) / copying
    return {**row, "fallbacks": "; ".join(sorted({record.fallback for record in records if record.fallback}))[:120]}


def _peers(suite: str, model: nn.Module, inputs: list[torch.Tensor]) -> Iterator[tuple[str, Any, list[torch.Tensor]]]:
    last = [x.contiguous(memory_format=torch.channels_last_3d) if x.dim() == 5 else x for x in inputs]
    yield "stock", copy.deepcopy(model), inputs
    if inputs[0].dim() == 5:
        yield "channels-last", copy.deepcopy(model).to(memory_format=torch.channels_last_3d), last  # type: ignore[call-overload]
    if isinstance(model, nn.BatchNorm3d):
        yield "as 4D", nn.BatchNorm2d(model.num_features, device=inputs[0].device), [inputs[0].flatten(2, 3)]
    if suite == "nnunet-training":
        yield "torch.compile", torch.compile(copy.deepcopy(model)), inputs
    is_layer = suite != "nnunet-training"  # which gets its input as it would inside an accelerated network
    yield OURS, accelerate(copy.deepcopy(model)), last if is_layer and devices.uses_channels_last(inputs[0]) else inputs


def _step(workload: Workload, model: Any, inputs: list[torch.Tensor]) -> Step:
    """Gives a result that all peers should share."""
    if workload.passes == "forward":
        return torch.no_grad()(partial(model, *inputs))
    if workload.passes == "training":
        optimiser, labels = torch.optim.SGD(model.parameters(), 1e-3, 0.99, nesterov=True), (inputs[0][:, 0] > 0).long()
        scaler = torch.amp.GradScaler(labels.device.type)

        def train() -> torch.Tensor:
            optimiser.zero_grad()
            with torch.autocast(labels.device.type, torch.float16):
                loss = F.cross_entropy(model(*inputs), labels)
            scaler.scale(loss).backward()
            scaler.step(optimiser)
            scaler.update()
            return loss.detach()

        return train
    sources = [x.detach().requires_grad_() for x in inputs]
    kept = model(*sources)
    gradient, graph = kept.detach().sin(), [kept] * (workload.passes == "backward")
    return lambda: torch.autograd.grad(
        graph or model(*sources), [*sources, *model.parameters()], [gradient], retain_graph=bool(graph)
    )[0]


def _judge(found: Findings, suite: str, rows: list[dict[str, Any]], device: torch.device) -> None:
    def speedups(*peers: str) -> list[float]:
        timed = [row for row in rows if all(f"{peer} ms" in row for peer in peers)]
        return [min(row[f"{peer} ms"] for peer in peers) / row[f"{OURS} ms"] for row in timed]

    if device.type == "mps":
        if ratios := speedups("as 4D"):
            found.at_least("batch norm, beside the same data as 4D", min(ratios), 1)
        return
    if suite in _PUBLISHED:
        found.at_least(
            "geometric mean over channels-first", statistics.geometric_mean(speedups("stock")), _PUBLISHED[suite]
        )
    if suite in _PUBLISHED or suite.startswith("pooling"):
        found.at_least("least speed-up over the better layout", min(speedups("stock", "channels-last")), 1)
    if shares := [row["of copy bandwidth"] for row in rows if "of copy bandwidth" in row]:
        found.at_least("median share of copy bandwidth, over 100 MB", statistics.median(shares), 0.8)
    if suite == "nnunet-training":
        found.at_least("speed-up over stock", speedups("stock")[0], 1.5)
        found.at_least("speed-up over torch.compile", speedups("torch.compile")[0], 1)
        found.at_most("difference of the first losses from stock's", rows[0]["differs"], 0.01)
