"""Average pooling and upsampling. Results keep the input's layout.

All are linear and separable, so one kernel computes them, and their gradients from transposed weights.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from voxboost.core.geometry import Windows, has_adjacent_channels
from voxboost.cpu import resampling as kernels
from voxboost.ops import dispatch, handover, layout, registry, resampling_weights, sums, windows
from voxboost.ops.dispatch import Declined, require, triple

STOCK: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "average": lambda x: F.avg_pool3d(x, 1),
    "area": lambda x: F.adaptive_avg_pool3d(x, 2),
    "global": lambda x: F.adaptive_avg_pool3d(x, 1),
    "nearest": lambda x: F.interpolate(x, 2, mode="nearest"),
    "nearest-exact": lambda x: F.interpolate(x, 2, mode="nearest-exact"),
    "trilinear": lambda x: F.interpolate(x, 2, mode="trilinear"),
}


class Request(NamedTuple):
    """The arguments of `resampling_weights.by_axis`."""

    method: str
    where: Windows
    flag: bool = False
    factors: tuple[float, ...] = ()


def average_request(
    x: torch.Tensor,
    kernel: Any,
    stride: Any,
    padding: Any,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor: int | None,
) -> Request:
    where = windows.sliding(x, kernel, stride, padding, 1, ceil_mode)
    require(all(axis.kernel <= axis.input for axis in where.axes) and type(count_include_pad) is bool)
    require(divisor is None or (type(divisor) is int and divisor != 0))
    return Request("average", where, count_include_pad, (divisor or 0,))


def interpolation_request(
    x: torch.Tensor,
    size: Any,
    scale_factor: Any,
    mode: str,
    align_corners: bool | None,
    recompute_scale_factor: bool | None,
) -> Request:
    if x.dim() != 5 or mode not in ("nearest", "nearest-exact", "trilinear", "area"):
        raise Declined("not a three-dimensional interpolation")
    require(align_corners is None or (mode == "trilinear" and type(align_corners) is bool))
    require((size is None) != (scale_factor is None) and not (size is not None and recompute_scale_factor))
    factors = [0.0] * 3  # 0 lets the sizes decide
    if size is None:
        given = list(scale_factor) if isinstance(scale_factor, (tuple, list)) else [scale_factor] * 3
        require(len(given) == 3 and all(type(factor) in (int, float) and 0 < factor < 2**31 for factor in given))
        size = [math.floor(length * factor) for length, factor in zip(x.shape[2:], given, strict=True)]
        factors = factors if recompute_scale_factor else given
    where = windows.between(x.shape[2:], triple(size, 1, single=False))
    return Request(mode, where) if mode == "area" else Request(mode, where, bool(align_corners), tuple(factors))


def _area_request(x: torch.Tensor, output_size: Any) -> Request:
    return Request("area", windows.adaptive(x, output_size))


def _stock_is_faster(operator: str, request_of: Callable[..., Request]) -> Callable[..., bool]:
    def rule(x: torch.Tensor, trains: bool, *options: Any) -> bool:
        method, where, *_ = request_of(x, *options)
        return handover.resampling(x, trains, method, where)

    return functools.partial(handover.applies, operator, rule)


@dispatch.operator_unless(_stock_is_faster("average_pool", average_request))
def average_pool(x: torch.Tensor, *arguments: Any) -> torch.Tensor:
    return _apply(x, average_request(x, *arguments))


@dispatch.operator_unless(_stock_is_faster("adaptive_average_pool", _area_request))
def adaptive_average_pool(x: torch.Tensor, output_size: Any) -> torch.Tensor:
    return _apply(x, _area_request(x, output_size))


@dispatch.operator_unless(_stock_is_faster("interpolate", interpolation_request))
def interpolate(x: torch.Tensor, *arguments: Any) -> torch.Tensor:
    return _apply(x, interpolation_request(x, *arguments))


def _apply(x: torch.Tensor, request: Request) -> torch.Tensor:
    method, where, flag, factors = request
    if method == "area" and where.output_size == [1, 1, 1]:
        return _global_average(x)
    dtype, axes = dispatch.output_dtype(STOCK[method], x), registry.flatten_axes(where.axes)
    return dispatch.batched_like(resample(dispatch.batched(x), method, axes, flag, list(factors), False, dtype), x)


def _global_average(x: torch.Tensor) -> torch.Tensor:
    if not has_adjacent_channels(x):
        raise Declined("a channels-first mean is already as fast as memory")
    means = sums.voxel_sums(dispatch.batched(x)) / math.prod(x.shape[-3:])
    return means.view(*x.shape[:-3], 1, 1, 1).to(dispatch.output_dtype(STOCK["global"], x))


@functools.lru_cache(256)
def _plan(method: str, axes: tuple[int, ...], flag: bool, factors: tuple[float, ...], adjoint: bool) -> kernels.Plan:
    where = Windows(registry.unflatten_axes(axes), adaptive=method == "area")
    by_axis = resampling_weights.by_axis(method, where, flag, factors)
    if adjoint:
        return kernels.Plan.of(where.output_size, list(map(resampling_weights.transposed, by_axis, where.input_size)))
    return kernels.Plan.of(where.input_size, by_axis)


def _resample(
    x: torch.Tensor, method: str, axes: list[int], flag: bool, factors: list[float], adjoint: bool, dtype: torch.dtype
) -> torch.Tensor:
    return kernels.resample(x, _plan(method, tuple(axes), flag, tuple(factors), adjoint), dtype)


def _fake(
    x: torch.Tensor, method: str, axes: list[int], flag: bool, factors: list[float], adjoint: bool, dtype: torch.dtype
) -> torch.Tensor:
    where = Windows(registry.unflatten_axes(axes))
    shape = (*x.shape[:2], *(where.input_size if adjoint else where.output_size))
    return registry.fake_volume(x, shape, dtype, not has_adjacent_channels(x))


def _remember(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    x, *description, adjoint, _ = inputs
    ctx.arguments, ctx.channels_first = (*description, not adjoint, x.dtype), not has_adjacent_channels(x)


def _differentiate(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    return resample(layout.gradient_as(gradient, ctx.channels_first), *ctx.arguments), *[None] * 6


resample = registry.register(_resample, _fake, _differentiate, _remember)
