"""Norms whose statistics are summed across ranks."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from voxboost.core.fusion import FROZEN, OVER_BATCH, Activation
from voxboost.cpu import normalization as kernels
from voxboost.cpu.statistics import Scaling
from voxboost.distributed.team import SPATIAL, Team, first_order, shared, summed
from voxboost.distributed.windowed import has_kernels
from voxboost.ops import norm_gradients, norms
from voxboost.pending import computing, norm_history, placeholders
from voxboost.pending.lazy import Lazy, snapshot
from voxboost.pending.placeholders import Shown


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
    known = Lazy.of(torch.stack(list(_statistics(whole, computing.compute(source), statistics, on_kernels=True)), 1))
    parameters = [None if each is None else Lazy.of(snapshot(each)) for each in (weight, bias)]
    value = source.then(norms.NORMALIZE, norms.Norm(label, whole.groups, whole.eps), known, *parameters, None)
    gradients = functools.partial(_gradients, statistics, whole.eps)
    return norm_history.record_norm(value, x, weight, bias, Shown(channels_first=False), gradients)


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
        sums = kernels.moments(x)
        mean, mean_square = statistics.average(sums).unbind(1)
        return mean, (mean_square - mean * mean).clamp_min(0)
    mean = statistics.average(x.sum(SPATIAL, dtype=torch.float64))
    return mean, statistics.average((x - _spread(mean, x)).square().sum(SPATIAL, dtype=torch.float64))


@first_order
def _gradients(
    sharing: Statistics,
    eps: float,
    gradient: torch.Tensor,
    operands: Sequence[Any],
    known: torch.Tensor,
    activation: Activation,
    wanted: Sequence[bool],
) -> Sequence[torch.Tensor | None]:
    """A rank whose part is empty takes part too, since the others are waiting for its sums."""
    x, weight, bias, slopes = operands
    arguments, for_input = (x, gradient, Scaling(known, weight, bias, eps), activation._replace(slopes=slopes)), None
    rows, sums = kernels.gradient_sums(*arguments)
    if wanted[0]:
        for_input = kernels.input_gradient(*arguments, None if sharing.groups == FROZEN else sharing.average(sums))
    return for_input, *norm_gradients.parameter_gradients(rows, operands[1:], wanted[1:])
