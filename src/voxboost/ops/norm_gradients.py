"""The one differentiable function behind every norm: activation((x − mean) / σ · weight + bias)."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from voxboost.core import devices, torch_versions
from voxboost.core.fusion import Activation
from voxboost.core.geometry import has_adjacent_channels
from voxboost.cpu import layout as layouts
from voxboost.cpu import normalization as kernels
from voxboost.cpu.coefficients import Numbers, affine_of, numbers, quietly
from voxboost.ops import layout, library
from voxboost.pending import history

# Values of `groups` that are not a count of groups in each sample.
OVER_BATCH, FROZEN = 0, -1

_Result = tuple[torch.Tensor, torch.Tensor, torch.Tensor]


def normalize(
    x: torch.Tensor,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    mean: torch.Tensor | None,
    variance: torch.Tensor | None,
    groups: int,
    eps: float,
    activation: Activation,
) -> _Result:
    """The channels-last result, and the float64 mean and variance used for each sample and channel."""
    kind, alpha, slopes = activation
    if history.needs_gradient(x, weight, bias, slopes):
        return operator(x, weight, bias, slopes, mean, variance, groups, eps, kind, alpha)
    return _forward(x, weight, bias, mean, variance, groups, eps, activation)


def _shared_means(sums: Numbers, x: torch.Tensor, groups: int) -> Numbers:
    """From sums for [samples, rows, channels] to the means over all that share statistics."""
    samples, rows, channels = sums.shape
    means = sums / math.prod(x.shape[2:])
    if groups == OVER_BATCH:
        return (means.sum(0, keepdims=True) / samples).repeat(samples, 0)
    size = channels // groups
    return means if size == 1 else (means.reshape(samples, rows, groups, size).sum(3) / size).repeat(size, 2)


@quietly
def statistics(sums: torch.Tensor, x: torch.Tensor, groups: int) -> tuple[torch.Tensor, torch.Tensor]:
    means = _shared_means(numbers(sums), x, groups)
    mean = means[:, 0].copy()
    variance = np.maximum(means[:, 1] - mean * mean, 0)  # safe only because these are float64
    return torch.from_numpy(mean), torch.from_numpy(variance)


def _forward(
    x: torch.Tensor,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    mean: torch.Tensor | None,
    variance: torch.Tensor | None,
    groups: int,
    eps: float,
    activation: Activation,
) -> _Result:
    dense = layouts.dense_as(x, channels_first=False)
    if mean is None or variance is None:
        mean, variance = statistics(kernels.moments(dense), x, groups)
    else:
        mean, variance = (x.new_empty(x.shape[:2], dtype=torch.float64).copy_(each) for each in (mean, variance))
    affine = affine_of(mean, variance, weight, bias, eps)
    return kernels.apply(dense, affine, activation, in_place=dense is not x), mean, variance


def _normalize(
    x: torch.Tensor,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    slopes: torch.Tensor | None,
    mean: torch.Tensor | None,
    variance: torch.Tensor | None,
    groups: int,
    eps: float,
    kind: str,
    alpha: float,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    return _forward(x, weight, bias, mean, variance, groups, eps, Activation(kind, alpha, slopes))


def _fake(x: torch.Tensor, *_: object) -> _Result:
    mean = x.new_empty(x.shape[:2], dtype=torch.float64)
    return library.fake_volume(x, x.shape, x.dtype), mean, torch.empty_like(mean)


def _normalize_backward(
    gradient: torch.Tensor,
    x: torch.Tensor,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    slopes: torch.Tensor | None,
    mean: torch.Tensor,
    variance: torch.Tensor,
    groups: int,
    eps: float,
    kind: str,
    alpha: float,
    for_input: bool,
    for_parameters: bool,
) -> tuple[torch.Tensor, torch.Tensor]:
    average = None if groups == FROZEN else functools.partial(_shared_means, x=x, groups=groups)
    saved = x, weight, bias, slopes, mean, variance
    return backward(gradient, saved, (eps, kind, alpha), average, for_input, for_parameters)


@quietly
def backward(
    gradient: torch.Tensor,
    saved: Sequence[Any],
    options: Sequence[Any],
    average: Callable[[Numbers], Numbers] | None,
    for_input: bool,
    for_parameters: bool,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The input's gradient, and float64 rows with those of the bias, the weight and PReLU's slopes.

    `average` turns sums for [samples, 2, channels] into means over all that share statistics. Frozen ones have none.
    """
    (x, weight, bias, slopes, mean, variance), (eps, kind, alpha) = saved, options
    x, gradient = (layouts.dense_as(each, channels_first=False) for each in (x, gradient))
    activation, affine = Activation(kind, alpha, slopes), affine_of(mean, variance, weight, bias, eps)
    inverse_deviation, rounding = 1 / np.sqrt(numbers(variance) + eps), affine.centre - numbers(mean)
    sums = np.zeros((x.shape[0], 3, x.shape[1]))
    if for_parameters or average:
        measured = kernels.gradient_sums(x, gradient, affine, activation)
        sums[:, : measured.shape[1]] = measured
        sums[:, 1] = (sums[:, 1] + rounding * sums[:, 0]) * inverse_deviation
    rows = torch.from_numpy(sums.sum(0))
    if not for_input:
        return x.new_empty(0), rows
    slope = offset = np.zeros(x.shape[1])
    if average:
        means = average(sums[:, :2] if weight is None else sums[:, :2] * numbers(weight))
        slope = -means[:, 1] * inverse_deviation**2
        offset = slope * rounding - means[:, 0] * inverse_deviation
    return kernels.input_gradient(x, gradient, affine, activation, slope, offset), rows


