"""Conversion between channels-first and channels-last."""

import math
from typing import NamedTuple

import torch

from voxboost.core.arithmetic import ceil_div
from voxboost.core.geometry import channels_first_strides, channels_last_strides, has_adjacent_channels
from voxboost.cpu.microkernel import Matrix
from voxboost.jit import buffers
from voxboost.jit.builder import Builder, unravel
from voxboost.jit.kernel import Kernel
from voxboost.jit.values import Pointer, Value

_TASK_VOXELS = 2048
_STRIP_VOXELS = 64  # whole cache lines of each channel, while the strip's voxels stay in cache
_SMALLEST_KERNEL_COPY = 1 << 14


def transpose_block(k: Builder, source: Matrix, target: Matrix, rows: int, columns: int, pad: bool = False) -> None:
    """Transposes at most a vector's worth of rows and columns. With `pad`, missing rows become zeros."""
    lanes = k.lanes
    vectors = [source.at(row, 0).load(columns) if row < rows else k.vector(0.0) for row in range(lanes)]
    half = 1
    while half < lanes:  # swap the off-diagonal quarters of ever larger squares
        upper = [lane if lane & half == 0 else lanes + lane - half for lane in range(lanes)]
        for row in (row for row in range(lanes) if row & half == 0):
            first, second = vectors[row], vectors[row + half]
            vectors[row] = first.shuffle(second, upper)
            vectors[row + half] = first.shuffle(second, [lane + half for lane in upper])
        half *= 2
    for column in range(columns):
        target.at(column, 0).store(vectors[column], lanes if pad else rows)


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


def empty_channels_last(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    return buffers.allocate(shape, channels_last_strides(shape), dtype)


def convert(x: torch.Tensor, to_channels_last: bool) -> torch.Tensor:
    """A dense copy of a batched volume."""
    strides = channels_last_strides if to_channels_last else channels_first_strides
    y = buffers.allocate(x.shape, strides(x.shape), x.dtype)
    first, last = (x, y) if to_channels_last else (y, x)
    is_transposition = first.is_contiguous() and last.is_contiguous(memory_format=torch.channels_last_3d)
    if not is_transposition or x.numel() < _SMALLEST_KERNEL_COPY:
        return y.copy_(x.detach())
    voxels = math.prod(x.shape[2:])
    tasks = len(x) * ceil_div(voxels, _TASK_VOXELS)
    _convert(_Spec(x.shape[1], x.dtype, to_channels_last), tasks, x.numel(), first=first, last=last, voxels=voxels)
    return y


def dense_channels_last(x: torch.Tensor) -> torch.Tensor:
    return x if x.is_contiguous(memory_format=torch.channels_last_3d) else convert(x, True)


def adjacent_channels(x: torch.Tensor) -> torch.Tensor:
    """`x` itself if it is any view of a channels-last volume, or else a channels-last copy."""
    return x if has_adjacent_channels(x) else convert(x, True)
