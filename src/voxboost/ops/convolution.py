"""Plain and transposed convolution."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from voxboost.core import torch_graphs, torch_versions
from voxboost.core.fusion import DEFERRED_ACTIVATIONS, Epilogue, Source
from voxboost.core.geometry import Axis, Convolution, is_channels_last
from voxboost.cpu import convolution as kernels
from voxboost.jit import machine
from voxboost.ops import autocast, checks, combination, convolution_times, handover
from voxboost.ops.checks import Declined, Sizes, require, triple
from voxboost.ops.convolution_gradients import Gradients, convolve_as
from voxboost.ops.operator import Call, How, aten, binds, operator
from voxboost.pending import fusion, history, placeholders, ranks
from voxboost.pending.values import Convolve, Pad, Value, snapshot

_GPU_PRODUCTS_PER_READ = 256  # about what tensor cores multiply while one element arrives from memory
_MOST_TAPS = 4096  # a tile's scratch grows with them
# A convolution that waits needs a copy of its weights, so it waits only if that is cheap beside its result.
_FEW_WEIGHTS, _RESULT_TO_WEIGHTS = 1 << 15, 4


def _window(call: Call) -> tuple[Any, ...]:
    """The stride, padding, dilation and groups, and a transposed convolution's output padding or else None."""
    is_transposed = call.operator is conv_transpose3d
    require(not is_transposed or call.output_padding is not None)
    return call.stride, call.padding, call.dilation, call.groups, call.output_padding if is_transposed else None


def geometry_for(call: Call) -> Convolution:
    return _geometry(
        (*call.input.shape,) if call.input.dim() == 5 else (1, *call.input.shape), call.weight.shape, *_window(call)
    )


def _stock_is_faster(call: Call, how: How) -> bool:
    if not isinstance(call.weight, torch.Tensor):
        return False
    records = torch.is_grad_enabled()
    trains = records and call.weight.requires_grad
    return handover.applies(_compare, call.input, trains, records, how, call.weight.shape, *_window(call))


def _compare(x: torch.Tensor, trains: bool, weight_trains: bool, records: bool, how: How, *layer: Any) -> bool:
    geometry, channels_first = _geometry(checks.batched(x).shape, *layer), not is_channels_last(x)
    if records and breaks_stock(geometry.axes[0].stride, geometry.axes[0].padding):
        return False
    trains = trains or weight_trains
    return convolution_times.stock_is_faster(geometry, how.winograd, trains, channels_first, how.leaves)


def breaks_stock(depth_stride: int, depth_padding: int) -> bool:
    """With AVX-512, oneDNN's weight gradient of such a layer can be wrong, or corrupt the heap, on a thin volume."""
    return 1 < depth_stride < depth_padding


def _gives_channels_last(call: Call) -> bool:
    x, weight = call.input, call.weight
    if not (torch_versions.suggests_channels_last(x) or torch_versions.suggests_channels_last(weight)):
        return False
    stride, padding, dilation, groups, extra = _window(call)
    padding = [axis.padding for axis in geometry_for(call).axes] if isinstance(padding, str) else padding
    window = triple(stride, 1), triple(padding, 0), triple(dilation, 1), extra is not None, triple(extra or 0, 0)
    return torch_versions.convolves_to_channels_last(x, weight, *window, int(groups))


def _products(call: Call, result: torch.Tensor) -> int:
    volume = call.input if call.operator is conv_transpose3d else result
    return volume.numel() // max(volume.shape[-4], 1) * call.weight.numel()


def _gpu_work(call: Call) -> float:
    x, weight = call.input, call.weight
    weights = weight.numel() if isinstance(weight, torch.Tensor) else 0
    return x.numel() * (1 + weights / x.shape[-4] / _GPU_PRODUCTS_PER_READ)


_RULES: dict[str, Any] = {
    "gpu_work": _gpu_work,
    "layout": _gives_channels_last,
    "cost": _stock_is_faster,
    "products": _products,
    "ranks": (4, 5),
    "prefers_channels_last": True,
}


