"""Hunts for slow cliffs: seeded random layers beside stock, in the layout that each is given."""

import copy
import math
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from voxboost.accelerate import accelerate
from voxboost.bench.studies.findings import Findings, Inputs
from voxboost.bench.studies.sweep_cases import Case, cases
from voxboost.core.geometry import Axis, Convolution
from voxboost.ops.convolution import breaks_stock

_TOLERATED_SHARE, _TOLERATED_SECONDS = 1.1, 20e-6
_FIRST_LOOK, _SECOND_LOOK = (0.06, 1), (0.3, 6)  # the least seconds and rounds


def _step(layer: nn.Module, x: torch.Tensor, backward: bool) -> Callable[[], tuple[float, torch.Tensor]]:
    parameters, x = list(layer.parameters()), x.detach().requires_grad_(backward)
    with torch.no_grad():
        gradient = layer(x).sin()

    def step() -> tuple[float, torch.Tensor]:
        for parameter in parameters:
            parameter.data.view(-1)[0].neg_()  # so that nothing may be kept from the last call
        with torch.set_grad_enabled(backward):
            start = time.perf_counter()
            y = layer(x)
            if backward:
                torch.autograd.grad(y, [x, *parameters], gradient)
            return time.perf_counter() - start, y.detach()

    return step


def _is_slower(ours: float, stock: float) -> bool:
    return ours > max(stock * _TOLERATED_SHARE, stock + _TOLERATED_SECONDS)


def measure(case: Case, backward: bool) -> dict[str, float]:
    """Each side's fastest call. One that looks slower is timed for longer, since noise only ever adds."""
    x = torch.randn(case.shape)
    x = x.movedim(1, -1).contiguous().movedim(-1, 1) if case.channels_last else x
    steps = _step(copy.deepcopy(case.layer), x, backward), _step(accelerate(copy.deepcopy(case.layer)), x, backward)
    (stock, expected), (ours, result) = (step() for step in steps)
    difference, start = float((result - expected).norm() / expected.norm().clamp_min(1e-30)), time.perf_counter()
    ours, rounds = math.inf, 0  # that call compiled
    while True:
        order = (1, 0) if rounds % 2 else (0, 1)  # or the allocator's rhythm may give one side all the fresh pages
        seconds = {side: steps[side]()[0] for side in order}
        stock, ours, rounds = min(stock, seconds[0]), min(ours, seconds[1]), rounds + 1
        least_seconds, least_rounds = _SECOND_LOOK if _is_slower(ours, stock) else _FIRST_LOOK
        if time.perf_counter() - start >= least_seconds and rounds >= least_rounds:
            break
    return {"stock ms": stock * 1e3, "voxboost ms": ours * 1e3, "differs": difference}


def _has_no_baseline(case: Case) -> bool:
    layer: Any = case.layer
    if not (isinstance(layer, (nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d, nn.ConvTranspose3d))):
        return False
    windows = zip(layer.kernel_size, layer.stride, layer.padding, layer.dilation, strict=True)
    axes = tuple(Axis(1, 1, *window) for window in windows)  # type: ignore[arg-type]
    channels = layer.in_channels // layer.groups, layer.out_channels // layer.groups
    return breaks_stock(Convolution(1, layer.groups, *channels, axes, layer.transposed), not case.channels_last)


def run(inputs: Inputs) -> Findings:
    """Its rows are the cases that were slower."""
    found, rows = Findings(), {}
    torch.manual_seed(inputs.seed)
    for number, case in enumerate(cases(inputs.seed)):
        for name, backward in (("forward", False), ("both passes", True)):
            if not (backward and _has_no_baseline(case)):
                rows[f"{number}: {case}, {name}"] = measure(case, backward)
    found.rows = {
        name: row for name, row in rows.items() if _is_slower(row["voxboost ms"] / 1e3, row["stock ms"] / 1e3)
    }
    speedups = [row["stock ms"] / row["voxboost ms"] for row in rows.values()]
    found.at_least("geometric mean over stock", statistics.geometric_mean(speedups), 1)
    found.at_most(f"timings more than 10% and 20 µs slower than stock, of {len(rows)}", len(found.rows), 0)
    clearly = [row for row in found.rows.values() if row["voxboost ms"] > row["stock ms"] + 0.1]
    found.at_most("of those, more than 0.1 ms slower", len(clearly), 0)
    found.at_most("largest distance from stock's result", max(row["differs"] for row in rows.values()), 1e-3)
    return found
