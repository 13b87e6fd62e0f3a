"""Batch, instance and group norm, each fused with an activation; and an activation alone."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from voxboost.core import devices, timeline, torch_versions
from voxboost.core.fusion import IDENTITY, NO_SHORTCUTS, Activation, Epilogue, Fused, Shortcuts
from voxboost.core.geometry import has_adjacent_channels
from voxboost.ops import dispatch, handover, layout
from voxboost.ops.dispatch import Declined, require
from voxboost.ops.normalize import FROZEN, OVER_BATCH, normalize

Optional = torch.Tensor | None

_LEAST_SHIELDED = 1 << 17  # elements


def _stock_is_faster(operator: str, rule: handover.Rule) -> Callable[..., bool]:
    return lambda x, *_, **__: handover.applies(operator, rule, x)


@dispatch.operator_unless(_stock_is_faster("batch_norm", handover.norm))
def batch_norm(
    x: torch.Tensor,
    running_mean: Optional,
    running_var: Optional,
    weight: Optional,
    bias: Optional,
    training: bool,
    momentum: float,
    eps: float,
    activation: Activation = IDENTITY,
    shortcuts: Shortcuts = NO_SHORTCUTS,
) -> Any:
    check_layout(x)
    groups = OVER_BATCH if training else FROZEN
    return _tracked(x, running_mean, running_var, weight, bias, groups, momentum, eps, activation, shortcuts)


@dispatch.operator_unless(_stock_is_faster("instance_norm", handover.norm))
def instance_norm(
    x: torch.Tensor,
    running_mean: Optional,
    running_var: Optional,
    weight: Optional,
    bias: Optional,
    use_input_stats: bool,
    momentum: float,
    eps: float,
    activation: Activation = IDENTITY,
    shortcuts: Shortcuts = NO_SHORTCUTS,
    expected_channels: int | None = None,
) -> Any:
    check_layout(x)
    require(expected_channels in (None, x.shape[1]))
    groups = x.shape[1] if use_input_stats else FROZEN
    return _tracked(x, running_mean, running_var, weight, bias, groups, momentum, eps, activation, shortcuts)


@dispatch.operator_unless(_stock_is_faster("group_norm", handover.norm))
def group_norm(
    x: torch.Tensor,
    groups: int,
    weight: Optional,
    bias: Optional,
    eps: float,
    activation: Activation = IDENTITY,
    shortcuts: Shortcuts = NO_SHORTCUTS,
) -> Any:
    check_layout(x)
    require(type(groups) is int and groups > 0 and x.shape[1] % groups == 0)
    require(x.numel() > groups)
    check_arguments(x, eps, activation, weight, bias)
    return normalize(x, weight, bias, None, None, groups, eps, activation, shortcuts)[0]


@dispatch.operator_unless(_stock_is_faster("activate", handover.activation))
def activate(x: torch.Tensor, activation: Activation, in_place: bool = False) -> torch.Tensor:
    check_layout(x)
    check_activation(activation, x.shape[1], x.dtype)
    zeros = torch.zeros(x.shape[1], dtype=torch.float64)
    return normalize(x, None, None, zeros, zeros + 1, FROZEN, 0.0, activation, Shortcuts(in_place))[0]


def as_epilogue(fused: Fused, bias: Optional, channels: int, dtype: torch.dtype) -> Epilogue:
    """A convolution's bias and the layers after it, as one scale and shift."""
    check_activation(fused.activation, channels, dtype)
    timeline.note_fused("bias" * (bias is not None), "batch norm" * (fused.norm is not None))
    timeline.note_fused("residual add" * (fused.residual is not None), fused.activation.kind)
    if (norm := fused.norm) is None:
        return Epilogue(None, bias, fused.activation)
    _check_parameters(channels, dtype, norm.eps, None, norm.mean, norm.variance, norm.weight, norm.bias)
    scale = (norm.variance.double() + norm.eps).rsqrt() * (1 if norm.weight is None else norm.weight)
    offset = (0 if bias is None else bias) - norm.mean.double()
    return Epilogue(scale, offset * scale + (0 if norm.bias is None else norm.bias), fused.activation)


