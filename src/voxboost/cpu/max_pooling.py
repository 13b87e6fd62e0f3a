"""Max pooling, one axis at a time, so that a window costs 3k comparisons rather than k³.

Stock picks a window's first maximum, or its last NaN. Each candidate therefore carries a *rank*:
its flat index, or for a NaN the index's complement, which is negative. The lowest rank wins.
"""

import math
from array import array
from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeVar

import torch

from voxboost.core.arithmetic import ceil_div, round_up
from voxboost.core.fusion import Memory
from voxboost.core.geometry import Windows
from voxboost.cpu import layout, strided
from voxboost.cpu.microkernel import LINE_FLOATS
from voxboost.jit.builder import Builder, unravel
from voxboost.jit.values import Pointer, Table, Value
from voxboost.plan import buffers, threads
from voxboost.plan.cache import planned
from voxboost.plan.kernel import Kernel

NO_INDEX = -1  # of a window that holds no input
_WORST_RANK = 2**31 - 1
_MOST_UNROLLED_TAPS = 8
_PREFETCHED_BYTES = 1024
_SLAB_BYTES = 1 << 20

_Tap = TypeVar("_Tap")


class _Spec(NamedTuple):
    channels: int
    dtype: torch.dtype
    output_dtype: torch.dtype
    index_dtype: torch.dtype | None
    taps: tuple[int, ...] = ()  # along each axis; 0 where the count is known only at run time


def _maximum(
    k: Builder,
    taps: Callable[[], Iterable[_Tap]],
    value_of: Callable[[_Tap], Value],
    rank_of: Callable[[_Tap], Value] | None,
) -> tuple[Value, Value | None]:
    best, nan = k.variable(k.vector(-math.inf)), k.variable(k.vector(0, "i32"))
    for tap in taps():
        value = value_of(tap)
        best.value = best.value.maximum(value)
        nan.value |= value.either_nan(value).to("i32")
    maximum = (best.value.reinterpret("i32") | nan.value).reinterpret("float")  # all ones is a NaN
    if rank_of is None:
        return maximum, None
    rank = k.variable(k.vector(_WORST_RANK, "i32"))
    for tap in taps():
        rank.value = rank.value.minimum(value_of(tap).equals_or_nan(maximum).choose(rank_of(tap), _WORST_RANK))
    return maximum, rank.value


