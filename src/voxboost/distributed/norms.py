"""Norms whose statistics are summed across ranks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from voxboost.core.fusion import Activation
from voxboost.cpu import layout
from voxboost.cpu import normalization as kernels
from voxboost.cpu.coefficients import Numbers
from voxboost.distributed.team import SPATIAL, Team, first_order, shared, summed
from voxboost.distributed.windowed import has_kernels
from voxboost.ops import norm_gradients, norms
from voxboost.ops.norm_gradients import FROZEN, OVER_BATCH
from voxboost.pending import fusion, norm_history, placeholders
from voxboost.pending.values import snapshot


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


def normalize(label: str, whole: norms.Request, x: torch.Tensor, statistics: Statistics) -> torch.Tensor:
    """Of this rank's part `x`. The statistics are taken now, since all ranks must do so together."""
    weight, bias = (shared(each, statistics.team) for each in (whole.weight, whole.bias))
    if not (has_kernels(x) and all(each is None or each.dtype == x.dtype for each in (weight, bias))):
        placeholders.reveal([x])
        mean, variance = _statistics(whole, x, statistics, on_kernels=False)
        y = (x - _spread(mean, x)) * _spread((variance + whole.eps).rsqrt(), x)
        y = y if weight is None else y * _spread(weight, x)
        return (y if bias is None else y + _spread(bias, x)).to(x.dtype)
    source = placeholders.value_of(x)
    known = _statistics(whole, layout.dense_as(fusion.compute(source), False), statistics, on_kernels=True)
    recipe = _Pending(
        label, snapshot(weight), snapshot(bias), whole.groups, whole.eps, known, x.numel() > 0, statistics
    )
    return norm_history.record_norm(source.then(recipe), x, weight, bias, channels_first=False)


def _statistics(
    whole: norms.Request, x: torch.Tensor, statistics: Statistics, on_kernels: bool
) -> Sequence[torch.Tensor]:
    if whole.groups == FROZEN:
        return [each.double().expand(x.shape[:2]).clone() for each in whole.running]
    mean, variance = _moments(x, statistics, on_kernels)
    if whole.updates_running:  # each rank along the batch has its own samples' statistics
        sums = torch.stack([mean, variance]).sum(1, keepdim=True)
        whole.update_running(*(statistics.team.total(sums, [0]) / statistics.shape[0]))
    return mean, variance


def _spread(values: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    return values.to(torch.promote_types(x.dtype, torch.float32))[..., None, None, None]


def _moments(x: torch.Tensor, statistics: Statistics, on_kernels: bool) -> tuple[torch.Tensor, torch.Tensor]:
    if on_kernels:
        sums = kernels.moments(x) if x.numel() else x.new_zeros(len(x), 2, x.shape[1], dtype=torch.float64)
        mean, mean_square = statistics.average(sums).unbind(1)
        return mean, (mean_square - mean * mean).clamp_min(0)
    mean = statistics.average(x.sum(SPATIAL, dtype=torch.float64))
    return mean, statistics.average((x - _spread(mean, x)).square().sum(SPATIAL, dtype=torch.float64))


@dataclass
class _Pending(norms.PendingNorm):
    """A rank's part may be empty."""

    sharing: Any = None

    def apply(self, x: torch.Tensor, activation: Activation, in_place: bool) -> torch.Tensor:
        return super().apply(x, activation, in_place) if x.numel() else layout.empty(x.shape, x.dtype)

    @first_order
    def gradients(
        self, gradient: torch.Tensor, operands: Sequence[Any], activation: Activation, wanted: Sequence[bool]
    ) -> Sequence[torch.Tensor | None]:
        x, average = operands[0], None if self.is_frozen else self.sharing.average_numbers
        if x.numel():
            saved, options = [*operands, *self.statistics], (self.eps, activation.kind, activation.alpha)
            for_input, rows = norm_gradients.backward(gradient, saved, options, average, wanted[0], any(wanted[1:]))
        else:
            for_input, rows = torch.zeros_like(x), x.new_zeros(3, x.shape[1])
            if average and wanted[0]:  # the others are waiting for this rank's sums
                self.sharing.average(x.new_zeros(len(x), 2, x.shape[1], dtype=torch.float64))
        return for_input if wanted[0] else None, *norm_gradients.parameter_gradients(rows, operands[1:], wanted[1:])
