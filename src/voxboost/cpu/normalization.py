"""Passes over a channels-last volume that norms and activations are made of.

Sums are float32 over a short run of voxels and float64 beyond it, and are always taken about a
nearby value, so a large mean costs no accuracy.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from voxboost.core.arithmetic import ceil_div
from voxboost.core.fusion import FROZEN, IDENTITY, Activation, Memory
from voxboost.core.geometry import is_dense
from voxboost.cpu import layout, statistics, strided
from voxboost.cpu.activation import activate, activation_arguments, backpropagate
from voxboost.cpu.microkernel import LINE_FLOATS
from voxboost.cpu.statistics import Scaling, rows_of
from voxboost.jit.builder import Builder, unravel
from voxboost.jit.values import Pointer, Real, Value
from voxboost.plan import buffers, draft
from voxboost.plan.buffers import Buffer
from voxboost.plan.cache import planned
from voxboost.plan.kernel import Kernel

_RUN = 64  # voxels summed in float32
_TASK_ELEMENTS = 1 << 17
_PREFETCHED_BYTES = 2048
_AFFINE_ROWS, _GRADIENT_ROWS = 3, 5  # centre, scale, shift; then the gradient's slope and offset


class _Spec(NamedTuple):
    channels: int
    dtype: torch.dtype
    activation: str = "identity"
    gap: int = 0  # other channels between two voxels, where they are only summed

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
    cell = volume.cast(spec.dtype) + voxel * (spec.channels + spec.gap) + channel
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
                    ahead = 0 if offset % LINE_FLOATS else _RUN * (spec.channels + spec.gap)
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


def _gap(x: Buffer) -> int:
    """If it is some of a dense volume's channels, as the gradient of a part of a `cat` is, the count of the others."""
    channels, (depth, height, width), pitch = x.shape[1], x.shape[2:], x.strides[4]
    is_slice = tuple(x.strides) == (depth * height * width * pitch, 1, height * width * pitch, width * pitch, pitch)
    return pitch - channels if is_slice and pitch > channels and not is_dense(x, channels_first=False) else 0


def _launch(kernel: Kernel, x: Buffer, activation: Activation, y: Buffer | None = None, **arguments: Any) -> None:
    spec, voxels = _Spec(x.shape[1], x.dtype, activation.kind, _gap(x)), math.prod(x.shape[2:])
    tasks, arguments = (
        len(x) * ceil_div(voxels, spec.task_voxels),
        arguments | activation_arguments(activation, spec.channels),
    )
    with draft.noting(overwritable=y and (y, [x])):
        kernel(spec, tasks, x.numel(), x=x, y=y, voxels=voxels, **arguments)


def _reduce(kernel: Kernel, x: Buffer, count: int, activation: Activation, **arguments: Any) -> Buffer:
    (batch, channels), parts = x.shape[:2], ceil_div(math.prod(x.shape[2:]), _Spec(x.shape[1], x.dtype).task_voxels)
    partials = buffers.empty((batch * parts, count, channels), torch.float64)
    _launch(kernel, x, activation, totals=partials, **arguments)
    runs = [range(sample * parts, (sample + 1) * parts) for sample in range(batch)]
    return strided.add_rows(partials, strided.zeros((batch, count, channels), torch.float64), runs)


def _table(scaling: Scaling, rows: int) -> Buffer:
    """With its first three rows filled."""
    samples, _, channels = scaling.statistics.shape
    table = strided.zeros((samples, rows, channels))
    statistics.centred(rows_of(table)[:_AFFINE_ROWS], *scaling.operands())
    return table


def _dense(volume: Buffer) -> Buffer:
    return layout.dense_as(volume, channels_first=False)


@planned
def moments(x: Memory) -> Memory:
    """Σx and Σx² over the voxels, as float64 [samples, 2, channels]."""
    return _reduce(_moments, x if _gap(x) else _dense(x), 2, IDENTITY)


@planned
def apply(x: Memory, scaling: Scaling, activation: Activation) -> Memory:
    y = buffers.volume(x.shape, x.dtype)
    _launch(_apply, _dense(x), activation, y, table=_table(scaling, _AFFINE_ROWS))
    return y


@planned
def gradient_sums(x: Memory, gradient: Memory, scaling: Scaling, activation: Activation) -> tuple[Memory, Memory]:
    """Float64 rows with the gradients of the bias, the weight and any slopes. Then the sums for `input_gradient`."""
    count, table = _Spec(x.shape[1], x.dtype, activation.kind).gradient_sums, _table(scaling, _AFFINE_ROWS)
    sums = _reduce(_gradient_sums, _dense(x), count, activation, gradient=_dense(gradient), table=table)
    weighted = buffers.empty(scaling.statistics.shape, torch.float64)
    statistics.about_the_mean([sums[:, 1], *rows_of(weighted)], sums[:, 0], sums[:, 1], *scaling.operands())
    return strided.add_rows(sums, strided.zeros((3, x.shape[1]), torch.float64), [range(len(x))]), weighted


@planned
def input_gradient(x: Memory, gradient: Memory, scaling: Scaling, activation: Activation, means: Memory) -> Memory:
    """`means` are those of the sums, over all that share statistics. Frozen statistics have none."""
    table, result = _table(scaling, _GRADIENT_ROWS), buffers.volume(x.shape, x.dtype)
    if means is not None:
        statistics.through_statistics(rows_of(table)[_AFFINE_ROWS:], *rows_of(means), *scaling.operands())
    _launch(_input_gradient, _dense(x), activation, gradient=_dense(gradient), result=result, table=table)
    return result


@planned
def backward(
    x: Memory, gradient: Memory, scaling: Scaling, activation: Activation, groups: int, wanted: tuple[bool, bool]
) -> tuple[Memory, Memory]:
    """The input's gradient and the parameters' rows, or None for the one that is not `wanted`."""
    x, gradient, rows, means = _dense(x), _dense(gradient), None, None
    if wanted[1] or groups != FROZEN:
        rows, sums = gradient_sums(x, gradient, scaling, activation)
        means = None if groups == FROZEN else statistics.shared_means(sums, groups, math.prod(x.shape[2:]))
    return input_gradient(x, gradient, scaling, activation, means) if wanted[0] else None, rows if wanted[1] else None
