"""Fast convolution along one axis, as three matrices.

A tile of outputs is  Aᵀ[(G w) ⊙ (Bᵀ x)]: transform the inputs and the weights to the same *points*,
multiply point by point, and transform back. Strided, transposed and direct convolution all take
this form, so one kernel serves them. A volume uses the product of three such algorithms.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import NamedTuple

from voxboost.core.arithmetic import even_block
from voxboost.core.geometry import Axis

Rows = tuple[tuple[float, ...], ...]

MOST_POINTS = 6  # with more on every axis, float32 error passes 1e-5
# Of a 3-tap kernel. It saves a ninth of the work and doubles the error, so only one axis of a volume takes it.
LONG_TILE = 6
_A, _B = Fraction(2, 3), Fraction(3, 2)  # a third of the error of the customary 1 and 2
_FINITE_POINTS = {
    3: (0, 1),
    4: (0, 1, -1),
    5: (_A, -_A, _B, -_B),
    6: (0, _A, -_A, _B, -_B),
    8: (0, 1, -1, 2, -2, Fraction(1, 2), Fraction(-1, 2)),
}


class Scheme(NamedTuple):
    """Identifies an algorithm. Positions count in steps of the dilation."""

    tile: int  # outputs for each phase of the stride; 1 is direct convolution
    kernel: int
    stride: int
    transposed: bool = False
    first_output: int = 0  # aligns a transposed convolution's tiles with its padding
    gaps: int = 0  # bias-only outputs after each real one, where stride and dilation share a factor

    @classmethod
    def of(cls, axis: Axis, tile: int, transposed: bool) -> "Scheme":
        common = math.gcd(axis.stride, axis.dilation)
        stride = axis.stride // common
        if not transposed:
            return cls(tile, axis.kernel, stride if tile > 1 else 1)
        return cls(tile, axis.kernel, stride, True, axis.padding % axis.stride // axis.dilation, common - 1)


class Algorithm(NamedTuple):
    to_points: Rows  # Bᵀ
    weights_to_points: Rows  # G
    to_outputs: Rows  # Aᵀ

    @property
    def inputs(self) -> int:
        return len(self.to_points[0])

    @property
    def taps(self) -> int:
        return len(self.weights_to_points[0])

    @property
    def points(self) -> int:
        return len(self.to_points)

    @property
    def outputs(self) -> int:
        return len(self.to_outputs)


def identity(size: int) -> Rows:
    return tuple(tuple(float(i == j) for j in range(size)) for i in range(size))


def transposed(rows: Rows) -> Rows:
    return tuple(zip(*rows, strict=True))


class _Correlation(NamedTuple):
    """outputs[i] += Σ taps[j] · inputs[i + j]"""

    outputs: Sequence[int]
    taps: Sequence[int]
    inputs: Sequence[int]


def _phases(scheme: Scheme) -> Iterator[_Correlation]:
    """Splits a strided or transposed convolution into correlations of stride 1."""
    tile, stride = scheme.tile, scheme.stride
    for phase in range(min(stride, scheme.kernel)):
        taps = range(phase, scheme.kernel, stride)
        span = tile + len(taps) - 1
        if scheme.transposed:
            late = int(phase < scheme.first_output)  # this phase's first output belongs to the tile before
            outputs = [(late + i) * stride + phase - scheme.first_output for i in range(tile)]
            first = late - (len(taps) - 1)
            yield _Correlation([i * (scheme.gaps + 1) for i in outputs], taps[::-1], range(first, first + span))
        else:
            yield _Correlation(range(tile), taps, range(phase, phase + span * stride, stride))


def _pieces(scheme: Scheme) -> Iterator[_Correlation]:
    """Cuts long kernels into pieces that need few enough points. Direct convolution has a piece per tap."""
    for outputs, taps, inputs in _phases(scheme):
        length = even_block(len(taps), {1: 1, LONG_TILE: 3}.get(scheme.tile, MOST_POINTS + 1 - scheme.tile))
        for start in range(0, len(taps), length):
            piece = taps[start : start + length]
            yield _Correlation(outputs, piece, inputs[start : start + len(piece) + scheme.tile - 1])


def _polynomial_with_roots(roots: Sequence[Fraction]) -> list[Fraction]:
    coefficients = [Fraction(1)]
    for root in roots:
        raised, kept = [Fraction(0), *coefficients], [*coefficients, Fraction(0)]
        coefficients = [a - root * b for a, b in zip(raised, kept, strict=True)]
    return coefficients


def _toom_cook(outputs: int, taps: int) -> Iterator[tuple[Sequence[Fraction | int], ...]]:
    """For each point, its coefficients on the inputs, the taps and the outputs."""

    def unit(index: int, length: int) -> list[int]:
        return [int(i == index) for i in range(length)]

    if taps == 1:
        yield from ((unit(i, outputs), [1], unit(i, outputs)) for i in range(outputs))
        return
    points = [Fraction(point) for point in _FINITE_POINTS[outputs + taps - 1]]
    for point in points:
        others = [other for other in points if other != point]
        scale = math.prod(point - other for other in others)
        on_taps = [point**j / scale for j in range(taps)]
        yield [*_polynomial_with_roots(others), 0], on_taps, [point**i for i in range(outputs)]
    yield _polynomial_with_roots(points), unit(taps - 1, taps), unit(outputs - 1, outputs)  # at infinity


@functools.cache
def footprint(scheme: Scheme) -> tuple[tuple[int, ...], int]:
    """The positions that a tile reads, and how many outputs it writes."""
    inputs = tuple(sorted({position for phase in _phases(scheme) for position in phase.inputs}))
    return inputs, scheme.tile * scheme.stride * (scheme.gaps + 1) if scheme.transposed else scheme.tile


def direct_products(scheme: Scheme) -> list[tuple[int, int, int]]:
    """Output, tap and input of each multiplication, when a tile is computed without any transform."""
    inputs, _ = footprint(scheme)
    return [
        (output, tap, inputs.index(phase.inputs[i + j]))
        for phase in _phases(scheme)
        for i, output in enumerate(phase.outputs)
        for j, tap in enumerate(phase.taps)
    ]


@functools.cache
def algorithm(scheme: Scheme) -> Algorithm:
    pieces = sorted(_pieces(scheme), key=lambda piece: piece.taps[0])
    inputs, outputs = footprint(scheme)

    def spread(coefficients: Sequence[Fraction | int], at: Sequence[int], over: Sequence[int]) -> tuple[float, ...]:
        known = dict(zip(at, coefficients, strict=True))
        return tuple(float(known.get(position, 0)) for position in over)

    to_points, weights_to_points, from_outputs = [], [], []
    for piece in pieces:
        for on_inputs, on_taps, on_outputs in _toom_cook(scheme.tile, len(piece.taps)):
            to_points.append(spread(on_inputs, piece.inputs, inputs))
            weights_to_points.append(spread(on_taps, piece.taps, range(scheme.kernel)))
            from_outputs.append(spread(on_outputs, piece.outputs, range(outputs)))
    return Algorithm(tuple(to_points), tuple(weights_to_points), transposed(tuple(from_outputs)))
