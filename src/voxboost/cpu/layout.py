"""Conversion between channels-first and channels-last."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from voxboost.core import recorder
from voxboost.core.arithmetic import ceil_div
from voxboost.core.fusion import Memory
from voxboost.core.geometry import has_adjacent_channels, is_dense
from voxboost.cpu import strided
from voxboost.cpu.microkernel import Matrix
from voxboost.jit.builder import Builder, unravel
from voxboost.jit.values import Pointer, Value
from voxboost.plan import buffers, draft
from voxboost.plan.buffers import Buffer
from voxboost.plan.cache import planned
from voxboost.plan.kernel import Kernel

_TASK_VOXELS = 2048
_STRIP_VOXELS = 64  # whole cache lines of each channel, while the strip's voxels stay in cache
_LEAST_TRANSPOSED = 1 << 14  # elements; fewer do not repay compiling a kernel for their channels


def transposed(k: Builder, rows: Sequence[Value]) -> list[Value]:
    """The columns of at most a vector's worth of rows. Missing rows count as zeros."""
    lanes, half = k.lanes, 1
    vectors = [*rows, *[k.vector(0.0)] * (lanes - len(rows))]
    while half < lanes:  # swap the off-diagonal quarters of ever larger squares
        upper = [lane if lane & half == 0 else lanes + lane - half for lane in range(lanes)]
        for row in (row for row in range(lanes) if row & half == 0):
            first, second = vectors[row], vectors[row + half]
            vectors[row] = first.shuffle(second, upper)
            vectors[row + half] = first.shuffle(second, [lane + half for lane in upper])
        half *= 2
    return vectors


def transpose_block(k: Builder, source: Matrix, target: Matrix, rows: int, columns: int, pad: bool = False) -> None:
    """Transposes at most a vector's worth of rows and columns. With `pad`, missing rows become zeros."""
    vectors = transposed(k, [source.at(row, 0).load(columns) for row in range(rows)])
    for column in range(columns):
        target.at(column, 0).store(vectors[column], k.lanes if pad else rows)


class _Spec(NamedTuple):
    channels: int
    dtype: torch.dtype
    to_channels_last: bool


@Kernel
def _convert(k: Builder, spec: _Spec, first: Pointer, last: Pointer, voxels: Value) -> None:
    for task in k.tasks():
        sample, part = unravel(task, (voxels + _TASK_VOXELS - 1) // _TASK_VOXELS)
        offset = sample * voxels * spec.channels
        by_channel = Matrix(first.cast(spec.dtype) + offset, voxels)
        by_voxel = Matrix(last.cast(spec.dtype) + offset, spec.channels)
        stop = ((part + 1) * _TASK_VOXELS).minimum(voxels)
        for strip in k.range(part * _TASK_VOXELS, stop, _STRIP_VOXELS):
            for channel, channels in k.vectors(spec.channels):
                for within, count in k.vectors((stop - strip).minimum(_STRIP_VOXELS)):
                    planar = by_channel.after(channel, strip + within)
                    interleaved = by_voxel.after(strip + within, channel)
                    if spec.to_channels_last:
                        transpose_block(k, planar, interleaved, channels, count)
                    else:
                        transpose_block(k, interleaved, planar, count, channels)


@planned
def convert(x: Memory, channels_first: bool, dtype: torch.dtype | None = None) -> Memory:
    """A dense copy of a batched volume."""
    y = buffers.volume(x.shape, dtype or x.dtype, channels_first)
    first, last = (y, x) if channels_first else (x, y)
    is_transposition = is_dense(first, True) and is_dense(last, False) and not is_dense(x, channels_first)
    is_conversion = has_adjacent_channels(x) == channels_first and x.shape[1] > 1
    with draft.noting(conversion=recorder.conversion(channels_first, y.nbytes) if is_conversion else None):
        if not (is_transposition and x.dtype == y.dtype and x.dtype.is_floating_point) or x.numel() < _LEAST_TRANSPOSED:
            return strided.copy(y, x)
        voxels = math.prod(x.shape[2:])
        spec, tasks = _Spec(x.shape[1], x.dtype, not channels_first), len(x) * ceil_div(voxels, _TASK_VOXELS)
        _convert(spec, tasks, x.numel(), first=first, last=last, voxels=voxels)
    return y


def dense_as(x: Memory, channels_first: bool) -> Memory:
    return x if is_dense(x, channels_first) else convert(x, channels_first)


def dense(x: Buffer) -> tuple[Buffer, bool]:
    """`x` without gaps, in the layout nearest to its own, and whether that is channels-first."""
    channels_first = not has_adjacent_channels(x)
    return dense_as(x, channels_first), channels_first


def adjacent_channels(x: Buffer) -> Buffer:
    """`x` itself if it is any view of a channels-last volume, or else a channels-last copy."""
    return x if has_adjacent_channels(x) else convert(x, channels_first=False)


def as_channels_last(shape: Sequence[int], channels_first: bool) -> tuple[int, int]:
    """Samples and channels. A channels-first volume is a larger batch of one-channel volumes."""
    batch, channels = shape[:2]
    return (batch * channels, 1) if channels_first else (batch, channels)
