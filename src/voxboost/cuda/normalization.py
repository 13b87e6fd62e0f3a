"""Norms fused with an activation. Sums are split along the voxels, so that one sample fills the device.

Each split sums in float32 about a nearby value, and splits are combined in float64.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from voxboost.core.fusion import Activation
from voxboost.cuda import launching
from voxboost.cuda.activation import activate, backpropagate

PROGRAMS = 2048  # about what keeps the largest devices busy
_POOLED_AT_ONCE = 256


@triton.jit
def _span(voxels, span, C: tl.constexpr, BLOCK_C: tl.constexpr, INDEX: tl.constexpr):
    """This program's sample, its channels, and the start and stop of its voxels in the whole batch."""
    splits, program = (voxels + span - 1) // span, tl.program_id(0).to(INDEX)
    sample, first = program // splits, program % splits * span
    channel = (tl.program_id(1) * BLOCK_C + tl.arange(0, BLOCK_C))[None, :]
    return sample, channel, sample * voxels + first, sample * voxels + tl.minimum(first + span, voxels)


@triton.jit
def _tile(at, stop, channel, C: tl.constexpr, BLOCK_V: tl.constexpr):
    voxel = (at + tl.arange(0, BLOCK_V))[:, None]
    return voxel * C + channel, (voxel < stop) & (channel < C)


@triton.jit
def _store_sums(partials, row: tl.constexpr, sums, channel, C: tl.constexpr):
    tl.store(partials + (tl.program_id(0).to(tl.int64) * 3 + row) * C + channel, sums.to(tl.float64), channel < C)


@triton.jit
def _per_channel(values, channel, otherwise, C: tl.constexpr):
    if values is None:
        result = tl.full(channel.shape, otherwise, tl.float32)
    else:
        result = tl.load(values + channel, channel < C, 0.0).to(tl.float32)
    return result


