"""Element-wise functions, gathers, reductions and matrix products on float32 buffers of any rank and strides."""

import math
from array import array
from collections.abc import Sequence

import torch

from voxboost.core.arithmetic import ceil_div, round_up
from voxboost.cpu import functions, microkernel, strided
from voxboost.cpu.microkernel import LINE_FLOATS, Accumulator, Matrix
from voxboost.jit import machine
from voxboost.jit.builder import Builder, unravel
from voxboost.jit.values import Pointer, Table, Value
from voxboost.plan import buffers, draft
from voxboost.plan.buffers import Buffer
from voxboost.plan.kernel import Kernel

_TASK_ELEMENTS = 1 << 14
_TASK_ROWS = 48


@Kernel
def _each(k: Builder, spec: tuple[str, ...], operands: Table, axes: Table) -> None:
    name, *dtypes = spec
    for (y, *xs), (y_stride, *x_strides), count in strided.runs(k, dtypes, operands, axes):
        repeated, is_dense = [k.scratch() + i * LINE_FLOATS for i in range(len(xs))], y_stride.equals(1)
        for x, stride, copy in zip(xs, x_strides, repeated, strict=True):
            copy.store(x[0])
            is_dense &= stride <= 1
        in_vectors = is_dense.choose(count - count % k.lanes, 0)
        for i in k.range(0, in_vectors, k.lanes):
            cells = ((x + i).where(stride > 0, copy) for x, stride, copy in zip(xs, x_strides, repeated, strict=True))
            (y + i).store(functions.applied(name, *map(Pointer.load, cells)))
        for i in k.range(in_vectors, count):
            numbers = ((x + i * stride).load(1) for x, stride in zip(xs, x_strides, strict=True))
            (y + i * y_stride).store(functions.applied(name, *numbers), 1)


def empty_like(x: Buffer, shape: Sequence[int]) -> Buffer:
    """Dense, with its axes in the order of those of `x`."""
    order = sorted(range(x.dim()), key=lambda axis: -x.strides[axis])
    return buffers.empty([shape[axis] for axis in order]).permute(*map(order.index, range(x.dim())))


def each(name: str, operands: Sequence[Buffer], shape: Sequence[int]) -> Buffer:
    """One of `functions`. The operands broadcast to the shape."""
    y = empty_like(max(operands, key=Buffer.numel).expand(*shape), shape)
    with draft.noting(overwritable=(y, operands)):
        strided.launch(_each, (name,), [y, *operands], len(operands) * LINE_FLOATS)
    return y


@Kernel
def _take(k: Builder, dtypes: tuple[torch.dtype, ...], operands: Table, axes: Table, whole: Pointer) -> None:
    """`whole` is passed only so that the plan knows all that is read."""
    for (y, x, offsets), (y_stride, x_stride, offset_stride), count in strided.runs(k, dtypes, operands, axes):
        is_dense = y_stride.equals(1) & x_stride.equals(1) & offset_stride.equals(0) & (offsets[0] >= 0)
        in_vectors = is_dense.choose(count - count % k.lanes, 0)
        for i in k.range(0, in_vectors, k.lanes):
            (y + i).store((x + offsets[0] + i).load())
        for i in k.range(in_vectors, count):
            offset = offsets[i * offset_stride]
            y[i * y_stride] = (offset < 0).choose(0.0, x[i * x_stride + offset.maximum(0)])


def take(x: Buffer, axis: int, indices: Sequence[int | None]) -> Buffer:
    """These positions along an axis. None stands for zeros."""
    y = empty_like(x, (*x.shape[:axis], len(indices), *x.shape[axis + 1 :]))
    offsets = buffers.constant(array("q", [-1 if each is None else each * x.strides[axis] for each in indices]))
    first = x[(*[slice(None)] * axis, slice(1))]
    strided.launch(_take, (), [y, first, offsets.view(len(indices), *[1] * (x.dim() - axis - 1))], whole=x)
    return y


@Kernel
def _reduce(k: Builder, name: str, x: Pointer, y: Pointer, rows: Value, length: Value, task_rows: Value) -> None:
    combine = functions.FUNCTIONS[name]
    for task in k.tasks():
        for row in k.range(task * task_rows, ((task + 1) * task_rows).minimum(rows)):
            start, whole = x + row * length, length - length % k.lanes
            total = k.variable(k.vector(0.0 if name == "add" else start[0].to("double"), "double"))
            for i in k.range(0, whole, k.lanes):
                total.value = combine(total.value, (start + i).load().to("double"))
            result = k.variable(total.value.total(combine))
            for i in k.range(whole, length):
                result.value = combine(result.value, start[i].to("double"))
            y[row] = result.value.to("float")


def reduce(name: str, x: Buffer, axes: Sequence[int]) -> Buffer:
    """By "add", "maximum" or "minimum". The axes stay, with a size of 1."""
    kept = [axis for axis in range(x.dim()) if axis not in axes]
    rows = strided.contiguous(x.permute(*kept, *sorted(axes, key=lambda axis: -x.strides[axis])))
    y = buffers.empty([1 if axis in axes else size for axis, size in enumerate(x.shape)])
    length = x.numel() // y.numel()
    task_rows = ceil_div(_TASK_ELEMENTS, length)
    sizes = {"rows": y.numel(), "length": length, "task_rows": task_rows}
    _reduce(name, ceil_div(y.numel(), task_rows), x.numel(), x=rows, y=y, **sizes)
    return y


@Kernel
def _multiply(
    k: Builder, spec: None, left: Pointer, right: Pointer, y: Pointer, rows: Value, depth: Value, columns: Value
) -> None:
    panel = microkernel.panel_width(k.isa)
    for task in k.tasks():
        batch, part = unravel(task, (rows + _TASK_ROWS - 1) // _TASK_ROWS)
        first, factor = batch * rows + part * _TASK_ROWS, Matrix(right + batch * depth * columns, columns)
        for column in k.range(0, columns, panel):
            for row, tall in k.pieces((rows - part * _TASK_ROWS).minimum(_TASK_ROWS), k.isa.tile_rows):
                sums = Accumulator(k, tall, panel)
                sums.add_product(Matrix(left, depth).after(first + row, 0), factor.after(0, column), depth)
                sums.store(Matrix(y, columns).after(first + row, column))


def multiply(left: Buffer, right: Buffer) -> Buffer:
    """[batch, rows, depth] by [batch, depth, columns]. The result's rows may have gaps between them."""
    (batch, rows, depth), isa = left.shape, machine.target().isa
    columns = round_up(right.shape[2], microkernel.panel_width(isa))
    factor = strided.contiguous(right) if columns == right.shape[2] else strided.padded(right, (batch, depth, columns))
    y = buffers.empty((batch, rows, columns), torch.float32)
    header = None, batch * ceil_div(rows, _TASK_ROWS), math.prod(y.shape) * depth // isa.lanes
    _multiply(*header, left=strided.contiguous(left), right=factor, y=y, rows=rows, depth=depth, columns=columns)
    return y[:, :, : right.shape[2]]
