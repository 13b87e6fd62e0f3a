"""Handlers for operators that mix voxels: convolution, pooling, resampling, padding and norms."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from voxboost.core.fusion import IDENTITY, Activation
from voxboost.core.geometry import padded_position
from voxboost.distributed import norms, operators, voxelwise, windowed
from voxboost.distributed.volume import Sharded, Unsupported, Waiting, handles
from voxboost.distributed.voxelwise import Stock
from voxboost.distributed.windowed import Optional
from voxboost.ops import convolution, dispatch, resampling, resampling_weights, windows
from voxboost.ops.dispatch import Declined, triple
from voxboost.ops.normalize import FROZEN, OVER_BATCH

_accepted: set[Any] = set()  # the calls that stock has seen


def _outline(value: Any) -> Any:
    return value.shape if isinstance(value, torch.Tensor) else repr(value)


def _hollow(value: Any) -> Any:
    return torch.empty(value.shape, device="meta") if isinstance(value, torch.Tensor) else value


def _checked(handler: Callable[..., Any]) -> Callable[..., Any]:
    """Stock sees the call first, on a tensor without data, and so raises its own errors."""

    @functools.wraps(handler)
    def checked(stock: Stock, *args: Any, **kwargs: Any) -> Any:
        x, *rest = args or [kwargs.pop("input")]
        if not isinstance(x, Sharded) or any(isinstance(each, Sharded) for each in (*rest, *kwargs.values())):
            raise Unsupported(f"{stock.__name__} with a sharded weight")

        call = stock, *kwargs, *map(_outline, (x, *rest, *kwargs.values()))
        if call not in _accepted:
            stock(_hollow(x), *map(_hollow, rest), **{name: _hollow(value) for name, value in kwargs.items()})
            _accepted.add(call)
        try:
            return handler(x, *rest, **kwargs)
        except Declined as reason:
            raise Unsupported(f"this {stock.__name__} ({reason})") from None

    return checked


def _run(operator: windowed.Operator, x: Sharded) -> Sharded:
    return x.holding(windowed.run(operator, x.local, x.team), [reach.output for reach in operator.reaches])


def _convolve(
    x: Sharded, weight: torch.Tensor, bias: Optional, window: Sequence[Any], groups: int, extra: Any
) -> Sharded:
    stride, padding, dilation = window
    padding = padding if isinstance(padding, str) else triple(padding, 0)
    geometry = convolution.geometry_of(
        x.shape, weight.shape, triple(stride, 1), padding, triple(dilation, 1), groups, extra, "zeros"
    )
    if extra is None and padding in ((0, 0, 0), "valid") and (padded := x.take_over("pad")):
        x, before, mode = padded
        axes = (
            axis._replace(input=size, padding=amount)
            for axis, size, amount in zip(geometry.axes, x.shape[2:], before, strict=True)
        )
        geometry = geometry._replace(axes=tuple(axes), padding_mode=mode)
    local = x.local
    if dtype := dispatch.autocast_dtype(local.device.type):
        local, weight, bias = local.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
    if any(each is not None and (each.dtype, each.device) != (local.dtype, local.device) for each in (weight, bias)):
        raise RuntimeError(
            f"the input is {local.dtype} on {local.device}, but the weight is {weight.dtype} on {weight.device}"
        )
    y = windowed.run(operators.Convolve(geometry, x.winograd), local, x.team, weight, bias)
    result = x.holding(y, geometry.output_shape[2:])
    result.is_unread = not torch.is_grad_enabled()
    return result


@handles("conv3d")
@_checked
def conv3d(
    x: Sharded,
    weight: torch.Tensor,
    bias: Optional = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Sharded:
    return _convolve(x, weight, bias, (stride, padding, dilation), groups, None)


@handles("conv_transpose3d")
@_checked
def conv_transpose3d(
    x: Sharded,
    weight: torch.Tensor,
    bias: Optional = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Sharded:
    return _convolve(x, weight, bias, (stride, padding, dilation), groups, triple(output_padding, 0))


@handles("max_pool3d")
@_checked
def max_pool3d(
    x: Sharded,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Sharded:
    return _run(operators.MaxPool(windows.sliding(x, kernel_size, stride, padding, dilation, ceil_mode).axes), x)


def _resample(x: Sharded, request: resampling.Request) -> Sharded:
    return _run(operators.Resample(x.shape[2:], resampling_weights.by_axis(*request)), x)


@handles("avg_pool3d")
@_checked
def avg_pool3d(
    x: Sharded,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Sharded:
    return _resample(
        x, resampling.average_request(x, kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override)
    )


@handles("adaptive_avg_pool3d")
@_checked
def adaptive_avg_pool3d(x: Sharded, output_size: Any) -> torch.Tensor:
    where = windows.adaptive(x, output_size)
    if where.output_size == [1, 1, 1]:
        return voxelwise.reduce(torch.mean, x, (2, 3, 4), keepdim=True)
    return _resample(x, resampling.Request("area", where))


@handles("interpolate")
@_checked
def interpolate(
    x: Sharded,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Sharded:
    return _resample(
        x, resampling.interpolation_request(x, size, scale_factor, mode, align_corners, recompute_scale_factor)
    )


@handles("pad")
@_checked
def pad(x: Sharded, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Sharded:
    if any(pad[6:]) or value:
        raise Unsupported("padding of the channels or the batch, or with a value other than 0")
    if not any(pad):
        return x.holding(x.local.clone())
    amounts, mode = [*pad, 0, 0, 0, 0][:6], "zeros" if mode == "constant" else mode
    before, after = amounts[4::-2], amounts[5::-2]
    sources = [
        [padded_position(position, size, mode) for position in range(-first, size + last)]
        for size, first, last in zip(x.shape[2:], before, after, strict=True)
    ]
    operator = operators.Resample(
        x.shape[2:], [[[] if each is None else [(each, 1.0)] for each in axis] for axis in sources]
    )
    if min(amounts) < 0:
        return _run(operator, x)
    local = x.local
    return x.holding(
        Waiting(lambda: windowed.run(operator, local, x.team), "pad", (x, before, mode)), list(map(len, sources))
    )


def _normalize(
    x: Sharded,
    groups: int,
    weight: Optional,
    bias: Optional,
    eps: float,
    running: Sequence[Optional] = (None, None),
    momentum: float = 0,
) -> Sharded:
    is_private, source = x.is_unread, weakref.ref(x)
    prepared = norms.prepare(x.local, norms.Statistics(x.team, x.shape, groups), weight, bias, eps, running, momentum)

    def apply(activation: Activation, is_last_use: bool) -> torch.Tensor:
        return prepared(activation, is_last_use and is_private and source() is None)

    return x.holding(Waiting(lambda: apply(IDENTITY, False), "norm", apply))


@handles("batch_norm")
@_checked
def batch_norm(
    x: Sharded,
    running_mean: Optional,
    running_var: Optional,
    weight: Optional = None,
    bias: Optional = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Sharded:
    return _normalize(x, OVER_BATCH if training else FROZEN, weight, bias, eps, (running_mean, running_var), momentum)


@handles("instance_norm")
@_checked
def instance_norm(
    x: Sharded,
    running_mean: Optional = None,
    running_var: Optional = None,
    weight: Optional = None,
    bias: Optional = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Sharded:
    return _normalize(
        x, x.shape[1] if use_input_stats else FROZEN, weight, bias, eps, (running_mean, running_var), momentum
    )


@handles("group_norm")
@_checked
def group_norm(
    x: Sharded, num_groups: int, weight: Optional = None, bias: Optional = None, eps: float = 1e-5
) -> Sharded:
    return _normalize(x, num_groups, weight, bias, eps)
