"""Average pooling and upsampling. Results keep the input's layout.

All are linear and separable, so one kernel computes them, and their gradients from transposed weights.
"""

import functools
import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from voxboost.core import torch_graphs
from voxboost.core.geometry import Windows, has_adjacent_channels
from voxboost.cpu import resampling as kernels
from voxboost.ir.graphs import Graph
from voxboost.ir.nodes import Node, primitive
from voxboost.ops import autocast, checks, conversions, handover, library, nodes, resampling_weights, sums, windows
from voxboost.ops.checks import Declined, Sizes, require, triple
from voxboost.ops.operator import Call, Decision, How, always_channels_first, aten, binds, follows_input, operator
from voxboost.plan.buffers import Buffer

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


def request_of(call: Call) -> Request:
    if call.operator is adaptive_avg_pool3d:
        return Request("area", windows.adaptive(*call))
    return _average_request(call) if call.operator is avg_pool3d else _interpolation_request(call)


def _stock_is_faster(call: Call, how: How) -> bool:
    return not nodes.follows_in_inference(call.input) and handover.applies(_compare, call.input, type(call), *call[1:])


def _compare(x: torch.Tensor, trains: bool, bind: Callable[..., Call], *options: Any) -> bool:
    method, where, *_ = request_of(bind(x, *options))
    return handover.resampling(x, trains, method, where)


