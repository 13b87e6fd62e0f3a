"""The sweep's seeded random layers: on volumes, and on images, lines and tokens."""

import itertools
import math
import random
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

_VOLUME_CASES, _FLAT_CASES, _BLOCK_CASES = 500, 100, 50
_MOST_ELEMENTS, _MOST_PRODUCTS, _MOST_WEIGHTS = 1 << 25, 1 << 32, 1 << 24
_LONGEST_SIDE = {1: 1 << 16, 2: 1024, 3: 160}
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


class Warp(nn.Module):
    """Its first three channels are also the grid."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return F.grid_sample(x, x[:, :3].movedim(1, -1).tanh(), align_corners=True)


class Attention(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (x @ x.mT / x.shape[-1]).softmax(-1) @ x


class ChannelNorm(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return F.silu(F.normalize(x, dim=1) * x.shape[1] ** 0.5)


def cases(seed: int) -> Iterator[Case]:
    rng = random.Random(seed)
    yield from itertools.islice(_feasible(rng, lambda: _of_rank(rng, 3)), _VOLUME_CASES)
    yield from itertools.islice(_feasible(rng, lambda: _of_rank(rng, rng.choice([1, 2, 2]))), _FLAT_CASES)
    yield from itertools.islice(_feasible(rng, lambda: _block(rng)), _BLOCK_CASES)


def _feasible(rng: random.Random, draw: Callable[[], tuple[nn.Module, tuple[int, ...]]]) -> Iterator[Case]:
    while True:
        with torch.device("meta"):
            layer, shape = draw()
            try:
                y = layer(torch.empty(shape))
            except (RuntimeError, ValueError):
                continue
        weights = sum(parameter.numel() for parameter in layer.parameters())
        products = weights * shape[0] * min(math.prod(shape[2:]), math.prod(y.shape[2:]))
        is_small = max(math.prod(shape), y.numel()) <= _MOST_ELEMENTS and weights <= _MOST_WEIGHTS
        if y.numel() and is_small and products <= _MOST_PRODUCTS:
            layer.to_empty(device="cpu").apply(lambda each: getattr(each, "reset_parameters", lambda: None)())
            yield Case(layer, shape, rng.random() < 0.5 and len(shape) > 3)


def _between(rng: random.Random, low: int, high: int) -> int:
    return round(math.exp(rng.uniform(math.log(low), math.log(high))))


def _channels(rng: random.Random) -> int:
    return rng.choice([_between(rng, 1, 1024), 2 ** rng.randint(0, 10)])


def _shape(rng: random.Random, rank: int) -> tuple[int, ...]:
    side, inputs = _between(rng, 2, _LONGEST_SIDE[rank]), _channels(rng)
    size = [rng.choice([side, side, _between(rng, 1, _LONGEST_SIDE[rank])]) for _ in range(rank)]
    return rng.choice([1, 1, 2, _between(rng, 1, 16)]), inputs, *size


def _of_rank(rng: random.Random, rank: int) -> tuple[nn.Module, tuple[int, ...]]:
    shape = _shape(rng, rank)
    return _layer(rng, rank, shape[1], _channels(rng)), shape


def _layer(rng: random.Random, rank: int, inputs: int, outputs: int) -> nn.Module:
    def ranked(name: str) -> Callable[..., nn.Module]:
        return getattr(nn, f"{name}{rank}d")

    kind, side, stride = rng.choice(_KINDS), rng.choice([1, 2, 3, 3, 3, 5, 7]), rng.choice([1, 1, 2])
    kernel = (1 if rng.random() < 0.15 else side, side, side)[-rank:]
    padding = tuple(each // 2 for each in kernel) if side % 2 else 0
    if kind in ("convolution", "depthwise"):
        outputs, groups = (inputs, inputs) if kind == "depthwise" else (outputs, 1)
        return ranked("Conv")(inputs, outputs, kernel, stride, padding, rng.choice([1, 1, 1, 2]), groups)
    if kind == "transposed":
        return ranked("ConvTranspose")(inputs, outputs, kernel, stride, padding)
    if kind == "norm":
        by_group = nn.GroupNorm(math.gcd(inputs, 8), inputs)
        norm = rng.choice([ranked("BatchNorm")(inputs), ranked("InstanceNorm")(inputs, affine=True), by_group])
        return rng.choice([norm, nn.Sequential(norm, nn.LeakyReLU(inplace=True))])
    if kind == "activation":
        return rng.choice([nn.ReLU, nn.LeakyReLU, nn.PReLU, nn.ELU, nn.SiLU, nn.GELU])()
    if kind == "adaptive":
        return ranked(rng.choice(["AdaptiveAvgPool", "AdaptiveMaxPool"]))(kernel)
    if kind == "upsample":
        linear = ("linear", "bilinear", "trilinear")[rank - 1]
        return nn.Upsample(scale_factor=2, mode=rng.choice(["nearest", linear]))
    return ranked("MaxPool" if kind == "max" else "AvgPool")(kernel, stride, padding)


def _block(rng: random.Random) -> tuple[nn.Module, tuple[int, ...]]:
    kind, shape, width = rng.choice(["warp", "attention", "MLP", "bottleneck", "norm"]), _shape(rng, 3), _channels(rng)
    tokens = _between(rng, 1, 16), _between(rng, 16, 1024), width
    if kind == "warp":
        return Warp(), (shape[0], rng.randint(3, 8), *shape[2:])
    if kind == "attention":
        return Attention(), tokens
    if kind == "MLP":
        return nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)), tokens
    after = [ChannelNorm()] if kind == "norm" else [nn.GELU(), nn.Conv3d(width, shape[1], 1)]
    return nn.Sequential(nn.Conv3d(shape[1], width, 1), *after), shape
