"""Passes over a channels-last volume that norms and activations are made of.

Sums are float32 over a short run of voxels and float64 beyond it, and are always taken about a
nearby value, so a large mean costs no accuracy.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from voxboost.core.arithmetic import ceil_div
from voxboost.core.fusion import Activation, Source
from voxboost.cpu import layout
from voxboost.cpu.activation import activate, activation_arguments, backpropagate
from voxboost.cpu.coefficients import Affine, Numbers, quietly
from voxboost.cpu.microkernel import LINE_FLOATS
from voxboost.jit import buffers
from voxboost.jit.builder import Builder, unravel
from voxboost.jit.kernel import Kernel
from voxboost.jit.values import Pointer, Real, Value

_RUN = 64  # voxels summed in float32
_TASK_ELEMENTS = 1 << 17
_PREFETCHED_BYTES = 2048
_AFFINE_ROWS, _GRADIENT_ROWS = 3, 5  # centre, scale, shift; then the gradient's slope and offset


class _Spec(NamedTuple):
    channels: int
    dtype: torch.dtype
    activation: str = "identity"

    @property
    def task_voxels(self) -> int:
        return max(_TASK_ELEMENTS // (self.channels * _RUN), 4) * _RUN

    @property
    def gradient_sums(self) -> int:
        return 3 if self.activation == "prelu" else 2


def _spans(k: Builder, spec: _Spec, voxels: Value) -> Iterator[tuple[Value, Value, Value, Value]]:
    """Each task, its sample, and the start and stop of its voxels in the whole batch."""
    for task in k.tasks():
        sample, part = unravel(task, (voxels + spec.task_voxels - 1) // spec.task_voxels)
        first = part * spec.task_voxels
        yield (task, sample, sample * voxels + first, sample * voxels + (first + spec.task_voxels).minimum(voxels))


def _read(volume: Pointer, spec: _Spec, voxel: Value, channel: Value, lanes: int, ahead: int = 0) -> Value:
    cell = volume.cast(spec.dtype) + voxel * spec.channels + channel
    if ahead:
        (cell + ahead).prefetch()
    return cell.load(lanes)


_Terms = Callable[[Value, int], Sequence[Value]]  # of a voxel, and of how far ahead to prefetch
_Widen = Callable[[Sequence[Value], Value], Sequence[Value]]  # of a run's float64 sums and its length


def _sum_runs(
    k: Builder,
    spec: _Spec,
    span: tuple[Value, Value],
    totals: Pointer,
    count: int,
    begin: Callable[[Value, Value, int], tuple[_Terms, _Widen]],
) -> None:
    """Fills totals[count][channels]. `begin` sets up a run, given its first voxel and a vector's channels."""
    start, stop = span
    for first in k.range(start, stop, _RUN):
        last = (first + _RUN).minimum(stop)
        for block, width in k.blocks(spec.channels, 4 * k.lanes if count == 2 else 2 * k.lanes):
            vectors = [(offset, min(k.lanes, width - offset)) for offset in range(0, width, k.lanes)]
            runs = [begin(first, block + offset, lanes) for offset, lanes in vectors]
            sums = [[k.variable(k.vector(0.0)) for _ in range(count)] for _ in vectors]
            for voxel in k.range(first, last):
                for (offset, _), (terms, _), variables in zip(vectors, runs, sums, strict=True):
                    ahead = 0 if offset % LINE_FLOATS else _RUN * spec.channels
                    for variable, term in zip(variables, terms(voxel, ahead), strict=True):
                        variable.value += term
            for (offset, lanes), (_, widen), variables in zip(vectors, runs, sums, strict=True):
                wide = widen([variable.value.to("double") for variable in variables], (last - first).to("double"))
                for row, addend in enumerate(wide):
                    cell = totals + row * spec.channels + block + offset
                    cell.store(addend + (first > start).choose(cell.load(lanes), 0.0), lanes)