@operator(
    "average_pool",
    F.avg_pool3d,
    aten.avg_pool3d.default,
    layout=always_channels_first,
    cost=_stock_is_faster,
    ranks=(4, 5),
)
def avg_pool3d(
    input: torch.Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> torch.Tensor:
    stride = () if stride is None else stride
    return F.avg_pool3d(input, kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override)  # type: ignore[arg-type]


def _is_mean_of_channels_last(call: Call) -> bool:
    """Stock's adaptive average is channels-first, but for one voxel it takes a mean, and keeps the format."""
    sizes = call.output_size if isinstance(call.output_size, (tuple, list)) else [call.output_size]
    return all(size == 1 for size in sizes) and follows_input(call)


@operator(
    "adaptive_average_pool",
    F.adaptive_avg_pool3d,
    aten.adaptive_avg_pool3d.default,
    layout=_is_mean_of_channels_last,
    cost=_stock_is_faster,
    ranks=(4, 5),
)
def adaptive_avg_pool3d(input: torch.Tensor, output_size: Any) -> torch.Tensor:
    return F.adaptive_avg_pool3d(input, output_size)


def ignores_layout(call: Call) -> bool:
    """Channels-last, stock's nearest mode disregards a fractional scale that leaves an axis 1 or 2 times as long."""
    if call.mode != "nearest" or call.scale_factor is None or call.recompute_scale_factor:
        return True
    scales = call.scale_factor if isinstance(call.scale_factor, (tuple, list)) else [call.scale_factor] * 3
    if not all(isinstance(scale, numbers.Real) and math.isfinite(scale) for scale in scales):
        return False
    pairs = zip(call.input.shape[2:], scales, strict=False)
    return all(scale in (1, 2) or math.floor(length * scale) not in (length, 2 * length) for length, scale in pairs)


@operator(
    "interpolate",
    layout=lambda call: call.mode != "area" and follows_input(call),
    cost=_stock_is_faster,
    is_stock_safe=ignores_layout,
)
def interpolate(
    input: torch.Tensor,
    size: Sizes | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> torch.Tensor:
    return F.interpolate(input, size, scale_factor, mode, align_corners, recompute_scale_factor, antialias)


@binds(F.interpolate)
def _unless_layout_matters(*args: Any, **kwargs: Any) -> Call | None:
    """Our kernel gives stock's channels-first result, and a model must get the one that it would have had."""
    call = interpolate.bind(*args, **kwargs)
    is_volume = isinstance(call.input, torch.Tensor) and call.input.dim() == 5
    return call if is_volume and (ignores_layout(call) or not follows_input(call)) else None


def _upsampling(mode: str, x: torch.Tensor, size: Any, *rest: Any) -> Call | None:
    *align_corners, scales = rest
    return _unless_layout_matters(x, size, scales, mode, *align_corners)


binds(aten.upsample_nearest3d.vec)(functools.partial(_upsampling, "nearest"))
binds(torch_graphs.NEAREST_EXACT[3])(functools.partial(_upsampling, "nearest-exact"))
binds(aten.upsample_trilinear3d.vec)(functools.partial(_upsampling, "trilinear"))


def _average_request(call: Call) -> Request:
    where, divisor = (
        windows.sliding(call.input, call.kernel_size, call.stride, call.padding, 1, call.ceil_mode),
        call.divisor_override,
    )
    require(all(axis.kernel <= axis.input for axis in where.axes) and type(call.count_include_pad) is bool)
    require(divisor is None or (type(divisor) is int and divisor != 0))
    return Request("average", where, call.count_include_pad, (divisor or 0,))


def _interpolation_request(call: Call) -> Request:
    x, size, scale_factor, mode, align_corners, recompute_scale_factor, antialias = call
    if antialias or mode not in ("nearest", "nearest-exact", "trilinear", "area"):
        raise Declined("not a three-dimensional interpolation")
    require(align_corners is None or (mode == "trilinear" and type(align_corners) is bool))
    require((size is None) != (scale_factor is None) and not (size is not None and recompute_scale_factor))
    factors = [0.0] * 3  # 0 lets the sizes decide
    if size is None:
        given = list(scale_factor) if isinstance(scale_factor, (tuple, list)) else [scale_factor] * 3
        require(len(given) == 3 and all(isinstance(factor, (int, float)) and 0 < factor < 2**31 for factor in given))
        size = [math.floor(length * factor) for length, factor in zip(x.shape[2:], given, strict=True)]
        factors = factors if recompute_scale_factor else given
    where = windows.between(x.shape[2:], triple(size, 1, single=False))
    return Request(mode, where) if mode == "area" else Request(mode, where, bool(align_corners), tuple(factors))


@avg_pool3d.kernel("cpu")
@adaptive_avg_pool3d.kernel("cpu")
@interpolate.kernel("cpu")
def _apply(call: Call, how: How) -> torch.Tensor:
    x, (method, where, flag, factors) = call.input, request_of(call)
    if method == "area" and where.output_size == [1, 1, 1]:
        return _global_average(x)
    dtype, axes = autocast.output_dtype(STOCK[method], x), library.flatten_axes(where.axes)
    return checks.batched_like(resample(checks.batched(x), method, axes, flag, list(factors), False, dtype), x)


class Resampling(NamedTuple):
    label: str
    request: Request


@primitive("interpolate")
def RESAMPLE(resampling: Resampling, x: torch.Tensor) -> torch.Tensor:
    """As a weighted sum along each axis in turn."""
    for axis, rows in enumerate(resampling_weights.by_axis(*resampling.request), 2):
        planes = [sum((x.select(axis, i).float() * weight for i, weight in row), x.new_zeros(())) for row in rows]
        x = torch.stack(torch.broadcast_tensors(*planes), axis)
    return x


@RESAMPLE.lowering
def _lower(node: Node, graph: Graph, x: Buffer) -> Buffer:
    method, where, flag, factors = node.attributes.request
    matrices = _matrices(method, tuple(library.flatten_axes(where.axes)), flag, factors, False)
    return kernels.resample(x, matrices, node.dtype)


@avg_pool3d.node("cpu")
@adaptive_avg_pool3d.node("cpu")
@interpolate.node("cpu")
def _decide(call: Call, how: How) -> Decision:
    x, request = call.input, request_of(call)
    require(nodes.follows_in_inference(x) and request.where.output_size != [1, 1, 1])
    shape, dtype = (*x.shape[:2], *request.where.output_size), autocast.output_dtype(STOCK[request.method], x)
    return nodes.decision(RESAMPLE, Resampling(call.operator.label, request), shape, dtype, x)


def _global_average(x: torch.Tensor) -> torch.Tensor:
    if not has_adjacent_channels(x):
        raise Declined("a channels-first mean is already as fast as memory")
    means = sums.voxel_sums(checks.batched(x)) / math.prod(x.shape[-3:])
    return means.view(*x.shape[:-3], 1, 1, 1).to(autocast.output_dtype(STOCK["global"], x))


@functools.lru_cache(256)
def _matrices(
    method: str, axes: tuple[int, ...], flag: bool, factors: tuple[float, ...], adjoint: bool
) -> kernels.Matrices:
    where = Windows(library.unflatten_axes(axes), adaptive=method == "area")
    by_axis = resampling_weights.by_axis(method, where, flag, factors)
    if adjoint:
        return kernels.Matrices.of(list(map(resampling_weights.transposed, by_axis, where.input_size)))
    return kernels.Matrices.of(by_axis)


def _resample(
    x: torch.Tensor, method: str, axes: list[int], flag: bool, factors: list[float], adjoint: bool, dtype: torch.dtype
) -> torch.Tensor:
    return kernels.resample(x, _matrices(method, tuple(axes), flag, tuple(factors), adjoint), dtype)


def _fake(
    x: torch.Tensor, method: str, axes: list[int], flag: bool, factors: list[float], adjoint: bool, dtype: torch.dtype
) -> torch.Tensor:
    where = Windows(library.unflatten_axes(axes))
    shape = (*x.shape[:2], *(where.input_size if adjoint else where.output_size))
    return library.fake_volume(x, shape, dtype, not has_adjacent_channels(x))


def _remember(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    x, *description, adjoint, _ = inputs
    ctx.arguments, ctx.channels_first = (*description, not adjoint, x.dtype), not has_adjacent_channels(x)


def _differentiate(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    return resample(conversions.gradient_as(gradient, ctx.channels_first), *ctx.arguments), *[None] * 6


resample = library.register(_resample, _fake, _differentiate, _remember)
