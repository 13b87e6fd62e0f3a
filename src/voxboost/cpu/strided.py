"""Copies, fills and a little arithmetic on buffers of any rank and strides, for between a plan's kernels."""

import math
from array import array
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from voxboost.core.arithmetic import ceil_div, round_up
from voxboost.jit.builder import Builder
from voxboost.jit.values import Dtype, Pointer, Table, Value
from voxboost.plan import buffers
from voxboost.plan.buffers import Buffer
from voxboost.plan.kernel import Kernel

_TASK_ELEMENTS = 1 << 14
_SHORTEST_RUN = 8  # along a shorter axis, finding each run would cost more than it


def runs(
    k: Builder, dtypes: Sequence[Dtype], operands: Table, axes: Table
) -> Iterator[tuple[list[Pointer], list[Value], Value]]:
    """Each run along the innermost axis: where it begins in every operand, their strides, and its length."""
    rank, total, axes_start = axes[0], axes[1], axes + 2
    length, strides = axes_start[0], [axes_start[1 + i] for i in range(len(dtypes))]
    for task in k.tasks():
        position, stop = k.variable(task * _TASK_ELEMENTS), ((task + 1) * _TASK_ELEMENTS).minimum(total)
        for first in k.until(position, stop):
            rest, offsets = k.variable(first), [k.variable(0) for _ in dtypes]
            for axis in k.range(rank):
                entry = axes_start + axis * (1 + len(dtypes))
                index, rest.value = rest.value % entry[0], rest.value // entry[0]
                for i, offset in enumerate(offsets):
                    offset.value += index * entry[1 + i]
            count = (length - first % length).minimum(stop - first)
            yield [k.address(operands[i], each) + offsets[i].value for i, each in enumerate(dtypes)], strides, count
            position.value = first + count


def launch(
    kernel: Kernel, spec: tuple[object, ...], operands: Sequence[Buffer], scratch_floats: int = 0, **others: Any
) -> None:
    """For a kernel that walks `runs`. The first operand has the shape, to which the others broadcast."""
    shape = operands[0].shape
    by_axis = zip(shape, *(each.expand(*shape).strides for each in operands), strict=True)
    axes: list[list[int]] = []  # a size and each operand's stride, the innermost first
    for size, *strides in sorted((each for each in by_axis if each[0] > 1), key=lambda each: each[1]):
        if axes and strides == [axes[-1][0] * stride for stride in axes[-1][1:]]:
            axes[-1][0] *= size
        else:
            axes.append([size, *strides])
    axes = axes or [[1] * (1 + len(operands))]
    if axes[0][0] < _SHORTEST_RUN:
        axes.insert(0, axes.pop(axes.index(max(axes))))
    total = math.prod(shape)
    table = array("q", [len(axes), total, *(number for axis in axes for number in axis)])
    spec = *spec, *(each.dtype for each in operands)
    kernel(spec, ceil_div(total, _TASK_ELEMENTS), total, scratch_floats, operands=list(operands), axes=table, **others)


@Kernel
def _copy(k: Builder, dtypes: tuple[torch.dtype, ...], operands: Table, axes: Table) -> None:
    element = {torch.float64: "double", torch.int32: "i32", torch.int64: "i64"}.get(dtypes[0], "float")
    for (y, x), (y_stride, x_stride), count in runs(k, dtypes, operands, axes):
        in_vectors = (y_stride.equals(1) & (x_stride <= 1)).choose(count - count % k.lanes, 0)
        with k.when(x_stride.equals(0)):
            repeated = k.vector(x[0].to(element), element)
            for i in k.range(0, in_vectors, k.lanes):
                (y + i).store(repeated)
        for i in k.range(0, in_vectors * x_stride, k.lanes):
            (y + i).store((x + i).load().to(element))
        for i in k.range(in_vectors, count):
            y[i * y_stride] = x[i * x_stride].to(element)


def copy(target: Buffer, source: Buffer) -> Buffer:
    launch(_copy, (), [target, source])
    return target


def number(value: float, typecode: str = "f") -> Buffer:
    return buffers.constant(array(typecode, [value]))