@triton.jit
def _statistic(values, sample, channel, groups, C: tl.constexpr):
    """`groups` is 0 where all samples share one value for each channel."""
    index = tl.where(groups == 0, channel, sample * groups + channel // (C // tl.maximum(groups, 1)))
    return tl.load(values + index, channel < C, 1.0).to(tl.float32)


@triton.jit
def _moments(
    x, partials, voxels, span, C: tl.constexpr, BLOCK_V: tl.constexpr, BLOCK_C: tl.constexpr, INDEX: tl.constexpr
):
    _, channel, start, stop = _span(voxels, span, C, BLOCK_C, INDEX)
    offsets, exists = _tile(start, stop, channel, C, BLOCK_V)
    pivot = tl.sum(tl.load(x + offsets, exists, 0.0).to(tl.float32), 0, keep_dims=True) / tl.minimum(
        stop - start, BLOCK_V
    )
    deviations, squares = tl.zeros((BLOCK_V, BLOCK_C), tl.float32), tl.zeros((BLOCK_V, BLOCK_C), tl.float32)
    for at in range(start, stop, BLOCK_V):
        offsets, exists = _tile(at, stop, channel, C, BLOCK_V)
        deviation = tl.where(exists, tl.load(x + offsets, exists, 0.0).to(tl.float32) - pivot, 0.0)
        deviations += deviation
        squares += deviation * deviation
    wide, about = pivot.to(tl.float64), tl.sum(deviations, 0, keep_dims=True).to(tl.float64)
    total = about + wide * (stop - start).to(tl.float64)
    _store_sums(partials, 0, total, channel, C)
    _store_sums(partials, 1, tl.sum(squares, 0, keep_dims=True).to(tl.float64) + wide * (about + total), channel, C)


@triton.jit
def _pool(
    partials,
    weight,
    first,
    second,
    reciprocal,
    rows,
    groups,
    C: tl.constexpr,
    AS_VARIANCE: tl.constexpr,
    BLOCK: tl.constexpr,
    INDEX: tl.constexpr,
):
    """A program averages two sums over the `rows` splits and the channels that share one statistic."""
    index, members = tl.program_id(0).to(INDEX), C // groups
    firsts, seconds = tl.zeros((BLOCK,), tl.float64), tl.zeros((BLOCK,), tl.float64)
    for at in range(0, rows * members, BLOCK):
        item = at + tl.arange(0, BLOCK)
        channel, exists = index % groups * members + item % members, item < rows * members
        cell = partials + (index // groups * rows + item // members) * (3 * C) + channel
        factor = _per_channel(weight, channel, 1.0, C).to(tl.float64)
        firsts += tl.load(cell, exists, 0.0) * factor
        seconds += tl.load(cell + C, exists, 0.0) * factor
    scale = tl.load(reciprocal)
    mean, other = tl.sum(firsts) * scale, tl.sum(seconds) * scale
    if AS_VARIANCE:
        other = tl.where(other < mean * mean, 0.0, other - mean * mean)
    tl.store(first + index, mean.to(tl.float32))
    tl.store(second + index, other.to(tl.float32))


@triton.jit
def _coefficients(mean, variance, weight, bias, slopes, alpha, eps, sample, channel, groups, C: tl.constexpr):
    centre = _statistic(mean, sample, channel, groups, C)
    inverse_deviation = 1 / tl.sqrt(_statistic(variance, sample, channel, groups, C) + eps)
    scale, shift = _per_channel(weight, channel, 1.0, C), _per_channel(bias, channel, 0.0, C)
    return centre, inverse_deviation, scale, shift, _per_channel(slopes, channel, 0.0, C) + alpha


@triton.jit
def _apply(
    x, y, mean, variance, weight, bias, slopes, alpha, eps, groups, voxels, span,
    KIND: tl.constexpr, C: tl.constexpr, BLOCK_V: tl.constexpr, BLOCK_C: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    sample, channel, start, stop = _span(voxels, span, C, BLOCK_C, INDEX)
    centre, inverse, scale, shift, slope = _coefficients(
        mean, variance, weight, bias, slopes, alpha, eps, sample, channel, groups, C
    )
    for at in range(start, stop, BLOCK_V):
        offsets, exists = _tile(at, stop, channel, C, BLOCK_V)
        value = (tl.load(x + offsets, exists, 0.0).to(tl.float32) - centre) * (inverse * scale) + shift
        tl.store(y + offsets, activate(value, slope, KIND), exists)


@triton.jit
def _gradient_sums(
    x, gradient, partials, mean, variance, weight, bias, slopes, alpha, eps, groups, voxels, span,
    KIND: tl.constexpr, C: tl.constexpr, BLOCK_V: tl.constexpr, BLOCK_C: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """The gradients of the bias, the weight and PReLU's slopes."""
    sample, channel, start, stop = _span(voxels, span, C, BLOCK_C, INDEX)
    centre, inverse, scale, shift, slope = _coefficients(
        mean, variance, weight, bias, slopes, alpha, eps, sample, channel, groups, C
    )
    zeros = tl.zeros((BLOCK_V, BLOCK_C), tl.float32)
    for_bias, for_weight, for_slopes = zeros, zeros, zeros
    for at in range(start, stop, BLOCK_V):
        offsets, exists = _tile(at, stop, channel, C, BLOCK_V)
        standard = tl.where(exists, (tl.load(x + offsets, exists, 0.0).to(tl.float32) - centre) * inverse, 0.0)
        value, outer = standard * scale + shift, tl.load(gradient + offsets, exists, 0.0).to(tl.float32)
        inner = backpropagate(value, slope, outer, KIND)
        for_bias += inner
        for_weight += inner * standard
        if KIND == "prelu":
            for_slopes += outer * tl.minimum(value, 0.0)
    _store_sums(partials, 0, tl.sum(for_bias, 0, keep_dims=True), channel, C)
    _store_sums(partials, 1, tl.sum(for_weight, 0, keep_dims=True), channel, C)
    _store_sums(partials, 2, tl.sum(for_slopes, 0, keep_dims=True), channel, C)


@triton.jit
def _input_gradient(
    x, gradient, result, along_ones, along_input,
    mean, variance, weight, bias, slopes, alpha, eps, groups, voxels, span,
    KIND: tl.constexpr, C: tl.constexpr, BLOCK_V: tl.constexpr, BLOCK_C: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    sample, channel, start, stop = _span(voxels, span, C, BLOCK_C, INDEX)
    centre, inverse, scale, shift, slope = _coefficients(
        mean, variance, weight, bias, slopes, alpha, eps, sample, channel, groups, C
    )
    if along_ones is not None:
        offset = _statistic(along_ones, sample, channel, groups, C)
        tilt = _statistic(along_input, sample, channel, groups, C)
    for at in range(start, stop, BLOCK_V):
        offsets, exists = _tile(at, stop, channel, C, BLOCK_V)
        standard = (tl.load(x + offsets, exists, 0.0).to(tl.float32) - centre) * inverse
        outer = tl.load(gradient + offsets, exists, 0.0).to(tl.float32)
        total = backpropagate(standard * scale + shift, slope, outer, KIND) * scale
        if along_ones is not None:
            total -= offset + standard * tilt
        tl.store(result + offsets, total * inverse, exists)


class Norm(NamedTuple):
    """`mean` and `variance` have a value for each sample and group, or, if `groups` is 0, for each channel."""

    mean: torch.Tensor
    variance: torch.Tensor
    weight: torch.Tensor | None
    bias: torch.Tensor | None
    groups: int
    eps: float
    activation: Activation

    def arguments(self, channels: int) -> dict[str, Any]:
        kind, alpha, slopes = self.activation
        slopes = None if slopes is None else slopes.expand(channels)
        tensors = {
            "mean": self.mean,
            "variance": self.variance,
            "weight": self.weight,
            "bias": self.bias,
            "slopes": slopes,
        }
        dense = {name: None if tensor is None else tensor.contiguous() for name, tensor in tensors.items()}
        return {**dense, "groups": self.groups, "eps": float(self.eps), "alpha": float(alpha), "KIND": kind}


def _split(x: torch.Tensor) -> tuple[tuple[int, int], dict[str, int]]:
    """The grid, and the arguments that describe it."""
    voxels, sizes = math.prod(x.shape[2:]), launching.tile(x.shape[1])
    tiles, columns = launching.grid_over(voxels, x.shape[1])
    span = triton.cdiv(tiles, max(PROGRAMS // (len(x) * columns), 1)) * sizes["BLOCK_V"]
    return (len(x) * triton.cdiv(voxels, span), columns), {"voxels": voxels, "span": span, **sizes}


def _pooled(
    x: torch.Tensor, partials: torch.Tensor, groups: int, weight: torch.Tensor | None, as_variance: bool
) -> list[torch.Tensor]:
    count = len(x) * groups or x.shape[1]
    results = [x.new_empty(count, dtype=torch.float32) for _ in range(2)]
    launching.launch(
        _pool,
        (count,),
        partials=partials,
        weight=weight,
        first=results[0],
        second=results[1],
        reciprocal=partials.new_full((1,), count / x.numel()),  # Triton would pass a number as float32
        rows=len(partials) // (len(x) if groups else 1),
        groups=groups or x.shape[1],
        C=x.shape[1],
        AS_VARIANCE=as_variance,
        BLOCK=_POOLED_AT_ONCE,
    )
    return results


def statistics(x: torch.Tensor, groups: int) -> list[torch.Tensor]:
    """The mean and the variance."""
    grid, sizes = _split(x)
    partials = x.new_empty(grid[0], 3, x.shape[1], dtype=torch.float64)
    launching.launch(_moments, grid, x=x, partials=partials, **sizes)
    return _pooled(x, partials, groups, None, as_variance=True)


def apply(x: torch.Tensor, norm: Norm, dtype: torch.dtype) -> torch.Tensor:
    (grid, sizes), y = _split(x), launching.empty_volume(x, x.shape[2:], dtype)
    launching.launch(_apply, grid, x=x, y=y, **norm.arguments(x.shape[1]), **sizes)
    return y


def backward(x: torch.Tensor, gradient: torch.Tensor, norm: Norm, frozen: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """The input's gradient, and float64 rows with those of the bias, the weight and PReLU's slopes."""
    (grid, sizes), arguments = _split(x), norm.arguments(x.shape[1])
    partials = x.new_empty(grid[0], 3, x.shape[1], dtype=torch.float64)
    result = launching.empty_volume(x, x.shape[2:], x.dtype)
    shared = {"x": x, "gradient": gradient, **arguments, **sizes}
    launching.launch(_gradient_sums, grid, partials=partials, **shared)
    along_ones, along_input = (None, None) if frozen else _pooled(x, partials, norm.groups, arguments["weight"], False)
    launching.launch(_input_gradient, grid, result=result, along_ones=along_ones, along_input=along_input, **shared)
    return result, partials.sum(0)
