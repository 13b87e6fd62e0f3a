"""Separable weighted sums of voxels: average pooling, upsampling, and the gradients of both."""

from array import array
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch

from voxboost.core.arithmetic import ceil_div
from voxboost.core.fusion import Memory
from voxboost.cpu import layout
from voxboost.cpu.microkernel import LINE_FLOATS
from voxboost.jit.builder import Builder, unravel
from voxboost.jit.values import Index, Pointer, Table, Value
from voxboost.plan import buffers
from voxboost.plan.cache import planned
from voxboost.plan.kernel import Kernel

Weights = list[list[tuple[int, float]]]  # for each output along an axis, its inputs and their weights

_VECTORS = 4  # summed side by side
_TASK_ROWS = 16


class Matrices(NamedTuple):
    """Three sparse matrices, stored one after another by rows."""

    output_size: tuple[int, ...]
    starts: tuple[int, ...]
    positions: tuple[int, ...]
    weights: tuple[float, ...]

    @classmethod
    def of(cls, by_axis: Sequence[Weights]) -> "Matrices":
        rows = [row for weights in by_axis for row in weights]
        return cls(
            tuple(map(len, by_axis)),
            tuple(accumulate(map(len, rows), initial=0)),
            tuple(position for row in rows for position, _ in row),
            tuple(weight for row in rows for _, weight in row),
        )


class _Spec(NamedTuple):
    channels: int
    dtype: torch.dtype
    output_dtype: torch.dtype


@Kernel
def _resample(
    k: Builder, spec: _Spec, x: Pointer, y: Pointer, sizes: Table, starts: Table, positions: Table, weights: Pointer
) -> None:
    """For each output row: sums input rows into one line, then sums that line's voxels."""
    depth, height, width, *outputs = (sizes[i] for i in range(6))
    line, row_length = k.scratch(), width * spec.channels

    def terms(axis: int, output: Value) -> Iterator[tuple[Value, Value]]:
        row = sum(outputs[:axis], output)
        for i in k.range(starts[row], starts[row + 1]):
            yield positions[i], k.vector(weights[i])

    def vectors(length: int) -> list[tuple[int, int]]:
        return [(offset, min(k.lanes, length - offset)) for offset in range(0, length, k.lanes)]

    def sum_rows(sample: Value, d: Value, h: Value, at: Index, length: int) -> None:
        totals = {vector: k.variable(k.vector(0.0)) for vector in vectors(length)}
        for plane, depth_weight in terms(0, d):
            in_plane = {vector: k.variable(k.vector(0.0)) for vector in totals}  # keeps long sums accurate
            for row, weight in terms(1, h):
                source = x.cast(spec.dtype) + ((sample * depth + plane) * height + row) * row_length + at
                for (offset, lanes), total in in_plane.items():
                    total.value += (source + offset).load(lanes) * weight
            for vector, total in totals.items():
                total.value += in_plane[vector].value * depth_weight
        for (offset, _), total in totals.items():
            (line + at + offset).store(total.value)

    def sum_columns(w: Value, channel: Value, length: int, target: Pointer) -> None:
        totals = {vector: k.variable(k.vector(0.0)) for vector in vectors(length)}
        for column, weight in terms(2, w):
            for (offset, _), total in totals.items():
                total.value += (line + column * spec.channels + channel + offset).load() * weight
        for (offset, lanes), total in totals.items():
            (target + channel + offset).store(total.value, lanes)

    for task in k.tasks():
        sample, d, part = unravel(task, outputs[0], (outputs[1] + _TASK_ROWS - 1) // _TASK_ROWS)
        for h in k.range(part * _TASK_ROWS, ((part + 1) * _TASK_ROWS).minimum(outputs[1])):
            whole = row_length - row_length % (_VECTORS * k.lanes)
            for at in k.range(0, whole, _VECTORS * k.lanes):
                sum_rows(sample, d, h, at, _VECTORS * k.lanes)
            for at, lanes in k.vectors(row_length - whole):
                sum_rows(sample, d, h, whole + at, lanes)
            for w in k.range(outputs[2]):
                voxel = ((sample * outputs[0] + d) * outputs[1] + h) * outputs[2] + w
                for channel, length in k.blocks(spec.channels, _VECTORS * k.lanes):
                    sum_columns(w, channel, length, y.cast(spec.output_dtype) + voxel * spec.channels)


@planned
def resample(x: Memory, matrices: Matrices, dtype: torch.dtype) -> Memory:
    """The result has the layout of `x`."""
    (x, channels_first), size = layout.dense(x), matrices.output_size
    samples, channels = layout.as_channels_last(x.shape, channels_first)
    y = buffers.volume((*x.shape[:2], *size), dtype, channels_first)
    _resample(
        _Spec(channels, x.dtype, dtype),
        samples * size[0] * ceil_div(size[1], _TASK_ROWS),
        x.numel() + y.numel(),
        x.shape[4] * channels + LINE_FLOATS,
        x=x,
        y=y,
        sizes=array("q", [*x.shape[2:], *size]),
        starts=array("q", matrices.starts),
        positions=array("q", matrices.positions),
        weights=array("f", matrices.weights),
    )
    return y
