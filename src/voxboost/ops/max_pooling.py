"""Max pooling, sliding and adaptive. Results keep the input's layout."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from voxboost.core.geometry import Windows, has_adjacent_channels
from voxboost.cpu import max_pooling as kernels
from voxboost.ir.nodes import primitive
from voxboost.ops import autocast, checks, handover, library, nodes, windows
from voxboost.ops.checks import Declined, Sizes
from voxboost.ops.operator import Call, Decision, How, always_channels_first, aten, binds, cost_rule, operator

Pooled = torch.Tensor | tuple[torch.Tensor, torch.Tensor]

_STOCK: dict[tuple[bool, bool], Callable[[torch.Tensor], torch.Tensor]] = {  # by adaptive, then with indices
    (False, False): lambda x: F.max_pool3d(x, 1),
    (False, True): lambda x: F.max_pool3d(x, 1, return_indices=True)[0],
    (True, False): lambda x: F.adaptive_max_pool3d(x, 1),
    (True, True): lambda x: F.adaptive_max_pool3d(x, 1, return_indices=True)[0],
}


def sliding_windows(call: Call) -> Windows:
    return windows.sliding(*call[:6])


def _stock_slides_faster(x: torch.Tensor, trains: bool, *options: Any) -> bool:
    call = max_pool3d.bind(x, *options)
    where = sliding_windows(call)
    is_dilated = any(axis.dilation > 1 for axis in where.axes)  # stock's index for an empty window is out of bounds
    return not (is_dilated and (trains or call.return_indices)) and handover.resampling(x, trains, "max", where)


@operator(
    "max_pool",
    F.max_pool3d,
    torch.max_pool3d,
    aten.max_pool3d.default,
    cost=cost_rule(_stock_slides_faster),
    ranks=(4, 5),
)
def max_pool3d(
    input: torch.Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Pooled:
    return F.max_pool3d(input, kernel_size, stride, padding, dilation, ceil_mode, return_indices)  # type: ignore[call-overload, misc]


def _stock_adapts_faster(x: torch.Tensor, trains: bool, output_size: Any, return_indices: bool) -> bool:
    return handover.resampling(x, trains, "max", windows.adaptive(x, output_size))


@operator(
    "adaptive_max_pool",
    F.adaptive_max_pool3d,
    layout=always_channels_first,
    cost=cost_rule(_stock_adapts_faster),
    ranks=(4, 5),
)
def adaptive_max_pool3d(input: torch.Tensor, output_size: Any, return_indices: bool = False) -> Pooled:
    return F.adaptive_max_pool3d(input, output_size, return_indices)  # type: ignore[call-overload]


@binds(F.max_pool3d_with_indices, aten.max_pool3d_with_indices.default)
def _with_indices(*args: Any, **kwargs: Any) -> Call:
    return max_pool3d.bind(*args, **kwargs)._replace(return_indices=True)


@binds(F.adaptive_max_pool3d_with_indices, aten.adaptive_max_pool3d.default)
def _adaptive_with_indices(*args: Any, **kwargs: Any) -> Call:
    return adaptive_max_pool3d.bind(*args, **kwargs)._replace(return_indices=True)


@max_pool3d.kernel("cpu")
def _slide(call: Call, how: How) -> Pooled:
    return _pool(call.input, sliding_windows(call), call.return_indices)


@adaptive_max_pool3d.kernel("cpu")
def _adapt(call: Call, how: How) -> Pooled:
    return _pool(call.input, windows.adaptive(call.input, call.output_size), call.return_indices)


@primitive("max_pool")
def POOL(where: Windows, x: torch.Tensor) -> torch.Tensor:
    if where.adaptive:
        return F.adaptive_max_pool3d(x, where.output_size)
    _, _, kernel, stride, padding, dilation = zip(*where.axes, strict=True)
    depth, height, width = where.output_size
    return F.max_pool3d(x, kernel, stride, padding, dilation, ceil_mode=True)[..., :depth, :height, :width]


POOL.lowering(lambda node, graph, x: kernels.pool(x, node.attributes, node.dtype, None)[0])


@max_pool3d.node("cpu")
@adaptive_max_pool3d.node("cpu")
def _decide(call: Call, how: How) -> Decision:
    x, is_adaptive = call.input, call.operator is adaptive_max_pool3d
    checks.require(nodes.follows_in_inference(x) and not call.return_indices)
    where = windows.adaptive(x, call.output_size) if is_adaptive else sliding_windows(call)
    dtype = autocast.output_dtype(_STOCK[is_adaptive, False], x)
    return nodes.decision(POOL, where, (*x.shape[:2], *where.output_size), dtype, x)


def _pool(x: torch.Tensor, where: Windows, return_indices: bool) -> Pooled:
    dtype = autocast.output_dtype(_STOCK[where.adaptive, bool(return_indices)], x)
    differentiable = x.requires_grad and torch.is_grad_enabled()
    index_dtype = torch.int64 if return_indices else torch.int32 if differentiable else None
    if index_dtype is not None and math.prod(where.input_size) >= 2**31:
        raise Declined("one channel has too many voxels for 32-bit indices")
    volume = checks.batched(x)
    if differentiable:
        y, indices = pool(volume, library.flatten_axes(where.axes), where.adaptive, dtype, index_dtype)
    else:
        y, indices = kernels.pool(volume, where, dtype, index_dtype)
    y = checks.batched_like(y, x)
    return (y, checks.batched_like(indices, x)) if return_indices and indices is not None else y


def _max_pool(
    x: torch.Tensor, axes: list[int], adaptive: bool, dtype: torch.dtype, index_dtype: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor]:
    y, indices = kernels.pool(x, Windows(library.unflatten_axes(axes), adaptive), dtype, index_dtype)
    assert indices is not None
    return y, indices


def _fake_pool(x: torch.Tensor, axes: list[int], adaptive: bool, *dtypes: torch.dtype) -> tuple[torch.Tensor, ...]:
    shape = (*x.shape[:2], *Windows(library.unflatten_axes(axes)).output_size)
    return tuple(library.fake_volume(x, shape, dtype, not has_adjacent_channels(x)) for dtype in dtypes)


def _save_indices(ctx: Any, inputs: tuple[Any, ...], output: tuple[torch.Tensor, torch.Tensor]) -> None:
    ctx.arguments = inputs[1], inputs[2], inputs[0].dtype
    ctx.set_materialize_grads(False)  # or else autograd would fill a tensor of zeros for the indices
    ctx.save_for_backward(output[1])


def _differentiate(ctx: Any, gradient: torch.Tensor | None, _: None) -> tuple[torch.Tensor | None, ...]:
    return (None if gradient is None else unpool(gradient, *ctx.saved_tensors, *ctx.arguments), None, None, None, None)


def _max_unpool(
    gradient: torch.Tensor, indices: torch.Tensor, axes: list[int], adaptive: bool, dtype: torch.dtype
) -> torch.Tensor:
    return kernels.unpool(gradient, indices, Windows(library.unflatten_axes(axes), adaptive), dtype)


def _fake_unpool(
    gradient: torch.Tensor, indices: torch.Tensor, axes: list[int], adaptive: bool, dtype: torch.dtype
) -> torch.Tensor:
    shape = (*indices.shape[:2], *Windows(library.unflatten_axes(axes)).input_size)
    return library.fake_volume(gradient, shape, dtype, not has_adjacent_channels(indices))


def _save_unpool_indices(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    ctx.dtype = inputs[0].dtype
    ctx.save_for_backward(inputs[1])


def _differentiate_unpool(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    (indices,) = ctx.saved_tensors
    picked = gradient.flatten(2).gather(2, indices.flatten(2).clamp_min(0).long()).view(indices.shape)
    return picked.masked_fill(indices == kernels.NO_INDEX, 0).to(ctx.dtype), None, None, None, None


pool = library.register(_max_pool, _fake_pool, _differentiate, _save_indices)
unpool = library.register(_max_unpool, _fake_unpool, _differentiate_unpool, _save_unpool_indices)