def zeros(shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Buffer:
    """Of a dtype of at least four bytes. One kernel then serves them all."""
    result = buffers.empty(shape, dtype)
    copy(Buffer(result.slot, 0, (result.nbytes // 4,), (1,), torch.float32), number(0))
    return result


def flag() -> Buffer:
    """For `draft.when`. It starts clear."""
    return zeros((1,), torch.int64)


def contiguous(x: Buffer, dtype: torch.dtype | None = None) -> Buffer:
    is_ready = x.is_contiguous() and dtype in (None, x.dtype)
    return x if is_ready else copy(buffers.empty(x.shape, dtype or x.dtype), x)


def padded(x: Buffer, shape: Sequence[int]) -> Buffer:
    """In float32, with zeros after its values along each axis."""
    result = zeros(shape)
    copy(result[tuple(map(slice, x.shape))], x)
    return result


def in_panels(weight: Buffer, width: int) -> Buffer:
    """Contiguous weights as float32 [panels, values of one output, width], with zeros after the last output."""
    outputs, values = len(weight), math.prod(weight.shape[1:])
    whole = padded(weight.view(outputs, values), (round_up(outputs, width), values))
    return contiguous(whole.view(len(whole) // width, width, values).permute(0, 2, 1))


class PerElement:
    """Wraps a function from float64 numbers to several others. A call applies it to buffers, element by element."""

    def __init__(self, function: Callable[..., Sequence[Value]]) -> None:
        self.function = function

    def __repr__(self) -> str:
        return f"{self.function.__module__}.{self.function.__name__}"

    def __call__(self, results: Sequence[Buffer], *operands: Buffer) -> None:
        launch(_per_element, (self, len(results)), [*results, *operands])


@Kernel
def _per_element(k: Builder, spec: tuple[Any, ...], operands: Table, axes: Table) -> None:
    applied, results, *dtypes = spec
    for starts, strides, count in runs(k, dtypes, operands, axes):
        for i in k.range(count):
            cells = [start + i * stride for start, stride in zip(starts, strides, strict=True)]
            numbers = applied.function(*(cell[0].to("double") for cell in cells[results:]))
            for cell, result in zip(cells[:results], numbers, strict=True):
                cell[0] = result.to(cell.element)


@Kernel
def _find(k: Builder, sought: str, x: Pointer, count: Value, found: Table) -> None:
    for _ in k.tasks():
        for i in k.range(count):
            with k.when(x[i].equals(0.0) if sought == "zero" else (x[i] * 0.0).either_nan(0.0)):
                found[0] = 1


def find(sought: str, x: Buffer, found: Buffer) -> None:
    """Sets the flag if a few contiguous float32 values have one that is "zero", or one that is "not finite"."""
    _find(sought, 1, 0, x=x, count=x.numel(), found=found)


_SUMMED_COLUMNS = 64


@Kernel
def _add_rows(k: Builder, dtype: torch.dtype, rows: Pointer, totals: Pointer, ranges: Table, width: Value) -> None:
    parts = (width + _SUMMED_COLUMNS - 1) // _SUMMED_COLUMNS
    for task in k.tasks():
        target, first = task // parts, task % parts * _SUMMED_COLUMNS
        for row in k.range(ranges[2 * target], ranges[2 * target + 1]):
            for column, lanes in k.vectors((width - first).minimum(_SUMMED_COLUMNS)):
                cell = totals.cast(dtype) + target * width + first + column
                cell.store(cell.load(lanes) + (rows.cast(dtype) + row * width + first + column).load(lanes), lanes)


def add_rows(rows: Buffer, totals: Buffer, ranges: Sequence[range]) -> Buffer:
    """Adds each run of contiguous rows, in order, to the total with its number."""
    width = math.prod(rows.shape[1:])
    tasks, table = (
        len(ranges) * ceil_div(width, _SUMMED_COLUMNS),
        array("q", [n for r in ranges for n in (r.start, r.stop)]),
    )
    _add_rows(rows.dtype, tasks, rows.numel(), rows=rows, totals=totals, ranges=table, width=width)
    return totals
