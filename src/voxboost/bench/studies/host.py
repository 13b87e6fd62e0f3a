"""What watching a model costs: the time around nnU-Net's launches, and networks too small or too odd to gain much."""

import copy
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import torch
from torch import nn

from voxboost.accelerate import accelerate
from voxboost.bench import networks
from voxboost.bench.studies.findings import Findings, Inputs
from voxboost.runtime.executable import Executable

METHOD = "Inference. The sides take turns, a few calls in a row each. A ratio is the median of the turns' ratios."
_TURNS, _TURN_SECONDS = 15, 0.1
_PATCHES = {(128, 128, 128): (6, 1.02), (40, 56, 40): (4, 1.1), (16, 16, 16): (3, 1.5)}  # stages, and the goal


def _unit(inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False), nn.BatchNorm2d(outputs)]


class _Residual(nn.Module):
    def __init__(self, body: Sequence[nn.Module], skip: Sequence[nn.Module] | None, after: nn.Module) -> None:
        super().__init__()
        self.body, self.skip, self.after = nn.Sequential(*body), None if skip is None else nn.Sequential(*skip), after

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.after(self.body(x) if self.skip is None else self.body(x) + self.skip(x))


def _classifier(layers: Sequence[nn.Module], width: int) -> nn.Module:
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 1000))


def mobilenet() -> nn.Module:
    layers, width = [*_unit(3, 16, 3, 2), nn.Hardswish()], 16
    for outputs, repeats in ((16, 1), (24, 2), (40, 5), (96, 3)):
        for stride in [2] + [1] * (repeats - 1):
            wide = 4 * width
            body = *_unit(width, wide, 1), nn.ReLU(), *_unit(wide, wide, 3, stride, wide), nn.ReLU()
            layers.append(_Residual([*body, *_unit(wide, outputs, 1)], [] if stride == 1 else None, nn.Identity()))
            width = outputs
    return _classifier(layers, width)


def resnet() -> nn.Module:
    layers, width = [*_unit(3, 64, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)], 64
    for outputs in (64, 64, 128, 128, 256, 256, 512, 512):
        stride = outputs // width
        body = *_unit(width, outputs, 3, stride), nn.ReLU(True), *_unit(outputs, outputs, 3)
        layers.append(_Residual(body, _unit(width, outputs, 1, stride) if stride > 1 else [], nn.ReLU(True)))
        width = outputs
    return _classifier(layers, width)


class _Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.mix, self.project = nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        query, key, value = self.mix(self.norm(x)).unflatten(-1, (3, -1, 32)).permute(2, 0, 3, 1, 4)
        x = x + self.project(nn.functional.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class _Transformer(nn.Module):
    def __init__(self, width: int, patch: int) -> None:
        super().__init__()
        self.patches, self.blocks = (
            nn.Conv2d(3, width, patch, patch),
            nn.Sequential(*(_Block(width) for _ in range(12))),
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.blocks(self.patches(x).flatten(2).mT).mean(1)


class _Recogniser(nn.Module):
    """A beam search follows its one layer, whose result stays alive meanwhile."""

    def __init__(self) -> None:
        super().__init__()
        self.layer = nn.Conv2d(32, 32, 3, padding=1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        features, beams = self.layer(x), [0.0]
        for row in features.mean(2)[0].T.log_softmax(1).tolist():
            beams = sorted((score + max(p, -9.0) for score in beams for p in row), key=lambda each: -each)[:20]
        return torch.tensor(beams)


_IMAGE = 1, 3, 224, 224
_SMALL: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...]]] = {
    "MobileNet-like": (mobilenet, _IMAGE),
    "ResNet-18": (resnet, _IMAGE),
    "transformer, 196 tokens of 192": (lambda: _Transformer(192, 16), _IMAGE),
    "transformer, 49 tokens of 96": (lambda: _Transformer(96, 32), _IMAGE),
    "mostly plain Python": (_Recogniser, (1, 32, 32, 256)),
}


def _seconds(call: Callable[[], Any]) -> float:
    start, calls = time.perf_counter(), 0
    while (spent := time.perf_counter() - start) < _TURN_SECONDS:
        call()
        calls += 1
    return spent / calls


def _beside_stock(stock: nn.Module, x: torch.Tensor) -> dict[str, float]:
    ours = accelerate(copy.deepcopy(stock))
    difference = float((ours(x) - stock(x)).norm() / stock(x).norm())
    turns = [(_seconds(lambda: stock(x)), _seconds(lambda: ours(x))) for _ in range(_TURNS)]
    stocks, own = (statistics.median(each) * 1e3 for each in zip(*turns, strict=True))
    return {
        "stock ms": stocks,
        "ms": own,
        "speed-up": statistics.median(a / b for a, b in turns),
        "differs": difference,
    }


def _beside_its_launches(model: nn.Module, x: torch.Tensor) -> dict[str, float]:
    spent: list[float] = []

    def timed(executable: Executable, addresses: Sequence[int], run: Any = Executable.run) -> None:
        start = time.perf_counter()
        run(executable, addresses)
        spent.append(time.perf_counter() - start)

    calls = []
    with mock.patch.object(Executable, "run", timed):
        for _ in range(1 + _TURNS):  # the first plans
            start, spent[:] = time.perf_counter(), []
            model(x)
            calls.append((time.perf_counter() - start, sum(spent)))
    own, ratio = statistics.median(call for call, _ in calls), statistics.median(call / loop for call, loop in calls)
    return {"ms": own * 1e3, "over its native loop": ratio}


@torch.no_grad()
def run(inputs: Inputs) -> Findings:
    found = Findings(method=METHOD)
    torch.manual_seed(inputs.seed)
    for size, (stages, goal) in _PATCHES.items():
        model = accelerate(networks.nnunet(25, (32, 64, 128, 256, 320, 320)[:stages]).eval())
        name = f"nnU-Net at {'×'.join(map(str, size))}"
        row = found.rows[name] = _beside_its_launches(model, torch.randn(1, 1, *size))
        found.at_most(f"{name}: a call over its native loop", row["over its native loop"], goal)
    for name, (make, shape) in _SMALL.items():
        row = found.rows[name] = _beside_stock(make().eval(), torch.randn(shape))
        found.at_least(f"{name}: speed-up over stock", row["speed-up"], 0.95)
    found.at_most(
        "largest distance from stock's result", max(row.get("differs", 0) for row in found.rows.values()), 1e-4
    )
    return found
