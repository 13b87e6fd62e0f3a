"""Plain and transposed convolution.

Each of its two large gradients is a convolution again, so every order of derivative runs on kernels.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from voxboost.core import torch_versions
from voxboost.core.fusion import Epilogue, Fused, Source
from voxboost.core.geometry import Axis, Convolution, has_adjacent_channels, is_channels_last
from voxboost.cpu import convolution as kernels
from voxboost.jit import machine
from voxboost.ops import (
    combination,
    convolution_times,
    dispatch,
    handover,
    layout,
    normalization,
    recompute,
    registry,
    sums,
)
from voxboost.ops.dispatch import Declined, require, triple

_MOST_TAPS = 4096  # a tile's scratch grows with them
_PADDING_MODES = ("zeros", "reflect", "replicate", "circular")


def _stock_is_faster(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    *window: Any,
    transposed: bool = False,
    output_padding: Any = 0,
    padding_mode: str = "zeros",
    winograd: bool = True,
    sources: Sequence[Source] = (),
    leaves: bool = False,
    **_: Any,
) -> bool:
    extra = output_padding if transposed else None
    return not sources and hands_over(x, weight, winograd, leaves, (*window, extra, padding_mode))


def hands_over(x: torch.Tensor, weight: Any, winograd: bool, leaves: bool, window: tuple[Any, ...]) -> bool:
    """`window` is what `_geometry` takes after the shapes."""
    if type(weight) not in dispatch.PLAIN:
        return False
    trains = weight.requires_grad and torch.is_grad_enabled()
    return handover.applies("convolution", _compare, x, trains, winograd, leaves, weight.shape, *window)


def _compare(x: torch.Tensor, trains: bool, weight_trains: bool, winograd: bool, leaves: bool, *layer: Any) -> bool:
    geometry, channels_first = _geometry(dispatch.batched(x).shape, *layer), not is_channels_last(x)
    if weight_trains and breaks_stock(geometry.axes[0].stride, geometry.axes[0].padding):
        return False
    return convolution_times.stock_is_faster(geometry, winograd, trains or weight_trains, channels_first, leaves)


def breaks_stock(depth_stride: int, depth_padding: int) -> bool:
    """With AVX-512, oneDNN's weight gradient of such a layer can be wrong, or corrupt the heap, on a thin volume."""
    return 1 < depth_stride < depth_padding


@dispatch.operator_unless(_stock_is_faster)
def convolution(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: int,
    *,
    transposed: bool = False,
    output_padding: Any = 0,
    padding_mode: str = "zeros",
    winograd: bool = True,
    epilogue: Fused | None = None,
    sources: Sequence[Source] = (),
    spent: bool = False,
    leaves: bool = False,
) -> torch.Tensor:
    """A channels-last result. `sources`, of which `x` is the first's volume, are read in its place.

    They and an epilogue have no gradient. With `spent`, the input may be destroyed.
    `leaves` warns that the caller will give the result the layout of `x`.
    """
    volume = dispatch.batched(x)
    shape = combination.joined_shape(sources) if sources else volume.shape
    dispatch.check_tensor(weight)
    require(output_padding is not None)
    extra = output_padding if transposed else None
    geometry = _geometry(shape, weight.shape, stride, padding, dilation, groups, extra, padding_mode)
    dispatch.check_per_channel(geometry.groups * geometry.outputs, bias)
    dtype = _result_dtype(x, weight, bias, geometry)
    if not dispatch.needs_gradient(x, weight, bias):
        require(groups == 1 or not sources)
        finish = _epilogue(epilogue or Fused(), bias, geometry, dtype)
        y = kernels.convolve(sources or [Source(volume)], weight, geometry, finish, dtype, winograd, spent)
        if epilogue and epilogue.moments:
            epilogue.moments.sums = finish.moments
        return dispatch.batched_like(y, x)
    require(epilogue is None and not sources)
    if padding_mode != "zeros":
        volume, geometry = _padded(volume, geometry)
    return dispatch.batched_like(_run(volume, weight, bias, geometry, dtype, winograd), x)