def _fake_backward(gradient: torch.Tensor, x: torch.Tensor, *rest: Any) -> tuple[torch.Tensor, torch.Tensor]:
    for_input = library.fake_volume(x, x.shape, x.dtype) if rest[-2] else x.new_empty(0)
    return for_input, x.new_empty(3, x.shape[1], dtype=torch.float64)


def definition(saved: Sequence[Any], groups: int, eps: float, kind: str, alpha: float) -> torch.Tensor:
    """The same function in stock operators, for derivatives beyond the first."""
    x, weight, bias, slopes, mean, variance = saved
    values = x.float()
    if groups == FROZEN:
        y = (values - mean.float()[..., None, None, None]) * (variance + eps).rsqrt().float()[..., None, None, None]
    else:
        grouped = values if groups == OVER_BATCH else values.unflatten(1, (groups, -1))
        axes = (0, 2, 3, 4) if groups == OVER_BATCH else (2, 3, 4, 5)
        variance, mean = torch.var_mean(grouped, axes, correction=0, keepdim=True)
        y = ((grouped - mean) * (variance + eps).rsqrt()).reshape(x.shape)
    y = y if weight is None else y * weight[:, None, None, None]
    y = y if bias is None else y + bias[:, None, None, None]
    with devices.without_autocast(x.device):
        return Activation(kind, alpha, None if slopes is None else slopes.float()).stock(y).to(x.dtype)


def _save(ctx: Any, inputs: tuple[Any, ...], output: _Result) -> None:
    ctx.options = inputs[6:]
    ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward(*inputs[:4], *output[1:])


def parameter_gradients(
    rows: torch.Tensor, parameters: Sequence[Any], wanted: Sequence[bool]
) -> list[torch.Tensor | None]:
    """Those of the weight, the bias and PReLU's slopes, from a backward kernel's rows."""
    chosen = zip((1, 0, 2), parameters, wanted, strict=True)
    return [rows[row].sum_to_size(each.shape).to(each.dtype) if want else None for row, each, want in chosen]


def gradients(
    gradient: torch.Tensor, saved: Sequence[Any], options: Sequence[Any], wanted: Sequence[bool]
) -> list[torch.Tensor | None]:
    """Of the input, the weight, the bias and PReLU's slopes, which `saved` has before the mean and the variance."""
    if torch.is_grad_enabled():
        return history.through_definition(
            lambda *own: definition([*own, *saved[4:]], *options), saved[:4], wanted, gradient
        )
    for_input, rows = backward_operator(gradient, *saved, *options, wanted[0], any(wanted[1:]))
    return [
        layout.gradient_as(for_input, not has_adjacent_channels(saved[0])) if wanted[0] else None,
        *parameter_gradients(rows, saved[1:4], wanted[1:]),
    ]


def _differentiate(ctx: Any, gradient: torch.Tensor, *_: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    return *gradients(gradient, ctx.saved_tensors, ctx.options, torch_versions.wanted_gradients(ctx)[:4]), *[None] * 6


operator = library.register(_normalize, _fake, _differentiate, _save)
backward_operator = library.register(_normalize_backward, _fake_backward)