@Kernel
def _moments(k: Builder, spec: _Spec, x: Pointer, totals: Pointer, voxels: Value) -> None:
    def begin(first: Value, channel: Value, lanes: int) -> tuple[_Terms, _Widen]:
        pivot = _read(x, spec, first, channel, lanes)
        pivot = (pivot * 0.0).either_nan(0.0).choose(0.0, pivot)  # so that a sum with ∞ stays ∞

        def terms(voxel: Value, ahead: int) -> list[Value]:
            deviation = _read(x, spec, voxel, channel, lanes, ahead) - pivot
            return [deviation, deviation * deviation]

        def widen(sums: Sequence[Value], length: Value) -> list[Value]:
            wide = pivot.to("double")
            total = sums[0] + wide * length
            return [total, sums[1] + wide * (sums[0] + total)]

        return terms, widen

    for task, _, start, stop in _spans(k, spec, voxels):
        _sum_runs(k, spec, (start, stop), totals.cast(torch.float64) + task * (2 * spec.channels), 2, begin)


class _Channels:
    """One vector of channels' coefficients."""

    def __init__(self, spec: _Spec, table: Pointer, slopes: Pointer, alpha: Value, channel: Value, lanes: int) -> None:
        self.spec = spec
        self.row = lambda row: (table + row * spec.channels + channel).load(lanes)
        self.centre, self.scale, self.shift = map(self.row, range(_AFFINE_ROWS))
        self.alpha = (slopes + channel).load(lanes) if spec.activation == "prelu" else alpha

    def affine(self, x: Value) -> Value:
        return (x - self.centre) * self.scale + self.shift

    def backpropagate(self, x: Value, gradient: Value) -> Value:
        return backpropagate(self.spec.activation, self.affine(x), self.alpha, gradient)


@Kernel
def _apply(
    k: Builder, spec: _Spec, x: Pointer, y: Pointer, table: Pointer, voxels: Value, slopes: Pointer, alpha: Real
) -> None:
    ahead = _PREFETCHED_BYTES // spec.dtype.itemsize
    for _, sample, start, stop in _spans(k, spec, voxels):
        rows = table + sample * (_AFFINE_ROWS * spec.channels)
        for voxel in k.range(start, stop):
            for channel, lanes in k.vectors(spec.channels):
                own = _Channels(spec, rows, slopes, alpha, channel, lanes)
                result = activate(spec.activation, own.affine(_read(x, spec, voxel, channel, lanes, ahead)), own.alpha)
                (y.cast(spec.dtype) + voxel * spec.channels + channel).store(result, lanes)


@Kernel
def _gradient_sums(
    k: Builder,
    spec: _Spec,
    x: Pointer,
    gradient: Pointer,
    totals: Pointer,
    table: Pointer,
    voxels: Value,
    slopes: Pointer,
    alpha: Real,
) -> None:
    for task, sample, start, stop in _spans(k, spec, voxels):
        rows = table + sample * (_AFFINE_ROWS * spec.channels)

        def begin(first: Value, channel: Value, lanes: int, rows: Pointer = rows) -> tuple[_Terms, _Widen]:
            own = _Channels(spec, rows, slopes, alpha, channel, lanes)

            def terms(voxel: Value, ahead: int) -> list[Value]:
                value, outer = (_read(volume, spec, voxel, channel, lanes, ahead) for volume in (x, gradient))
                inner = own.backpropagate(value, outer)
                return [inner, inner * (value - own.centre), outer * own.affine(value).minimum(0.0)][
                    : spec.gradient_sums
                ]

            return terms, lambda sums, _: sums

        target = totals.cast(torch.float64) + task * (spec.gradient_sums * spec.channels)
        _sum_runs(k, spec, (start, stop), target, spec.gradient_sums, begin)