def _epilogue(fused: Fused, bias: torch.Tensor | None, geometry: Convolution, dtype: torch.dtype) -> Epilogue:
    shape, moments = geometry.output_shape, None
    if (residual := fused.residual) is not None:
        dispatch.check_tensor(residual)
        if (residual.shape, residual.dtype, geometry.groups) != (shape, dtype, 1):
            raise Declined("a residual of another shape or dtype")
    if fused.moments and dtype == torch.float32 and geometry.groups == 1:  # half precision rounds after the sums
        moments = torch.zeros(shape[0], 2, shape[1], dtype=torch.float64)
    return normalization.as_epilogue(fused, bias, shape[1], dtype)._replace(residual=residual, moments=moments)


def _geometry(
    shape: Any, weight_shape: Any, stride: Any, padding: Any, dilation: Any, groups: int, extra: Any, padding_mode: str
) -> Convolution:
    """`geometry_of`, from arguments as a user gives them. `extra` is a transposed convolution's output padding."""
    require(type(groups) is int)
    padding = padding if isinstance(padding, str) else triple(padding, 0)
    extra = None if extra is None else triple(extra, 0)
    return geometry_of(
        shape, weight_shape, triple(stride, 1), padding, triple(dilation, 1), groups, extra, padding_mode
    )


