"""Norms whose statistics are summed across ranks."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from voxboost.core.fusion import Activation
from voxboost.cpu import layout
from voxboost.cpu import normalization as kernels
from voxboost.cpu.coefficients import Numbers, affine_of
from voxboost.distributed.team import SPATIAL, Team, first_order, shared, summed
from voxboost.distributed.windowed import Optional, has_kernels
from voxboost.ops import normalization, normalize, recompute
from voxboost.ops.normalize import FROZEN, OVER_BATCH


class Statistics(NamedTuple):
    """Who shares a mean and a variance."""

    team: Team
    shape: Sequence[int]  # of the whole volume
    groups: int  # or OVER_BATCH, or FROZEN

    def average(self, sums: torch.Tensor) -> torch.Tensor:
        """From a rank's sums for [samples, ..., channels] to everyone's means. It is differentiable."""
        voxels = math.prod(self.shape[2:])
        if self.groups == OVER_BATCH:
            total = summed(sums.sum(0, keepdim=True), self.team, meets_shards=True)
            return total.expand_as(sums) / (voxels * self.shape[0])
        grouped = summed(sums, self.team, SPATIAL, meets_shards=True).unflatten(-1, (self.groups, -1))
        return grouped.mean(-1, keepdim=True).expand_as(grouped).flatten(-2) / voxels

    def average_numbers(self, sums: Numbers) -> Numbers:
        return self.average(torch.from_numpy(sums)).numpy()


def prepare(
    x: torch.Tensor,
    statistics: Statistics,
    weight: Optional,
    bias: Optional,
    eps: float,
    running: Sequence[Any],
    momentum: float,
) -> Callable[[Activation, bool], torch.Tensor]:
    """Takes the statistics now. The result applies them, with whatever activation turns out to follow.

    Its second argument says that nothing else will read `x`.
    """
    team, shape, groups = statistics
    if is_fast := has_kernels(x) and all(each is None or each.dtype == x.dtype for each in (weight, bias)):
        x = (
            x
            if x.is_contiguous(memory_format=torch.channels_last_3d)
            else x.contiguous(memory_format=torch.channels_last_3d)
        )
    if groups == FROZEN:
        mean, variance = (each.double().expand(x.shape[:2]).clone() for each in running)
    else:
        mean, variance = _moments(x.detach() if is_fast else x, statistics, is_fast)
        if running[0] is not None:
            # Each rank along the batch has its own samples' statistics.
            both = team.total(torch.stack([mean, variance]).sum(1, keepdim=True), [0]) / shape[0]
            count = math.prod(shape[2:]) * (shape[0] if groups == OVER_BATCH else 1)
            normalization.update_running(running, both[0], both[1], count, momentum)

    def apply(activation: Activation, is_spent: bool) -> torch.Tensor:
        scale, shift, slopes = (shared(each, team) for each in (weight, bias, activation.slopes))
        if is_fast and is_spent and x.numel() and not torch.is_grad_enabled():
            return kernels.apply(x, affine_of(mean, variance, weight, bias, eps), activation, in_place=True)
        if is_fast:
            return _Normalize.apply(x, scale, shift, slopes, mean, variance, statistics, (eps, *activation[:2]))
        y = (x - _spread(mean, x)) * _spread((variance + eps).rsqrt(), x)
        y = y if scale is None else y * _spread(scale, x)
        return activation._replace(slopes=slopes).stock((y if shift is None else y + _spread(shift, x)).to(x.dtype))

    return apply


def _spread(values: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    return values.to(torch.promote_types(x.dtype, torch.float32))[..., None, None, None]


def _moments(x: torch.Tensor, statistics: Statistics, is_fast: bool) -> tuple[torch.Tensor, torch.Tensor]:
    if is_fast:
        sums = kernels.moments(x) if x.numel() else x.new_zeros(len(x), 2, x.shape[1], dtype=torch.float64)
        mean, mean_square = statistics.average(sums).unbind(1)
        return mean, (mean_square - mean * mean).clamp_min(0)
    mean = statistics.average(x.sum(SPATIAL, dtype=torch.float64))
    return mean, statistics.average((x - _spread(mean, x)).square().sum(SPATIAL, dtype=torch.float64))


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, *arguments: Any) -> torch.Tensor:
        weight, bias, slopes, mean, variance, ctx.statistics, ctx.options = arguments
        eps, kind, alpha = ctx.options
        ctx.save_for_backward(x, *arguments[:5])
        if not x.numel():
            return layout.empty(x.shape, x.dtype)
        if kind != "identity":
            recompute.offer(ctx, functools.partial(normalize.replay, (FROZEN, *ctx.options)))
        return kernels.apply(x, affine_of(mean, variance, weight, bias, eps), Activation(kind, alpha, slopes), False)

    @staticmethod
    @first_order
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        saved, wanted = ctx.saved_tensors, ctx.needs_input_grad
        x, average = saved[0], None if ctx.statistics.groups == FROZEN else ctx.statistics.average_numbers
        if x.numel():
            for_input, rows = normalize.backward(gradient, saved, ctx.options, average, wanted[0], any(wanted[1:4]))
        else:
            for_input, rows = torch.zeros_like(x), x.new_zeros(3, x.shape[1])
            if average and wanted[0]:  # the others are waiting for this rank's sums
                ctx.statistics.average(x.new_zeros(len(x), 2, x.shape[1], dtype=torch.float64))
        return (
            for_input if wanted[0] else None,
            *normalize.parameter_gradients(rows, saved[1:4], wanted[1:4]),
            *[None] * 4,
        )
