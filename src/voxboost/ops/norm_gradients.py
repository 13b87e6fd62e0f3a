"""The gradients of activation((x − mean) / σ · weight + bias), which is behind every norm."""

from collections.abc import Sequence
from typing import Any

import torch

from voxboost.core import devices
from voxboost.core.fusion import FROZEN, OVER_BATCH, Activation
from voxboost.core.geometry import has_adjacent_channels
from voxboost.cpu import normalization as kernels
from voxboost.cpu.statistics import Scaling
from voxboost.ops import conversions, library
from voxboost.pending import history


def statistics_of(x: torch.Tensor, groups: int) -> torch.Tensor:
    """The mean and the variance as [samples, 2, channels], in stock operators."""
    grouped = x.unsqueeze(2) if groups == OVER_BATCH else x.unflatten(1, (groups, -1))
    axes = (0, 2, 3, 4, 5) if groups == OVER_BATCH else (2, 3, 4, 5)
    variance, mean = torch.var_mean(grouped, axes, correction=0, keepdim=True)
    return torch.stack([each[..., 0, 0, 0].expand(grouped.shape[:3]).flatten(1) for each in (mean, variance)], 1)


def definition(operands: Sequence[Any], statistics: torch.Tensor, eps: float, activation: Activation) -> torch.Tensor:
    """The operands are the input, the weight, the bias and PReLU's slopes."""
    x, weight, bias, slopes = operands
    mean, variance = statistics[..., None, None, None].unbind(1)
    y = (x.float() - mean.float()) * (variance + eps).rsqrt().float()
    y = y if weight is None else y * weight[:, None, None, None]
    y = y if bias is None else y + bias[:, None, None, None]
    with devices.without_autocast(x.device):
        return activation._replace(slopes=None if slopes is None else slopes.float()).stock(y).to(x.dtype)


def _normalize_backward(
    gradient: torch.Tensor,
    x: torch.Tensor,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    slopes: torch.Tensor | None,
    statistics: torch.Tensor,
    groups: int,
    eps: float,
    kind: str,
    alpha: float,
    for_input: bool,
    for_parameters: bool,
) -> tuple[torch.Tensor, torch.Tensor]:
    scaling, activation = Scaling(statistics, weight, bias, eps), Activation(kind, alpha, slopes)
    result, rows = kernels.backward(x, gradient, scaling, activation, groups, (for_input, for_parameters))
    return x.new_empty(0) if result is None else result, statistics.new_empty(0) if rows is None else rows


def _fake_backward(gradient: torch.Tensor, x: torch.Tensor, *rest: Any) -> tuple[torch.Tensor, torch.Tensor]:
    for_input = library.fake_volume(x, x.shape, x.dtype) if rest[-2] else x.new_empty(0)
    return for_input, x.new_empty((3, x.shape[1]) if rest[-1] else (0,), dtype=torch.float64)


backward_operator = library.register(_normalize_backward, _fake_backward)


def parameter_gradients(
    rows: torch.Tensor, parameters: Sequence[Any], wanted: Sequence[bool]
) -> list[torch.Tensor | None]:
    """Those of the weight, the bias and PReLU's slopes, from a backward kernel's rows."""
    chosen = zip((1, 0, 2), parameters, wanted, strict=True)
    return [rows[row].sum_to_size(each.shape).to(each.dtype) if want else None for row, each, want in chosen]


def gradients(
    groups: int,
    eps: float,
    gradient: torch.Tensor,
    operands: Sequence[Any],
    statistics: torch.Tensor,
    activation: Activation,
    wanted: Sequence[bool],
) -> list[torch.Tensor | None]:
    """After its first two arguments, it is a `norm_history.Gradients`."""

    def differentiable(x: torch.Tensor, *parameters: Any) -> torch.Tensor:
        known = statistics if groups == FROZEN else statistics_of(x.float(), groups)
        return definition([x, *parameters], known, eps, activation)

    if torch.is_grad_enabled():
        return history.through_definition(differentiable, operands, wanted, gradient)
    options = groups, eps, activation.kind, activation.alpha, wanted[0], any(wanted[1:])
    for_input, rows = backward_operator(gradient, *operands, statistics, *options)
    return [
        conversions.gradient_as(for_input, not has_adjacent_channels(operands[0])) if wanted[0] else None,
        *parameter_gradients(rows, operands[1:], wanted[1:]),
    ]
