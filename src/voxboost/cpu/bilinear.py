"""Kernels for a core tensor [p, q, r] and three factors [batch, p], [batch, q] and [batch, r].

Neither ever holds more of an outer product than a register tile. All sizes are run-time values.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from voxboost.core.arithmetic import ceil_div, even_block
from voxboost.cpu import microkernel
from voxboost.cpu.layout import transpose_block
from voxboost.cpu.microkernel import LINE_FLOATS, Accumulator, Matrix
from voxboost.jit import machine
from voxboost.jit.builder import Builder, unravel
from voxboost.jit.values import Index, Pointer, Value
from voxboost.plan import allocation, threads
from voxboost.plan.kernel import Kernel

BLOCK = 256  # of q and of r
BATCH_BLOCK = 192
_PITCH = BLOCK + LINE_FLOATS  # an odd count of cache lines, and room for a tile to overhang
_FACTOR_FLOATS = BATCH_BLOCK * _PITCH
_CORE_FLOATS = _PITCH * _PITCH
_PREFETCHED_ROWS = 6  # a block's rows are too short for the processor to see a stream in them
_SLICES_AT_ONCE = 4  # values of p whose sums a task of `outer` keeps


def _padded(k: Builder, count: Value) -> Value:
    panel = microkernel.panel_width(k.isa)
    return (count + panel - 1) // panel * panel


def _copy(k: Builder, source: Matrix, target: Matrix, rows: Value, columns: Value, flipped: bool = False) -> None:
    """Copies a matrix, and fills its last panel with zeros. A flipped source has adjacent rows."""
    whole = columns - columns % k.lanes
    for row in k.range(rows):
        for column in k.range(whole, _padded(k, columns), k.lanes):
            target.at(row, column).store(0.0)
        if not flipped:
            for column, lanes in k.vectors(columns):
                target.at(row, column).store(source.at(row, column).load(lanes), lanes)
                source.at(row + _PREFETCHED_ROWS, column).prefetch()
    if flipped:
        by_column = Matrix(source.start, source.column_stride)
        for column, width in k.vectors(columns):
            for row, height in k.vectors(rows):
                transpose_block(k, by_column.after(column, row), target.after(row, column), width, height)


def _clear(k: Builder, matrix: Matrix, start: Index, stop: Value) -> None:
    for at in k.range(start * _PITCH, stop * _PITCH, k.lanes):
        (matrix.start + at).store(0.0)


def _blocks(k: Builder, total: Value, size: Index) -> Iterator[tuple[Value, Value]]:
    for start in k.range(0, total, size):
        yield start, (total - start).minimum(size)


def _row_groups(k: Builder, rows: Value, single: bool) -> Iterator[tuple[Value, int]]:
    if single:
        return ((row, 1) for row in k.range(rows))
    return microkernel.row_groups(k, rows, microkernel.panel_width(k.isa))


class _ContractSpec(NamedTuple):
    dtype: torch.dtype
    for_p: bool
    for_r: bool
    flipped: bool  # q, not r, is the core's contiguous axis
    single_rows: bool  # a batch too small for a register tile


@Kernel
def _contract(
    k: Builder,
    spec: _ContractSpec,
    core: Pointer,
    factor_p: Pointer,
    factor_q: Pointer,
    factor_r: Pointer,
    result_p: Pointer,
    result_r: Pointer,
    batch: Value,
    size_p: Value,
    size_q: Value,
    size_r: Value,
    stride_p: Value,
    other_stride: Value,
    batch_block: Value,
    block_q: Value,
    block_r: Value,
    shares: Value,
) -> None:
    """With T = Σ_q factor_q · core:  result_p += Σ_r T · factor_r,  result_r[share] += Σ_p T · factor_p."""
    k.flush_denormals()
    panel = microkernel.panel_width(k.isa)
    left, weights_r, sums_r, slab = (Matrix(k.scratch() + i * _FACTOR_FLOATS, _PITCH) for i in range(4))
    dots = slab.start + _CORE_FLOATS
    by_p, by_q, by_r = (
        Matrix(factor.cast(spec.dtype), size)
        for factor, size in ((factor_p, size_p), (factor_q, size_q), (factor_r, size_r))
    )
    lane_numbers = k.constants(range(k.lanes), torch.int32).load()
    strides = (1, other_stride) if spec.flipped else (other_stride, 1)

    def multiply(first: Value, rows: Value, p: Value, depth: Value, columns: Value, upcoming: Matrix) -> None:
        for row, height in _row_groups(k, rows, spec.single_rows):
            for i in range(height):
                (dots + i * k.lanes).store(0.0)
            for column in k.range(0, columns, panel):

                def prefetch(step: Value, length: int, row: Value = row, column: Value = column) -> None:
                    for line in range(0, panel, LINE_FLOATS):  # successive row groups take successive steps
                        if spec.single_rows:
                            for i in range(length):
                                upcoming.at(step + i, column + line).prefetch()
                        else:
                            upcoming.at(step + row // k.isa.tile_rows % length, column + line).prefetch()

                tile = Accumulator(k, height, panel)
                tile.add_product(left.after(row, 0), slab.after(0, column), depth, None if spec.flipped else prefetch)
                for i in range(height):
                    vectors = [(column + j, tile.sums[i, j].value) for j in tile.columns]
                    if spec.for_p:
                        # An infinity in a row turns its padding into NaN, which must not reach the sum.
                        terms = (
                            (lane_numbers + j.to("i32") < columns.to("i32")).choose(vector, 0.0)
                            * weights_r.at(row + i, j).load()
                            for j, vector in vectors
                        )
                        (dots + i * k.lanes).store(sum(terms, (dots + i * k.lanes).load()))
                    if spec.for_r:
                        scale = by_p.at(first + (row + i).minimum(rows - 1), p)[0]
                        for j, vector in vectors:
                            sums_r.at(row + i, j).store(vector * scale + sums_r.at(row + i, j).load())
            for real in k.range((rows - row).minimum(height) if spec.for_p else 0):
                result_p[(first + row + real) * size_p + p] += (dots + real * k.lanes).load().total()

    for task in k.tasks():
        block, share = unravel(task, shares)
        first = block * batch_block
        rows = (batch - first).minimum(batch_block)
        _clear(k, left, rows, (rows + k.isa.tile_rows).minimum(BATCH_BLOCK))  # rubbish could be slow denormals
        for r, columns in _blocks(k, size_r, block_r):
            if spec.for_p:
                _copy(k, by_r.after(first, r), weights_r, rows, columns)
            if spec.for_r:
                _clear(k, sums_r, 0, (rows + k.isa.tile_rows).minimum(BATCH_BLOCK))
            for q, depth in _blocks(k, size_q, block_q):
                _copy(k, by_q.after(first, q), left, rows, depth)
                for p in k.range(size_p * share // shares, size_p * (share + 1) // shares):
                    source = Matrix(core.cast(spec.dtype) + p * stride_p, *strides).after(q, r)
                    _copy(k, source, slab, depth, columns, spec.flipped)
                    multiply(first, rows, p, depth, columns, source._replace(start=source.start + stride_p))
            for row in k.range(rows if spec.for_r else 0):
                for column, lanes in k.vectors(columns):
                    target = result_r + (share * batch + first + row) * size_r + r + column
                    target.store(sums_r.at(row, column).load(lanes), lanes)


class _OuterSpec(NamedTuple):
    dtype: torch.dtype
    result_dtype: torch.dtype
    add: bool


@Kernel
def _outer(
    k: Builder,
    spec: _OuterSpec,
    factor_p: Pointer,
    factor_q: Pointer,
    factor_r: Pointer,
    result: Pointer,
    batch: Value,
    size_p: Value,
    size_q: Value,
    size_r: Value,
    stride_p: Value,
    stride_q: Value,
    block_q: Value,
    block_r: Value,
    parts: Value,
) -> None:
    """result[part][p, q, r] = Σ factor_p · factor_q · factor_r, over that part of the batch."""
    k.flush_denormals()
    panel = microkernel.panel_width(k.isa)
    left, right = (Matrix(k.scratch() + i * _FACTOR_FLOATS, _PITCH) for i in range(2))
    scaled = Matrix(k.scratch() + 2 * _FACTOR_FLOATS, panel)
    all_sums = scaled.at(BATCH_BLOCK, 0)
    counts = [
        (size + block - 1) // block for size, block in ((size_p, _SLICES_AT_ONCE), (size_q, block_q), (size_r, block_r))
    ]
    for task in k.tasks():
        part, *corner = unravel(task, *counts)
        first_p, q, r = corner[0] * _SLICES_AT_ONCE, corner[1] * block_q, corner[2] * block_r
        slices = (size_p - first_p).minimum(_SLICES_AT_ONCE)
        rows, columns = (size_q - q).minimum(block_q), (size_r - r).minimum(block_r)
        start = batch * part // parts
        for done, depth in _blocks(k, batch * (part + 1) // parts - start, BATCH_BLOCK):
            first = start + done
            _copy(k, Matrix(factor_q.cast(spec.dtype), size_q).after(first, q), left, depth, rows)
            _copy(k, Matrix(factor_r.cast(spec.dtype), size_r).after(first, r), right, depth, columns)
            for p in k.range(slices):
                sums = Matrix(all_sums + p * _CORE_FLOATS, _PITCH)
                for column in k.range(0, columns, panel):
                    for step in k.range(depth):
                        scale = factor_p.cast(spec.dtype)[(first + step) * size_p + first_p + p]
                        for j in range(0, panel, k.lanes):
                            scaled.at(step, j).store(right.at(step, column + j).load() * scale)
                    for row, height in microkernel.row_groups(k, rows, panel):
                        tile = Accumulator(k, height, panel)
                        tile.add_product(Matrix(left.start + row, 1, _PITCH), scaled, depth)
                        tile.store(sums.after(row, column), done > 0)
        for p in k.range(slices):
            sums = Matrix(all_sums + p * _CORE_FLOATS, _PITCH)
            origin = result.cast(spec.result_dtype) + part * size_p * size_q * size_r + (first_p + p) * stride_p
            target = Matrix(origin, stride_q).after(q, r)
            for row in k.range(rows):
                for column, lanes in k.vectors(columns):
                    total, cell = sums.at(row, column).load(lanes), target.at(row, column)
                    cell.store(total + cell.load(lanes) if spec.add else total, lanes)


def _sizes(batch: int, shape: tuple[int, ...]) -> dict[str, int]:
    panel = microkernel.panel_width(machine.target().isa)
    blocks = {"block_q": even_block(shape[1], BLOCK, 4), "block_r": even_block(shape[2], BLOCK, panel)}
    return {"batch": batch, "size_p": shape[0], "size_q": shape[1], "size_r": shape[2], **blocks}


def contract(
    core: torch.Tensor, factor_p: torch.Tensor | None, factor_q: torch.Tensor, factor_r: torch.Tensor | None
) -> tuple[torch.Tensor | None, torch.Tensor | None]:
    """float32 results for p, if `factor_r` is given, and for r, if `factor_p` is.

    Factors are contiguous, and so is the core along q or r.
    """
    batch, (size_p, _, size_r) = len(factor_q), core.shape
    tall, count = machine.target().isa.tile_rows, threads.count()
    blocks = ceil_div(batch, BATCH_BLOCK)
    shares = 1 if blocks >= 8 * count else min(count, size_p)
    if shares == 1:
        blocks = min(ceil_div(blocks, count) * count, ceil_div(batch, tall))
    batch_block = min(even_block(batch, ceil_div(batch, blocks), tall // 3), BATCH_BLOCK)
    result_p = None if factor_r is None else allocation.flat(batch * size_p).zero_().view(batch, size_p)
    result_r = None if factor_p is None else allocation.flat(shares * batch * size_r).view(shares, batch, size_r)
    flipped = size_r > 1 and core.stride(2) != 1
    _contract(
        _ContractSpec(core.dtype, result_p is not None, result_r is not None, flipped, batch < 3),
        ceil_div(batch, batch_block) * shares,
        core.numel() * batch // 8,
        3 * _FACTOR_FLOATS + _CORE_FLOATS + tall * LINE_FLOATS,
        core=core,
        factor_p=factor_p,
        factor_q=factor_q,
        factor_r=factor_r,
        result_p=result_p,
        result_r=result_r,
        stride_p=core.stride(0),
        other_stride=core.stride(2 if flipped else 1),
        batch_block=batch_block,
        shares=shares,
        **_sizes(batch, core.shape),
    )
    return result_p, None if result_r is None else result_r[0] if shares == 1 else result_r.sum(0)


def outer(
    factor_p: torch.Tensor, factor_q: torch.Tensor, factor_r: torch.Tensor, core: torch.Tensor, add: bool
) -> None:
    """Writes or adds to `core`, which is contiguous along r."""
    sizes = _sizes(len(factor_p), core.shape)
    tasks = ceil_div(len(core), _SLICES_AT_ONCE)
    tasks *= ceil_div(core.shape[1], sizes["block_q"]) * ceil_div(core.shape[2], sizes["block_r"])
    # A small core gives too few tasks, so the batch is divided as well.
    parts = min(ceil_div(2 * threads.count(), tasks), ceil_div(len(factor_p), BATCH_BLOCK))
    result = core if parts == 1 else allocation.flat(parts * core.numel()).view(parts, *core.shape)
    _outer(
        _OuterSpec(core.dtype, result.dtype, add and parts == 1),
        parts * tasks,
        core.numel() * len(factor_p) // 8,
        2 * _FACTOR_FLOATS
        + BATCH_BLOCK * microkernel.panel_width(machine.target().isa)
        + _SLICES_AT_ONCE * _CORE_FLOATS,
        factor_p=factor_p,
        factor_q=factor_q,
        factor_r=factor_r,
        result=result,
        stride_p=result.stride(-3),
        stride_q=result.stride(-2),
        parts=parts,
        **sizes,
    )
    if parts > 1:
        (core.add_ if add else core.copy_)(result.sum(0))