@Kernel
def _pool(k: Builder, spec: _Spec, x: Pointer, y: Pointer, indices: Pointer, table: Table, parts: Value) -> None:
    """A task pools part of one output plane. Input rows, already pooled in depth, wait in a ring."""
    depth, height, width, *header = (table[i] for i in range(11))
    outputs, counts, (ring_rows, row_pitch) = header[:3], header[3:6], header[6:]
    starts = [table + 11]
    for axis in range(2):
        starts.append(starts[-1] + outputs[axis] * counts[axis])
    x, row_length, ranked = x.cast(spec.dtype), width * spec.channels, spec.index_dtype is not None
    ring = k.scratch()
    line = ring + ring_rows * row_pitch
    to_ranks = (ring_rows + 1) * row_pitch
    held = (ring + 2 * to_ranks).cast(torch.int64)  # which input row each row of the ring holds

    def window(axis: int, output: Value, locate: Callable[[Value], _Tap]) -> Callable[[], Iterable[_Tap]]:
        positions = starts[axis] + output * counts[axis]
        if not spec.taps[axis]:
            return lambda: (locate(positions[tap]) for tap in k.range(counts[axis]))
        located = [locate(positions[tap]) for tap in range(spec.taps[axis])]
        return lambda: located

    def ranks(values: Pointer) -> Pointer:
        return (values + to_ranks).cast(torch.int32)

    def keep(target: Pointer, maximum: Value, rank: Value | None) -> None:
        target.store(maximum)
        if rank is not None:
            ranks(target).store(rank)

    def pool_depth(sample: Value, d: Value, h: Value, target: Pointer) -> None:
        def locate(plane: Value) -> tuple[Pointer, Value]:
            row = plane * height + h
            return x + (sample * depth * height + row) * row_length, k.vector((row * width).to("i32"), "i32")

        rows = window(0, d, locate)

        def pool_vector(at: Value, lanes: int) -> None:
            def value_of(row: tuple[Pointer, Value]) -> Value:
                (row[0] + at + _PREFETCHED_BYTES // spec.dtype.itemsize).prefetch()
                return (row[0] + at).load(lanes)

            def rank_of(row: tuple[Pointer, Value]) -> Value:
                return (row[0] + at).load(lanes).either_nan(0.0).choose(~row[1], row[1])

            keep(target + at, *_maximum(k, rows, value_of, rank_of if ranked else None))

        with k.when(row_length >= k.lanes):
            for at in k.range(0, row_length, k.lanes):
                pool_vector(at.minimum(row_length - k.lanes), k.lanes)  # the last one overlaps
        with k.when(row_length < k.lanes):
            for at in k.range(row_length):
                pool_vector(at, 1)

    def pool_height(h: Value) -> None:
        rows = window(1, h, lambda row: ring + (row & (ring_rows - 1)) * row_pitch)

        def pool_vector(at: Value) -> None:
            rank_of = (lambda row: ranks(row + at).load()) if ranked else None
            keep(line + at, *_maximum(k, rows, lambda row: (row + at).load(), rank_of))

        for at in k.range(0, row_length, k.lanes):
            pool_vector(at)

    def pool_width(w: Value, voxel: Value) -> None:
        columns = window(2, w, lambda column: (line + column * spec.channels, k.vector(column.to("i32"), "i32")))

        def pool_vector(channel: Value, lanes: int) -> None:
            def rank_of(column: tuple[Pointer, Value]) -> Value:
                of_row = ranks(column[0] + channel).load()
                return (of_row < 0).choose(of_row - column[1], of_row + column[1])

            maximum, rank = _maximum(
                k, columns, lambda column: (column[0] + channel).load(), rank_of if ranked else None
            )
            (y.cast(spec.output_dtype) + voxel * spec.channels + channel).store(maximum, lanes)
            if rank is not None and spec.index_dtype is not None:
                index = (rank < 0).choose(~rank, rank).to(f"i{8 * spec.index_dtype.itemsize}")
                (indices.cast(spec.index_dtype) + voxel * spec.channels + channel).store(index, lanes)

        for channel, lanes in k.vectors(spec.channels):
            pool_vector(channel, lanes)

    for task in k.tasks():
        sample, d, part = unravel(task, outputs[0], parts)
        for slot in k.range(ring_rows):
            held[slot] = -1
        for h in k.range(outputs[1] * part // parts, outputs[1] * (part + 1) // parts):
            for tap in k.range(counts[1]):
                row = starts[1][h * counts[1] + tap]
                slot = row & (ring_rows - 1)
                with k.when(~held[slot].equals(row)):
                    held[slot] = row
                    pool_depth(sample, d, row, ring + slot * row_pitch)
            pool_height(h)
            for w in k.range(outputs[2]):
                pool_width(w, ((sample * outputs[0] + d) * outputs[1] + h) * outputs[2] + w)


@Kernel
def _unpool(
    k: Builder,
    spec: _Spec,
    gradient: Pointer,
    indices: Pointer,
    result: Pointer,
    slabs: Table,
    slab_count: Value,
    input_voxels: Value,
    output_voxels: Value,
) -> None:
    """A task owns a slab of input voxels, and visits in order every output whose window reaches it."""
    assert spec.index_dtype is not None
    channels, is_float32 = spec.channels, spec.dtype == torch.float32
    for task in k.tasks():
        sample, slab = unravel(task, slab_count)
        start, voxels, first_output, last_output = (slabs[slab * 4 + i] for i in range(4))
        target = result.cast(spec.dtype) + (sample * input_voxels + start) * channels
        sums = target if is_float32 else k.scratch()
        for at, lanes in k.vectors(voxels * channels):
            (sums + at).store(0.0, lanes)
        for output in k.range(sample * output_voxels + first_output, sample * output_voxels + last_output):
            for block, width in k.blocks(channels, 4):
                for channel in (block + i for i in range(width)):
                    voxel = indices.cast(spec.index_dtype)[output * channels + channel].to("i64") - start
                    with k.when((voxel >= 0) & (voxel < voxels)):
                        sums[voxel * channels + channel] += gradient.cast(spec.output_dtype)[
                            output * channels + channel
                        ]
        if not is_float32:
            for at, lanes in k.vectors(voxels * channels):
                (target + at).store((sums + at).load(lanes), lanes)


class _Taps(NamedTuple):
    table: array
    unrolled: tuple[int, ...]
    scratch: int
    empty: list[tuple[int, int]]  # the axis and position of outputs whose windows hold no input


def _taps_of(windows: Windows, channels: int) -> _Taps:
    by_axis = [windows.along(axis) for axis in range(3)]
    counts = [max(1, *map(len, each)) for each in by_axis]
    if not windows.adaptive:  # the same kernel then serves inputs smaller than the window
        counts = [
            axis.kernel if axis.kernel <= _MOST_UNROLLED_TAPS else n
            for axis, n in zip(windows.axes, counts, strict=True)
        ]
    reach = max((window[-1] - window[0] for window in by_axis[1] if window), default=0)
    ring_rows = 1 << reach.bit_length()
    row_pitch = round_up(windows.input_size[2] * channels + LINE_FLOATS, LINE_FLOATS)
    table = array("q", [*windows.input_size, *windows.output_size, *counts, ring_rows, row_pitch])
    for each, count in zip(by_axis, counts, strict=True):
        for window in each:  # repeating a tap leaves a maximum unchanged
            table.extend([*window, *[window[-1] if window else 0] * (count - len(window))])
    taps = tuple(0 if windows.adaptive or axis.kernel > _MOST_UNROLLED_TAPS else axis.kernel for axis in windows.axes)
    empty = [(axis, i) for axis, each in enumerate(by_axis) for i, window in enumerate(each) if not window]
    return _Taps(table, taps, 2 * (ring_rows + 1) * row_pitch + 2 * ring_rows, empty)


@planned
def pool(x: Memory, windows: Windows, dtype: torch.dtype, index_dtype: torch.dtype | None) -> tuple[Memory, Memory]:
    """Values and, if asked, indices, in the layout of `x`."""
    x, channels_first = layout.dense(x)
    samples, channels = layout.as_channels_last(x.shape, channels_first)
    taps, (depth, height, _) = _taps_of(windows, channels), windows.output_size
    parts, shape = min(ceil_div(4 * threads.count(), samples * depth), height), (*x.shape[:2], *windows.output_size)
    y, indices = (each and buffers.volume(shape, each, channels_first) for each in (dtype, index_dtype))
    spec = _Spec(channels, x.dtype, dtype, index_dtype)._replace(taps=taps.unrolled)
    _pool(
        spec, samples * depth * parts, x.numel(), taps.scratch, x=x, y=y, indices=indices, table=taps.table, parts=parts
    )
    for axis, position in taps.empty:
        for result, nothing in ((y, strided.number(-math.inf)), (indices, strided.number(NO_INDEX, "q"))):
            if result:
                strided.copy(result[(*[slice(None)] * (2 + axis), position)], nothing)
    return y, indices


def _slabs(windows: Windows, planes: int) -> array:
    """For each slab of input planes: its first voxel, its voxel count, and the run of outputs that reach it."""
    (depth, *plane), reaches = windows.input_size, windows.along(0)
    input_plane, output_plane = math.prod(plane), math.prod(windows.output_size[1:])
    table = array("q")
    for start in range(0, depth, planes):
        stop = min(start + planes, depth)
        near = [i for i, window in enumerate(reaches) if window and window[0] < stop and window[-1] >= start]
        first, last = (near[0], near[-1] + 1) if near else (0, 0)
        table.extend([start * input_plane, (stop - start) * input_plane, first * output_plane, last * output_plane])
    return table


@planned
def unpool(gradient: Memory, indices: Memory, windows: Windows, dtype: torch.dtype) -> Memory:
    """Adds each gradient to the voxel that its index names. The result has the layout of `indices`."""
    indices, channels_first = layout.dense(indices)
    gradient = layout.dense_as(gradient, channels_first)
    samples, channels = layout.as_channels_last(indices.shape, channels_first)
    result = buffers.volume((*indices.shape[:2], *windows.input_size), dtype, channels_first)
    depth, plane = windows.axes[0], math.prod(windows.input_size[1:]) * channels
    # Windows that straddle two slabs are visited twice, so overlapping ones want thick slabs.
    overlap = max((depth.kernel - 1) * depth.dilation + 1 - depth.stride, 0)
    planes = max(_SLAB_BYTES // (4 * plane), 8 * overlap, 1)
    planes = min(planes, ceil_div(depth.input, ceil_div(2 * threads.count(), samples)))
    planes = min(round_up(planes, depth.stride), depth.input)
    slab_count = ceil_div(depth.input, planes)
    _unpool(
        _Spec(channels, dtype, gradient.dtype, indices.dtype),
        samples * slab_count,
        result.numel(),
        0 if dtype == torch.float32 else planes * plane,
        gradient=gradient,
        indices=indices,
        result=result,
        slabs=_slabs(windows, planes),
        slab_count=slab_count,
        input_voxels=math.prod(windows.input_size),
        output_voxels=math.prod(windows.output_size),
    )
    return result