@Kernel
def _input_gradient(
    k: Builder,
    spec: _Spec,
    x: Pointer,
    gradient: Pointer,
    result: Pointer,
    table: Pointer,
    voxels: Value,
    slopes: Pointer,
    alpha: Real,
) -> None:
    ahead = _PREFETCHED_BYTES // spec.dtype.itemsize
    for _, sample, start, stop in _spans(k, spec, voxels):
        rows = table + sample * (_GRADIENT_ROWS * spec.channels)
        for voxel in k.range(start, stop):
            for channel, lanes in k.vectors(spec.channels):
                own = _Channels(spec, rows, slopes, alpha, channel, lanes)
                slope, offset = map(own.row, range(_AFFINE_ROWS, _GRADIENT_ROWS))
                value, outer = (_read(volume, spec, voxel, channel, lanes, ahead) for volume in (x, gradient))
                # Frozen statistics have no slope, and must not turn an infinite input into NaN.
                through_statistics = slope.equals(0.0).choose(0.0, value - own.centre) * slope + offset
                total = own.backpropagate(value, outer) * own.scale + through_statistics
                (result.cast(spec.dtype) + voxel * spec.channels + channel).store(total, lanes)


def _launch(kernel: Kernel, x: torch.Tensor, activation: Activation, **arguments: object) -> None:
    spec, voxels = _Spec(x.shape[1], x.dtype, activation.kind), math.prod(x.shape[2:])
    tasks = len(x) * ceil_div(voxels, spec.task_voxels)
    kernel(spec, tasks, x.numel(), x=x, voxels=voxels, **arguments, **activation_arguments(activation, spec.channels))


def _reduce(kernel: Kernel, x: torch.Tensor, count: int, activation: Activation, **arguments: object) -> torch.Tensor:
    batch, channels = x.shape[:2]
    parts = ceil_div(math.prod(x.shape[2:]), _Spec(channels, x.dtype).task_voxels)
    totals = buffers.flat(batch * parts * count * channels, torch.float64)
    _launch(kernel, x, activation, totals=totals, **arguments)
    return totals.view(batch, parts, count, channels).sum(1)


@quietly
def _table(x: torch.Tensor, rows: Sequence[Numbers]) -> torch.Tensor:
    table = np.empty((x.shape[0], len(rows), x.shape[1]), np.float32)
    for index, row in enumerate(rows):
        table[:, index] = row
    return torch.from_numpy(table)


def moments(x: torch.Tensor) -> torch.Tensor:
    """Σx and Σx² over the voxels, as float64 [samples, 2, channels]. Volumes here are dense channels-last."""
    return _reduce(_moments, x, 2, Activation())


def apply(x: torch.Tensor, affine: Affine, activation: Activation, in_place: bool) -> torch.Tensor:
    y = x if in_place else layout.empty(x.shape, x.dtype)
    _launch(_apply, x, activation, y=y, table=_table(x, affine))
    return y


@quietly
def deferred(x: torch.Tensor, affine: Affine, activation: Activation) -> Source:
    """`apply`, left to the reader. It has no centre: the shift rounds no worse than `x` itself did."""
    scale = affine.scale.astype(np.float32)
    table = _table(x, [scale, affine.shift - affine.centre * scale])
    slopes = activation.slopes
    return Source(x, table, activation._replace(slopes=None if slopes is None else slopes.clone()))


def gradient_sums(x: torch.Tensor, gradient: torch.Tensor, affine: Affine, activation: Activation) -> Numbers:
    """With g the gradient before the activation: Σg, Σg·(x − centre), and PReLU's weight gradient."""
    count = _Spec(x.shape[1], x.dtype, activation.kind).gradient_sums
    return _reduce(_gradient_sums, x, count, activation, gradient=gradient, table=_table(x, affine)).numpy()


def input_gradient(
    x: torch.Tensor,
    gradient: torch.Tensor,
    affine: Affine,
    activation: Activation,
    slope: Numbers,
    offset: Numbers,
) -> torch.Tensor:
    """g · scale + (x − centre) · slope + offset"""
    result = layout.empty(x.shape, x.dtype)
    _launch(_input_gradient, x, activation, gradient=gradient, result=result, table=_table(x, [*affine, slope, offset]))
    return result