@functools.lru_cache(1024)
def geometry_of(
    shape: tuple[int, ...],
    weight_shape: tuple[int, ...],
    stride: tuple[int, ...],
    padding: str | tuple[int, ...],
    dilation: tuple[int, ...],
    groups: int,
    output_padding: tuple[int, ...] | None,
    padding_mode: str,
) -> Convolution:
    require(len(weight_shape) == 5 and min(weight_shape) > 0 and padding_mode in _PADDING_MODES)
    require(groups > 0 and weight_shape[0] % groups == 0)
    outputs, inputs, *kernel = weight_shape[0] // groups, *weight_shape[1:]
    if output_padding is not None:
        inputs, outputs = outputs, inputs
        require(not isinstance(padding, str))
    require(shape[1] == groups * inputs)
    if math.prod(kernel) > _MOST_TAPS or (output_padding is not None and math.prod(stride) > _MOST_TAPS):
        raise Declined("the kernel or the stride is too large")
    axes = []
    for i, size in enumerate(shape[2:]):
        reach = dilation[i] * (kernel[i] - 1)
        if isinstance(padding, str):
            require(padding == "valid" or (padding == "same" and stride[i] == 1))
            both = reach if padding == "same" else 0
        else:
            both = 2 * padding[i]
        if output_padding is None:
            output = (size + both - reach - 1) // stride[i] + 1
        else:
            require(output_padding[i] < stride[i])
            output = (size - 1) * stride[i] - both + reach + 1 + output_padding[i]
        require(0 < output < 2**31)
        require(both - both // 2 <= {"reflect": size - 1, "circular": size}.get(padding_mode, both))
        axes.append(Axis(size, output, kernel[i], stride[i], both // 2, dilation[i]))
    return Convolution(shape[0], groups, inputs, outputs, tuple(axes), output_padding is not None, padding_mode)


def _stock_plain(x: torch.Tensor) -> torch.Tensor:
    return F.conv3d(x, x)


def _stock_transposed(x: torch.Tensor) -> torch.Tensor:
    return F.conv_transpose3d(x, x)


def _result_dtype(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, geometry: Convolution
) -> torch.dtype:
    """Under autocast the operands are read as they are, which is faster and more accurate than casting."""
    stock = _stock_transposed if geometry.transposed else _stock_plain
    dtype, *others = (dispatch.output_dtype(stock, each) for each in (x, weight, bias) if each is not None)
    require(all(other == dtype for other in others))
    if dtype == torch.bfloat16 and machine.host().has_matrix_unit and not geometry.is_depthwise:
        raise Declined("stock bfloat16 convolution uses this processor's matrix unit")
    return dtype


def _padded(x: torch.Tensor, geometry: Convolution) -> tuple[torch.Tensor, Convolution]:
    """Pads outright, so that autograd folds the margin's gradient back into the volume."""
    amounts: list[int] = []
    axes = []
    for axis in geometry.axes:
        needed = (axis.output - 1) * axis.stride + (axis.kernel - 1) * axis.dilation + 1
        after = max(needed - axis.padding - axis.input, 0)
        amounts = [axis.padding, after, *amounts]
        axes.append(axis._replace(input=axis.padding + axis.input + after, padding=0))
    return F.pad(x, amounts, geometry.padding_mode), geometry._replace(axes=tuple(axes), padding_mode="zeros")


def _flatten(geometry: Convolution) -> list[int]:
    return [*geometry[:4], int(geometry.transposed), *registry.flatten_axes(geometry.axes)]


def _unflatten(numbers: list[int]) -> Convolution:
    batch, groups, inputs, outputs, transposed, *axes = numbers
    return Convolution(batch, groups, inputs, outputs, registry.unflatten_axes(axes), bool(transposed))


def _run(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    geometry: Convolution,
    dtype: torch.dtype,
    winograd: bool,
) -> torch.Tensor:
    return convolve(x, weight, bias, _flatten(geometry), dtype, winograd)


def _convolve(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    geometry: list[int],
    dtype: torch.dtype,
    winograd: bool,
) -> torch.Tensor:
    return kernels.convolve([Source(x)], weight, _unflatten(geometry), Epilogue(shift=bias), dtype, winograd)


def _save_operands(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    x, weight, bias, geometry, _, ctx.winograd = inputs
    ctx.geometry, ctx.dtype, ctx.channels_first = _unflatten(geometry), x.dtype, not has_adjacent_channels(x)
    ctx.bias_dtype = None if bias is None else bias.dtype
    recompute.save(ctx, weight, x)


def _differentiate(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    weight, restore_input = recompute.restore(ctx)
    gradient = layout.gradient_as(gradient, channels_first=False)
    wanted, for_input, for_weight, for_bias = torch_versions.wanted_gradients(ctx), None, None, None
    if wanted[1]:  # first, so that a recomputed input is gone before the input's gradient is allocated
        for_weight = _gradient_of_weight(ctx, restore_input, gradient, weight.dtype)
    if ctx.bias_dtype is not None and wanted[2]:
        for_bias = sums.voxel_sums(gradient).sum(0).to(ctx.bias_dtype)
    if wanted[0]:
        for_input = _run(gradient, weight, None, ctx.geometry.adjoint(), ctx.dtype, ctx.winograd)
        for_input = layout.gradient_as(for_input, ctx.channels_first)
    return for_input, for_weight, for_bias, None, None, None


def _gradient_of_weight(
    ctx: Any, restore_input: Callable[[bool], Any], gradient: torch.Tensor, dtype: torch.dtype
) -> torch.Tensor:
    geometry, is_watched = ctx.geometry, torch.is_grad_enabled() or torch_versions.is_intercepted()
    x = restore_input(geometry.groups == 1 and not (geometry.transposed or is_watched) and dispatch.is_plain(gradient))
    if isinstance(x, Source):
        return kernels.weight_gradient(x, gradient, geometry, dtype, ctx.winograd)
    return weight_gradient(x, gradient, _flatten(geometry), dtype, ctx.winograd)


convolve = registry.register(
    _convolve,
    lambda x, weight, bias, geometry, dtype, winograd: registry.fake_volume(
        x, _unflatten(geometry).output_shape, dtype
    ),
    _differentiate,
    _save_operands,
)


def _weight_gradient(
    x: torch.Tensor, gradient: torch.Tensor, geometry: list[int], dtype: torch.dtype, winograd: bool
) -> torch.Tensor:
    return kernels.weight_gradient(Source(x), gradient, _unflatten(geometry), dtype, winograd)


def _save_factors(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    x, gradient, geometry, _, ctx.winograd = inputs
    ctx.geometry = _unflatten(geometry)
    ctx.save_for_backward(x, gradient)


def _differentiate_weight_gradient(ctx: Any, weight: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    (x, gradient), wanted = ctx.saved_tensors, torch_versions.wanted_gradients(ctx)
    for_input = _run(gradient, weight, None, ctx.geometry.adjoint(), x.dtype, ctx.winograd) if wanted[0] else None
    for_gradient = _run(x, weight, None, ctx.geometry, gradient.dtype, ctx.winograd) if wanted[1] else None
    return for_input, for_gradient, None, None, None


weight_gradient = registry.register(
    _weight_gradient,
    lambda x, gradient, geometry, dtype, winograd: x.new_empty(_unflatten(geometry).weight_shape, dtype=dtype),
    _differentiate_weight_gradient,
    _save_factors,
)
