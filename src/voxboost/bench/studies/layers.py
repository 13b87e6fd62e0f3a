"""Each layer of an nnU-Net patch, beside the least time that its multiplications or its memory allow."""

import math
import statistics
import time
from collections.abc import Iterator

import torch

from voxboost.bench import limits, workloads
from voxboost.bench.studies.findings import Findings, Inputs
from voxboost.core.fusion import Activation, Epilogue, Source
from voxboost.core.geometry import Axis, Convolution
from voxboost.cpu import convolution
from voxboost.cpu.convolution import costs
from voxboost.jit import machine

METHOD = (
    "A layer applies its input's norm, sums its own statistics and allocates its result. Its float32 products are "
    "those of the method that it uses, at the measured peak. Memory is one pass over its input, weights and result, at "
    "the measured speed of a copy."
)
_ROUNDS = 7
_FEATURES, _SIDE, _CLASSES = (32, 64, 128, 256, 320), 128, 25
_GOALS = {"32→32 at 128³": 0.6, "64→64 at 64³": 0.7}  # shares of the peak


def _layer(inputs: int, outputs: int, side: int, kernel: int, stride: int = 1, transposed: bool = False) -> Convolution:
    axis = Axis(side, side * stride if transposed else side // stride, kernel, stride, (kernel - 1) // 2, 1)
    return Convolution(1, 1, inputs, outputs, (axis,) * 3, transposed)


def _layers() -> Iterator[tuple[str, Convolution]]:
    yield "stem", _layer(1, _FEATURES[0], _SIDE, 3)
    for level, width in enumerate(_FEATURES):
        side = _SIDE >> level
        yield f"{width}→{width} at {side}³", _layer(width, width, side, 3)
        yield f"{2 * width}→{width} at {side}³", _layer(2 * width, width, side, 3)
        for deeper in _FEATURES[level + 1 : level + 2]:
            yield f"{width}→{deeper}, stride 2", _layer(width, deeper, side, 3, 2)
            yield f"{deeper}→{width}, transposed", _layer(deeper, width, side // 2, 2, 2, transposed=True)
    yield "head", _layer(_FEATURES[0], _CLASSES, _SIDE, 1)


def _seconds(geometry: Convolution) -> list[float]:
    """In float32 and in half precision, which take turns."""
    x = workloads.noise((1, geometry.inputs, *(axis.input for axis in geometry.axes)), channels_last=True, seed=0)
    source = Source(x, torch.randn(1, 2, geometry.inputs), Activation("leaky_relu", 0.01))
    weight, is_normalised = torch.randn(geometry.weight_shape), geometry.axes[0].kernel == 3
    moments = torch.zeros(1, 2, geometry.outputs, dtype=torch.float64) if is_normalised else None
    operands = [source], weight, geometry, Epilogue(shift=torch.randn(geometry.outputs), moments=moments)

    def once(half: bool) -> float:
        start = time.perf_counter()
        convolution.convolve(
            *operands, torch.float32, True, half=half, may_be_planar=True, is_only_normalised=is_normalised
        )
        return time.perf_counter() - start

    _, *rounds = ((once(False), once(True)) for _ in range(1 + _ROUNDS))
    return list(map(statistics.median, zip(*rounds, strict=True)))


def run(inputs: Inputs) -> Findings:
    found, peak, isa = Findings(method=METHOD), limits.measure(), machine.host().isa
    for name, geometry in _layers():
        (seconds, in_half), choice = _seconds(geometry), costs.choose(geometry, isa, winograd=True)
        products = choice.tile_count(geometry) * costs.weight_floats(geometry, choice.schemes(geometry), isa)
        products = min(products, geometry.products)  # a direct kernel need not round its outputs up
        read = geometry.inputs * math.prod(axis.input for axis in geometry.axes) + math.prod(geometry.weight_shape)
        multiplying, moving = 2 * products / peak.flops, 4 * (read + math.prod(geometry.output_shape)) / peak.bandwidth
        figures = {"ms": seconds, "half, ms": in_half, "products, ms": multiplying, "memory, ms": moving}
        found.rows[name] = {heading: round(1e3 * each, 1) for heading, each in figures.items()}
        found.rows[name]["share of the limit"] = round(max(multiplying, moving) / seconds, 2)
        if name in _GOALS:
            found.at_least(f"share of the multiplier's peak, {name}", multiplying / seconds, _GOALS[name])
    return found
