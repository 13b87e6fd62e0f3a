"""Norms fused with an activation. Sums are split along the voxels, so that one sample fills the device.

Each split sums in float32 about a nearby value, and splits are combined in float64.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from voxboost.cuda import launching
from voxboost.cuda.activation import activate, backpropagate
from voxboost.cuda.launching import TritonLaunch, Volume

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
def _averages(partials, weight, count, rows, groups, C: tl.constexpr, BLOCK: tl.constexpr, INDEX: tl.constexpr):
    """Of two sums, over the `rows` splits and the channels that share this program's statistic: `count` values."""
    index, members = tl.program_id(0).to(INDEX), C // groups
    firsts, seconds = tl.zeros((BLOCK,), tl.float64), tl.zeros((BLOCK,), tl.float64)
    for at in range(0, rows * members, BLOCK):
        item = at + tl.arange(0, BLOCK)
        channel, exists = index % groups * members + item % members, item < rows * members
        cell = partials + (index // groups * rows + item // members) * (3 * C) + channel
        factor = _per_channel(weight, channel, 1.0, C).to(tl.float64)
        firsts += tl.load(cell, exists, 0.0) * factor
        seconds += tl.load(cell + C, exists, 0.0) * factor
    return tl.sum(firsts) / count, tl.sum(seconds) / count


@triton.jit
def _statistics(
    partials, mean, variance, count, rows, groups, C: tl.constexpr, BLOCK: tl.constexpr, INDEX: tl.constexpr
):
    first, second = _averages(partials, None, count, rows, groups, C, BLOCK, INDEX)
    tl.store(mean + tl.program_id(0), first.to(tl.float32))
    tl.store(variance + tl.program_id(0), tl.where(second < first * first, 0.0, second - first * first).to(tl.float32))


@triton.jit
def _store_total(result, partials, row: tl.constexpr, channel, splits, C: tl.constexpr, BLOCK: tl.constexpr):
    if result is not None:
        sums = tl.zeros((BLOCK,), tl.float64)
        for at in range(0, splits, BLOCK):
            split = at + tl.arange(0, BLOCK).to(tl.int64)
            sums += tl.load(partials + (split * 3 + row) * C + channel, split < splits, 0.0)
        tl.store(result + channel, tl.sum(sums).to(tl.float32))


@triton.jit
def _gradient_totals(
    partials, weight, along_ones, along_input, for_weight, for_bias, for_slopes,
    statistics, splits, count, rows, groups, C: tl.constexpr, BLOCK: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """The first programs take a statistic each, and the rest a channel's parameters."""
    program = tl.program_id(0)
    if program < statistics:
        if along_ones is not None:
            first, second = _averages(partials, weight, count, rows, groups, C, BLOCK, INDEX)
            tl.store(along_ones + program, first.to(tl.float32))
            tl.store(along_input + program, second.to(tl.float32))
    else:
        _store_total(for_bias, partials, 0, program - statistics, splits, C, BLOCK)
        _store_total(for_weight, partials, 1, program - statistics, splits, C, BLOCK)
        _store_total(for_slopes, partials, 2, program - statistics, splits, C, BLOCK)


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


class Launches:
    """Three launches in each direction, for one shape.

    The mean and the variance have a value for each sample and group, or, if `groups` is 0, for each channel.
    `coefficients` are those two, the weight, the bias and PReLU's slopes, all dense, with None for any that is absent.
    """

    def __init__(self, shape: Sequence[int], groups: int, eps: float, kind: str, alpha: float) -> None:
        (batch, channels), voxels = shape[:2], math.prod(shape[2:])
        tile, (tiles, columns) = launching.tile(channels), launching.grid_over(voxels, channels)
        span = triton.cdiv(tiles, max(PROGRAMS // (batch * columns), 1)) * tile["BLOCK_V"]
        splits, statistics = batch * triton.cdiv(voxels, span), batch * groups or channels
        self._volume, self._partials, self._count = Volume.of(shape), (splits, 3, channels), statistics

        elements = max(self._volume.elements, math.prod(self._partials))

        def over_voxels(kernel: Any, **numbers: Any) -> TritonLaunch:
            return TritonLaunch(kernel, (splits, columns), elements, voxels=voxels, span=span, **tile, **numbers)

        norm: dict[str, Any] = {"alpha": float(alpha), "eps": float(eps), "groups": groups, "KIND": kind}
        self._moments = over_voxels(_moments)
        self._apply = over_voxels(_apply, **norm)
        self._gradient_sums = over_voxels(_gradient_sums, **norm)
        self._input_gradient = over_voxels(_input_gradient, **norm)

        pooling = {"rows": splits // batch if groups else splits, "groups": groups or channels}
        pooling |= {"count": self._volume.elements // statistics, "C": channels, "BLOCK": _POOLED_AT_ONCE}
        self._statistics = TritonLaunch(_statistics, [statistics], elements, **pooling)
        self._gradient_totals = TritonLaunch(
            _gradient_totals, [statistics + channels], elements, statistics=statistics, splits=splits, **pooling
        )

    def _for_each_statistic(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return x.new_empty(self._count, dtype=torch.float32), x.new_empty(self._count, dtype=torch.float32)

    def statistics(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The mean and the variance."""
        partials, results = x.new_empty(self._partials, dtype=torch.float64), self._for_each_statistic(x)
        self._moments(x, partials)
        self._statistics(partials, *results)
        return results

    def apply(self, x: torch.Tensor, coefficients: Sequence[Any], dtype: torch.dtype) -> torch.Tensor:
        y = self._volume.beside(x, dtype)
        self._apply(x, y, *coefficients)
        return y

    def backward(
        self, x: torch.Tensor, gradient: torch.Tensor, coefficients: Sequence[Any], wanted: Sequence[bool], frozen: bool
    ) -> list[torch.Tensor | None]:
        """Those that are wanted of the gradients of the input, the weight, the bias and the slopes."""
        partials, parameters = x.new_empty(self._partials, dtype=torch.float64), coefficients[2:]
        totals = [torch.empty_like(each) if want else None for each, want in zip(parameters, wanted[1:], strict=True)]
        averages = (None, None) if frozen else self._for_each_statistic(x)
        self._gradient_sums(x, gradient, partials, *coefficients)
        self._gradient_totals(partials, parameters[0], *averages, *totals)
        if not wanted[0]:
            return [None, *totals]
        result = self._volume.beside(x, x.dtype)
        self._input_gradient(x, gradient, result, *averages, *coefficients)
        return [result, *totals]


plan = functools.lru_cache(launching.PLANS)(Launches)
