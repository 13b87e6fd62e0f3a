"""The layers and an nnU-Net training step on a GPU. Peers take turns in one process, and the device is waited for."""

import copy
import importlib.metadata
import platform
import statistics
from collections.abc import Callable, Iterator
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

_ROUNDS, _CALLS = 5, 3
_HALF = ("convolution", "convolution-backward")
_PUBLISHED = {"convolution": 2.69, "convolution-backward": 1.65}  # cuDNN's channels-last over its channels-first
_PASSES_OVER_MEMORY = {"norm": 3, "norm-backward": 8}  # the least that the arithmetic allows
SUITES = (*_HALF, "pooling", "pooling-backward", "norm", "norm-backward", "bilinear-backward", "nnunet-training")

Step = Callable[[], torch.Tensor]


def run(suite: str, device: torch.device, match: str) -> Findings:
    found, copying = Findings(), _copy_bandwidth(device)
    for workload in (each for each in workloads.suites(Path())[suite] if match in each.name):
        try:
            found.rows[workload.name] = _measure(suite, workload, device, copying)
        except RuntimeError as error:  # most often, the device's memory
            found.rows[workload.name] = {"error": cause(error)[:80]}
    if rows := [row for row in found.rows.values() if "error" not in row]:
        _judge(found, suite, rows, device)
    return found


def describe(device: torch.device) -> str:
    if device.type != "cuda":
        return f"{device.type} on {platform.machine()}, {platform.system()} {platform.release()}"
    triton = "".join(f", Triton {each.version}" for each in importlib.metadata.distributions(name="triton"))
    libraries = f"CUDA {torch.version.cuda}, cuDNN {torch.backends.cudnn.version()}{triton}"
    return f"{torch.cuda.get_device_name(device)}, {libraries}"


def _copy_bandwidth(device: torch.device) -> float:
    source, target = (torch.zeros(1 << 26, device=device) for _ in range(2))
    return (
        2 * source.nbytes / min(devices.seconds(lambda: target.copy_(source), device, _CALLS) for _ in range(_ROUNDS))
    )


def _measure(suite: str, workload: Workload, device: torch.device, copying: float) -> dict[str, Any]:
    torch.manual_seed(0)
    dtype = torch.float16 if suite in _HALF else torch.float32
    model = workload.model().to(device, dtype)
    inputs = [torch.randn(shape, device=device, dtype=dtype) for shape in workload.shapes]
    steps = {peer: _step(workload, *contender) for peer, *contender in _peers(suite, model, inputs)}
    results = {peer: step().float() for peer, step in steps.items()}  # which also compiles, and holds the trials
    expected = results["stock"]
    row: dict[str, Any] = {"differs": float((results[OURS] - expected).norm() / expected.norm())}
    del results
    with recorder.recording() as records:
        steps[OURS]()
    rounds = [{peer: devices.seconds(step, device, _CALLS) for peer, step in steps.items()} for _ in range(_ROUNDS)]
    row |= {f"{peer} ms": 1e3 * statistics.median(each[peer] for each in rounds) for peer in steps}
    if suite == "pooling" or suite in _PASSES_OVER_MEMORY:
        moved = (
            inputs[0].nbytes * _PASSES_OVER_MEMORY[suite] if suite != "pooling" else inputs[0].nbytes + expected.nbytes
        )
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
    yield OURS, accelerate(copy.deepcopy(model)), last if devices.uses_channels_last(inputs[0]) else inputs


def _step(workload: Workload, model: Any, inputs: list[torch.Tensor]) -> Step:
    """Gives a result that all peers should share."""
    if workload.passes == "forward":
        return torch.no_grad()(partial(model, *inputs))
    if workload.passes == "training":
        optimiser, labels = torch.optim.SGD(model.parameters(), 1e-3, 0.99, nesterov=True), (inputs[0][:, 0] > 0).long()

        def train() -> torch.Tensor:
            optimiser.zero_grad()
            with torch.autocast(labels.device.type, torch.float16):
                loss = F.cross_entropy(model(*inputs), labels)
            loss.backward()
            optimiser.step()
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
        found.at_least("least speed-up over the better layout", min(speedups("stock", "channels-last")), 1)
    if suite.startswith("pooling"):
        found.at_least("least speed-up over channels-first", min(speedups("stock")), 1)
    if "of copy bandwidth" in rows[0]:
        found.at_least(
            "median share of copy bandwidth", statistics.median(row["of copy bandwidth"] for row in rows), 0.8
        )
    if suite == "nnunet-training":
        found.at_least("speed-up over stock", speedups("stock")[0], 1.5)
        found.at_least("speed-up over torch.compile", speedups("torch.compile")[0], 1)
