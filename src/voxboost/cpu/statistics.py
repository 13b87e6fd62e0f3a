"""A norm's few numbers for each sample and channel, which are worked out in float64.

Statistics are [samples, 2, channels]: a mean and a variance.
"""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

import torch

from voxboost.core.fusion import OVER_BATCH, Memory
from voxboost.cpu import strided
from voxboost.cpu.activation import per_channel
from voxboost.cpu.strided import PerElement, number
from voxboost.jit.builder import Builder, unravel
from voxboost.jit.values import Pointer, Table, Value
from voxboost.plan import buffers
from voxboost.plan.buffers import Buffer
from voxboost.plan.cache import holds_memory, planned
from voxboost.plan.kernel import Kernel


@holds_memory
class Scaling(NamedTuple):
    """(x − mean) / √(variance + eps) · weight + bias"""

    statistics: Memory
    weight: Memory
    bias: Memory
    eps: float

    def operands(self) -> list[Buffer]:
        """For a `PerElement`: the mean, the variance, the weight, the bias and eps."""
        channels = self.statistics.shape[2]
        weight, bias = per_channel(self.weight, channels) or number(1), per_channel(self.bias, channels) or number(0)
        return [*rows_of(self.statistics), weight, bias, number(self.eps, "d")]


def rows_of(table: Buffer) -> list[Buffer]:
    return [table[:, row] for row in range(table.shape[1])]


@Kernel
def _share(k: Builder, spec: None, sums: Pointer, means: Pointer, sizes: Table) -> None:
    samples, channels, group_size, voxels = (sizes[i] for i in range(4))
    for task in k.tasks():
        batch, row = unravel(task, 2)
        for group in k.range(0, channels, group_size):
            total = k.variable(k.integer(0).to("double"))
            for is_writing in (False, True):
                for sample in k.range(batch * samples, (batch + 1) * samples):
                    for channel in k.range(group, group + group_size):
                        at = (sample * 2 + row) * channels + channel
                        if is_writing:
                            means.cast(torch.float64)[at] = total.value / (samples * group_size * voxels).to("double")
                        else:
                            total.value += sums.cast(torch.float64)[at]


def shared_means(sums: Buffer, groups: int, voxels: int) -> Buffer:
    """From sums for [samples, 2, channels] to the means over all that share statistics."""
    (batch, _, channels), means = sums.shape, buffers.empty(sums.shape, torch.float64)
    samples, group_size = (batch, 1) if groups == OVER_BATCH else (1, channels // groups)
    sizes = array("q", [samples, channels, group_size, voxels])
    _share(None, batch // samples * 2, sums.numel(), sums=sums, means=means, sizes=sizes)
    return means


@PerElement
def _variance(mean: Value, mean_square: Value) -> Sequence[Value]:
    return [(mean_square - mean * mean).maximum(0.0)]  # safe only because these are float64


def measured(sums: Buffer, groups: int, voxels: int) -> Buffer:
    """From Σx and Σx²."""
    statistics = shared_means(sums, groups, voxels)
    _variance([statistics[:, 1]], *rows_of(statistics))
    return statistics


def frozen(mean: Buffer, variance: Buffer, samples: int) -> Buffer:
    statistics = buffers.empty((samples, 2, len(mean)), torch.float64)
    for row, each in zip(rows_of(statistics), (mean, variance), strict=True):
        strided.copy(row, each)
    return statistics


def _centred(mean: Value, variance: Value, weight: Value, bias: Value, eps: Value) -> Sequence[Value]:
    """(x − centre) · scale + shift. float32 holds the centre exactly."""
    centre, scale = mean.to("float").to("double"), weight / (variance + eps).sqrt()
    return centre, scale, (centre - mean) * scale + bias


centred = PerElement(_centred)


@PerElement
def _uncentred(*operands: Value) -> Sequence[Value]:
    *scaling, earlier_bias = operands
    centre, scale, shift = _centred(*scaling)
    scale = scale.to("float").to("double")
    return scale, (earlier_bias - centre) * scale + shift


@planned
def affine(scaling: Scaling, earlier_bias: Memory = None) -> Memory:
    """A scale and a shift, for a reader to apply. It has no centre: the shift rounds no worse than `x` itself did."""
    table = buffers.empty(scaling.statistics.shape)
    _uncentred(rows_of(table), *scaling.operands(), per_channel(earlier_bias, table.shape[2]) or number(0))
    return table


@PerElement
def about_the_mean(total: Value, about_centre: Value, *scaling: Value) -> Sequence[Value]:
    """From Σg and Σg·(x − centre): the weight's gradient, and the two sums that the input's gradient needs."""
    mean, variance, weight, _, eps = scaling
    for_weight = (about_centre + (mean.to("float").to("double") - mean) * total) / (variance + eps).sqrt()
    return for_weight, total * weight, for_weight * weight


@PerElement
def through_statistics(first: Value, second: Value, *scaling: Value) -> Sequence[Value]:
    """From the means of those two sums: the slope and the offset that the statistics add to the input's gradient."""
    mean, variance, _, _, eps = scaling
    slope = -second / (variance + eps)
    return slope, slope * (mean.to("float").to("double") - mean) - first / (variance + eps).sqrt()
