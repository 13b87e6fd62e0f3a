"""Hunts for slow cliffs: seeded random layers beside stock, in the layout that each is given."""

import copy
import math
import random
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from voxboost.accelerate import accelerate
from voxboost.bench.studies.findings import Findings, Inputs
from voxboost.ops.convolution import breaks_stock

CASES = 500
_MOST_ELEMENTS, _MOST_PRODUCTS, _MOST_WEIGHTS = 1 << 25, 1 << 32, 1 << 24
_TOLERATED_SHARE, _TOLERATED_SECONDS = 1.1, 20e-6
_FIRST_LOOK, _SECOND_LOOK = (0.06, 1), (0.3, 6)  # the least seconds and rounds
_KINDS = [
    *["convolution"] * 6, "transposed", "depthwise", "norm", "norm",
    "max", "average", "adaptive", "upsample", "activation",
]  # fmt: skip


class Case(NamedTuple):
    layer: nn.Module
    shape: tuple[int, ...]
    channels_last: bool

    def __str__(self) -> str:
        return f"{' '.join(str(self.layer).split())} on {list(self.shape)}{' channels-last' * self.channels_last}"


def cases(seed: int) -> Iterator[Case]:
    rng = random.Random(seed)

    def between(low: int, high: int) -> int:
        return round(math.exp(rng.uniform(math.log(low), math.log(high))))

    def channels() -> int:
        return rng.choice([between(1, 1024), 2 ** rng.randint(0, 10)])

    while True:
        side, inputs = between(2, 160), channels()
        size = [rng.choice([side, side, between(1, 160)]) for _ in range(3)]
        shape = (rng.choice([1, 1, 2, between(1, 16)]), inputs, *size)
        with torch.device("meta"):
            layer = _layer(rng, inputs, channels())
            try:
                y = layer(torch.empty(shape))
            except (RuntimeError, ValueError):
                continue
        weights = sum(parameter.numel() for parameter in layer.parameters())
        products = weights * shape[0] * min(math.prod(size), math.prod(y.shape[2:]))
        if (
            y.numel()
            and max(math.prod(shape), y.numel()) <= _MOST_ELEMENTS
            and products <= _MOST_PRODUCTS
            and weights <= _MOST_WEIGHTS
        ):
            layer.to_empty(device="cpu").apply(lambda each: getattr(each, "reset_parameters", lambda: None)())
            yield Case(layer, shape, rng.random() < 0.5)


def _layer(rng: random.Random, inputs: int, outputs: int) -> nn.Module:
    kind, side, stride = rng.choice(_KINDS), rng.choice([1, 2, 3, 3, 3, 5, 7]), rng.choice([1, 1, 2])
    kernel = (1, side, side) if rng.random() < 0.15 else (side, side, side)
    padding = (kernel[0] // 2, side // 2, side // 2) if side % 2 else 0
    if kind in ("convolution", "depthwise"):
        outputs, groups = (inputs, inputs) if kind == "depthwise" else (outputs, 1)
        return nn.Conv3d(inputs, outputs, kernel, stride, padding, rng.choice([1, 1, 1, 2]), groups)
    if kind == "transposed":
        return nn.ConvTranspose3d(inputs, outputs, kernel, stride, padding)
    if kind == "norm":
        norm = rng.choice(
            [nn.BatchNorm3d(inputs), nn.InstanceNorm3d(inputs, affine=True), nn.GroupNorm(math.gcd(inputs, 8), inputs)]
        )
        return rng.choice([norm, nn.Sequential(norm, nn.LeakyReLU(inplace=True))])
    if kind == "activation":
        return rng.choice([nn.ReLU, nn.LeakyReLU, nn.PReLU, nn.ELU, nn.SiLU, nn.GELU])()
    if kind == "adaptive":
        return rng.choice([nn.AdaptiveAvgPool3d, nn.AdaptiveMaxPool3d])(kernel)
    if kind == "upsample":
        return nn.Upsample(scale_factor=2, mode=rng.choice(["nearest", "trilinear"]))
    return (nn.MaxPool3d if kind == "max" else nn.AvgPool3d)(kernel, stride, padding)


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
    x = torch.randn(case.shape).contiguous(
        memory_format=torch.channels_last_3d if case.channels_last else torch.contiguous_format
    )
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


def _has_no_baseline(layer: Any) -> bool:
    is_convolution = isinstance(layer, (nn.Conv3d, nn.ConvTranspose3d))
    return is_convolution and breaks_stock(layer.stride[0], layer.padding[0])


def run(inputs: Inputs) -> Findings:
    """Its rows are the cases that were slower."""
    found, rows = Findings(), {}
    torch.manual_seed(inputs.seed)
    for number, case in zip(range(CASES), cases(inputs.seed), strict=False):
        for name, backward in (("forward", False), ("both passes", True)):
            if not (backward and _has_no_baseline(case.layer)):
                rows[f"{number}: {case}, {name}"] = measure(case, backward)
    found.rows = {
        name: row for name, row in rows.items() if _is_slower(row["voxboost ms"] / 1e3, row["stock ms"] / 1e3)
    }
    speedups = [row["stock ms"] / row["voxboost ms"] for row in rows.values()]
    found.at_least("geometric mean over stock", statistics.geometric_mean(speedups), 1)
    found.at_most(f"timings more than 10% and 20 µs slower than stock, of {len(rows)}", len(found.rows), 0)
    found.at_most("largest distance from stock's result", max(row["differs"] for row in rows.values()), 1e-3)
    return found