def stock(norm: Callable[..., torch.Tensor], x: torch.Tensor, *arguments: Any, shield: bool = True) -> torch.Tensor:
    """Runs a stock norm channels-first, in both directions. Without `shield`, its gradient is left in any layout.

    On the CPU, channels-last group norm loses all accuracy on a large mean, and its backward can crash.
    """
    if (
        torch.compiler.is_compiling()
        or not isinstance(x, torch.Tensor)
        or (x.layout == torch.strided and x.is_contiguous() and not (shield and torch.is_grad_enabled()))
        or torch_versions.is_intercepted()
        or x.dim() not in (4, 5)
        or not devices.uses_channels_last(x)
    ):
        return norm(x, *arguments)
    interleaved = not x.is_contiguous() and x.stride(1) == 1
    y = norm(layout.quickly_as(x, channels_first=True) if interleaved else x, *arguments)
    # Stock misreads a channels-last gradient only by the stride of an axis of size 1. Otherwise it is merely slow.
    if y.requires_grad and shield and (1 in x.shape or x.numel() >= _LEAST_SHIELDED):
        layout.keep_gradient_channels_first(y)
    return layout.quickly_as(y, channels_first=False) if interleaved else y


def check_layout(x: torch.Tensor) -> None:
    require(x.dim() == 5)
    if x.shape[1] == 1 or not has_adjacent_channels(x):
        raise Declined("channels-first input, which stock handles without converting")


def check_activation(activation: Activation, channels: int, dtype: torch.dtype, like: Optional = None) -> None:
    require(isinstance(activation.alpha, (int, float)))
    if (slopes := activation.slopes) is not None:
        dispatch.check_tensor(slopes, like)
        require(slopes.shape in ((1,), (channels,)))
        if dtype != (dispatch.autocast_dtype(slopes.device.type) or slopes.dtype):
            raise Declined("PReLU would change the dtype")


def _check_parameters(channels: int, dtype: torch.dtype, eps: float, like: Optional, *parameters: Optional) -> None:
    dispatch.check_per_channel(channels, *parameters, like=like)
    dtypes = {parameter.dtype for parameter in parameters if parameter is not None}
    require(dtypes <= {dtype} or dtypes == {torch.float32})
    require(isinstance(eps, (int, float)) and eps > 0)


def check_arguments(x: torch.Tensor, eps: float, activation: Activation, *parameters: Optional) -> None:
    _check_parameters(x.shape[1], x.dtype, eps, x, *parameters)
    check_activation(activation, x.shape[1], x.dtype, x)
    timeline.note_fused(activation.kind)


def check_running(x: torch.Tensor, mean: Optional, variance: Optional, momentum: float, required: bool) -> None:
    dispatch.check_per_channel(x.shape[1], mean, variance, like=x)
    require((mean is None) == (variance is None) and isinstance(momentum, (int, float)))
    require(not dispatch.needs_gradient(mean, variance) and not (required and mean is None))


def update_running(
    running: Sequence[Optional], mean: torch.Tensor, variance: torch.Tensor, count: int, momentum: float
) -> None:
    """From the statistics of `count` values for each of [samples, channels]."""
    for buffer, observed, correction in zip(running, (mean, variance), (1, count / (count - 1)), strict=True):
        if buffer is not None:  # through `.data`, because stock's update is not a change that autograd objects to
            buffer.data.copy_(buffer.to(observed.dtype) * (1 - momentum) + observed.mean(0) * (momentum * correction))


def _tracked(
    x: torch.Tensor,
    running_mean: Optional,
    running_var: Optional,
    weight: Optional,
    bias: Optional,
    groups: int,
    momentum: float,
    eps: float,
    activation: Activation,
    shortcuts: Shortcuts,
) -> Any:
    """A norm that may use running statistics, or update them."""
    check_arguments(x, eps, activation, running_mean, running_var, weight, bias)
    check_running(x, running_mean, running_var, momentum, required=groups == FROZEN)
    if groups == FROZEN:
        return normalize(x, weight, bias, running_mean, running_var, groups, eps, activation, shortcuts)[0]
    count = math.prod(x.shape[2:]) * (len(x) if groups == OVER_BATCH else 1)
    require(count > 1)
    y, mean, variance = normalize(x, weight, bias, None, None, groups, eps, activation, shortcuts)
    update_running((running_mean, running_var), mean, variance, count, momentum)
    return y
