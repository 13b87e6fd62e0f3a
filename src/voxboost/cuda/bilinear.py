"""A bilinear layer's two kinds of contraction. Neither stores the product of two operands."""

import functools
from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from voxboost.core import torch_versions
from voxboost.cuda import launching
from voxboost.cuda.launching import TritonLaunch

_BLOCK = 32
_PROGRAMS = 512  # with fewer tiles than this, a long sum is split as well


@triton.jit
def _block(matrix, rows, row_count, row_stride, columns, column_count, column_stride):
    exists = (rows < row_count)[:, None] & (columns < column_count)[None, :]
    return tl.load(matrix + rows[:, None] * row_stride + columns[None, :] * column_stride, exists, 0.0).to(tl.float32)


@triton.jit
def _contract(
    core, left, right, partials, B, R, P, Q, stride_r, stride_p, stride_q, span,
    PRECISION: tl.constexpr, BLOCK: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    tiles, lanes = (R + BLOCK - 1) // BLOCK, tl.arange(0, BLOCK).to(INDEX)
    b, r = tl.program_id(0).to(INDEX) // tiles * BLOCK + lanes, tl.program_id(0) % tiles * BLOCK + lanes
    split, total = tl.program_id(1).to(INDEX), tl.zeros((BLOCK, BLOCK), tl.float32)
    for p in range(split * span, tl.minimum((split + 1) * span, P)):
        product = tl.zeros((BLOCK, BLOCK), tl.float32)
        for q in range(0, Q, BLOCK):
            factors = _block(core + p * stride_p, q + lanes, Q, stride_q, r, R, stride_r)
            product = tl.dot(_block(right, b, B, Q, q + lanes, Q, 1), factors, product, input_precision=PRECISION)
        total += product * tl.load(left + b * P + p, b < B, 0.0).to(tl.float32)[:, None]
    tl.store(partials + (split * B + b[:, None]) * R + r[None, :], total, (b < B)[:, None] & (r < R)[None, :])


@triton.jit
def _outer(outer, left, right, core, B, R, P, Q, PRECISION: tl.constexpr, BLOCK: tl.constexpr, INDEX: tl.constexpr):
    program, lanes = tl.program_id(0).to(INDEX), tl.arange(0, BLOCK).to(INDEX)
    across, down = (Q + BLOCK - 1) // BLOCK, (R + BLOCK - 1) // BLOCK
    q, r, p = program % across * BLOCK + lanes, program // across % down * BLOCK + lanes, program // (across * down)
    total = tl.zeros((BLOCK, BLOCK), tl.float32)
    for first in range(0, B, BLOCK):
        b = first + lanes
        scaled = _block(outer, r, R, 1, b, B, R) * tl.load(left + b * P + p, b < B, 0.0).to(tl.float32)[None, :]
        total = tl.dot(scaled, _block(right, b, B, Q, q, Q, 1), total, input_precision=PRECISION)
    tl.store(core + (r[:, None] * P + p) * Q + q[None, :], total, (r < R)[:, None] & (q < Q)[None, :])


def _precision(dtype: torch.dtype) -> str:
    """TensorFloat-32 holds either kind of half precision exactly."""
    return "ieee" if dtype == torch.float32 and not torch_versions.allows_tf32("matmul") else "tf32"


@functools.lru_cache(launching.PLANS)
def _contraction(batch: int, shape: Sequence[int], strides: Sequence[int], precision: str) -> tuple[int, TritonLaunch]:
    """And the number of parts into which it splits each sum."""
    rows, length, columns = shape
    tiles = triton.cdiv(batch, _BLOCK) * triton.cdiv(rows, _BLOCK)
    span = triton.cdiv(length, max(_PROGRAMS // tiles, 1))
    splits = triton.cdiv(length, span)
    reach = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    names = "B", "R", "P", "Q", "stride_r", "stride_p", "stride_q", "span"
    numbers = dict(zip(names, (batch, *shape, *strides, span), strict=True))
    elements = max(reach, batch * max(splits * rows, length, columns))
    return splits, TritonLaunch(_contract, (tiles, splits), elements, PRECISION=precision, BLOCK=_BLOCK, **numbers)


def contract(core: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """result[b, r] = Σ core[r, p, q] · left[b, p] · right[b, q], for a core with any strides."""
    splits, launch = _contraction(len(left), core.shape, core.stride(), _precision(core.dtype))
    partials = left.new_empty(splits, len(left), len(core), dtype=torch.float32)
    launch(core, left.contiguous(), right.contiguous(), partials)
    return partials.sum(0).to(left.dtype)


@functools.lru_cache(launching.PLANS)
def _outer_product(batch: int, rows: int, length: int, columns: int, precision: str) -> TritonLaunch:
    grid = [triton.cdiv(rows, _BLOCK) * length * triton.cdiv(columns, _BLOCK)]
    elements = max(rows * length * columns, batch * max(rows, length, columns))
    return TritonLaunch(_outer, grid, elements, B=batch, R=rows, P=length, Q=columns, PRECISION=precision, BLOCK=_BLOCK)


def outer(first: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """core[r, p, q] = Σ first[b, r] · left[b, p] · right[b, q]"""
    core = left.new_empty(first.shape[1], left.shape[1], right.shape[1])
    launch = _outer_product(len(left), *core.shape, _precision(core.dtype))
    launch(first.contiguous(), left.contiguous(), right.contiguous(), core)
    return core