@operator("convolution", F.conv3d, aten.conv3d.default, aten.conv3d.padding, **_RULES)
def conv3d(
    input: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> torch.Tensor:
    return F.conv3d(input, weight, bias, stride, padding, dilation, groups)


@operator("convolution", F.conv_transpose3d, aten.conv_transpose3d.input, **_RULES)
def conv_transpose3d(
    input: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> torch.Tensor:
    return F.conv_transpose3d(input, weight, bias, stride, padding, output_padding, groups, dilation)


@binds(torch.convolution, aten.convolution.default, *torch_graphs.CONVOLUTIONS)
def _of_any_rank(
    x: torch.Tensor, weight: torch.Tensor, bias: Any, stride: Any, padding: Any, dilation: Any, *rest: Any
) -> Call | None:
    if weight.dim() != 5 or len(rest) < 3:
        return None
    transposed, output_padding, groups = rest[:3]
    if transposed:
        return conv_transpose3d.bind(x, weight, bias, stride, padding, output_padding, groups, dilation)
    return conv3d.bind(x, weight, bias, stride, padding, dilation, groups)


def _checked(call: Call) -> tuple[Convolution, torch.dtype]:
    checks.check_tensor(call.weight)
    geometry = geometry_for(call)
    checks.check_per_channel(geometry.groups * geometry.outputs, call.bias)
    return geometry, _result_dtype(call.input, call.weight, call.bias, geometry)


@conv3d.kernel("cpu")
@conv_transpose3d.kernel("cpu")
def _convolve(call: Call, how: How) -> torch.Tensor:
    (geometry, dtype), (x, weight, bias) = _checked(call), call[:3]
    if history.needs_gradient(x, weight, bias):
        x, weight = _as_stock_saves(call, geometry, dtype)
        y = convolve_as(checks.batched(x), weight, bias, geometry, dtype, how.may_use_winograd)
    else:
        y = kernels.convolve(
            [Source(checks.batched(x))],
            weight,
            geometry,
            Epilogue(shift=bias),
            dtype,
            how.may_use_winograd,
            half=how.is_half,
        )
    return checks.batched_like(y, x)


@conv3d.role("cpu")
@conv_transpose3d.role("cpu")
def _convolve_later(call: Call, how: How) -> torch.Tensor:
    require(call.input.dim() == 5)
    (geometry, dtype), (x, weight, bias) = _checked(call), call[:3]
    channels_first, trains = not _gives_channels_last(call), history.needs_gradient(x, weight, bias)
    if trains:
        x, saved_weight = _as_stock_saves(call, geometry, dtype)
    source = placeholders.value_of(x)
    if not trains:
        source, geometry = _with_its_padding(source, geometry)
    can_wait = weight.numel() <= max(_FEW_WEIGHTS, math.prod(geometry.output_shape) // _RESULT_TO_WEIGHTS)
    recipe = Convolve(
        snapshot(weight) if can_wait else weight.detach(),
        snapshot(bias),
        geometry,
        how.may_use_winograd,
        how.is_half and not trains,
    )
    value = Value(geometry.output_shape, dtype, x.device, recipe, [source])
    if trains:
        link = history.link(x)
        kept = history.Kept.of(x, link, fusion.convolution_readings(source, geometry.groups, any_activation=True))
        gradients = Gradients(geometry, how.may_use_winograd, x.dtype, None if bias is None else bias.dtype)
        backward = functools.partial(_differentiate, gradients, kept)
        y = history.record(
            value, channels_first, None, (link, saved_weight, bias), backward, lambda _: [saved_weight, *kept.tensors()]
        )
    else:
        y = history.record(value, channels_first)
    if not can_wait:
        fusion.compute(value)
    return y


def _as_stock_saves(call: Call, geometry: Convolution, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    """The input and the weight. Stock saves a copy of what autocast casts, and of an input that it pads unevenly."""
    x, weight = call.input, ranks.original(call.weight)
    is_uneven = call.padding == "same" and any(axis.dilation * (axis.kernel - 1) % 2 for axis in geometry.axes)
    return (
        combination.private_copy(x) if is_uneven or x.dtype != dtype else x,
        weight if weight.dtype == dtype else weight.clone(),
    )


def _differentiate(
    gradients: Gradients, kept: history.Kept, gradient: torch.Tensor, saved: Sequence[Any], wanted: Sequence[bool]
) -> list[torch.Tensor | None]:
    def read(takes_sources: bool) -> Any:
        sources = kept.sources(saved[1:])
        is_cheap = all(source.activation.kind in DEFERRED_ACTIVATIONS for source in sources)
        return sources if takes_sources and is_cheap else kept.tensor(saved[1:])

    return gradients(gradient, saved[0], read, wanted)


def _with_its_padding(x: Value, geometry: Convolution) -> tuple[Value, Convolution]:
    """A convolution that does not pad takes over a padding of its input."""
    if not (isinstance(x.recipe, Pad) and geometry.is_unpadded):
        return x, geometry
    (source,), mode = x.inputs, "zeros" if x.recipe.mode == "constant" else x.recipe.mode
    return source, geometry.padded(source.shape[2:], x.recipe.amounts[4::-2], mode)


def _geometry(
    shape: Any, weight_shape: Any, stride: Any, padding: Any, dilation: Any, groups: int, extra: Any
) -> Convolution:
    """From arguments as a user gives them."""
    padding = padding if isinstance(padding, str) else triple(padding, 0)
    extra = None if extra is None else triple(extra, 0)
    window = triple(stride, 1), padding, triple(dilation, 1), checks.whole(groups, 1), extra
    return _geometry_of(tuple(shape), tuple(weight_shape), *window)


@functools.lru_cache(1024)
def _geometry_of(
    shape: tuple[int, ...],
    weight_shape: tuple[int, ...],
    stride: tuple[int, ...],
    padding: str | tuple[int, ...],
    dilation: tuple[int, ...],
    groups: int,
    output_padding: tuple[int, ...] | None,
) -> Convolution:
    require(len(weight_shape) == 5 and min(weight_shape) > 0)
    require(weight_shape[0] % groups == 0)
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
        axes.append(Axis(size, output, kernel[i], stride[i], both // 2, dilation[i]))
    return Convolution(shape[0], groups, inputs, outputs, tuple(axes), output_padding is not None)


def _stock_plain(x: torch.Tensor) -> torch.Tensor:
    return F.conv3d(x, x)


def _stock_transposed(x: torch.Tensor) -> torch.Tensor:
    return F.conv_transpose3d(x, x)


def _result_dtype(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, geometry: Convolution
) -> torch.dtype:
    """Under autocast the operands are read as they are, which is faster and more accurate than casting."""
    stock = _stock_transposed if geometry.transposed else _stock_plain
    dtype, *others = (autocast.output_dtype(stock, each) for each in (x, weight, bias) if each is not None)
    require(all(other == dtype for other in others))
    if dtype == torch.bfloat16 and machine.host().has_matrix_unit and not geometry.is_depthwise:
        raise Declined("stock bfloat16 convolution uses this processor's matrix unit")
    return dtype
