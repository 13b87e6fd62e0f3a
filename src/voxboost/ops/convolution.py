"""Plain and transposed convolution."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from voxboost.core import torch_graphs, torch_versions
from voxboost.core.fusion import DEFERRED_ACTIVATIONS
from voxboost.core.geometry import Axis, Convolution, is_channels_last
from voxboost.jit import machine
from voxboost.ops import autocast, checks, combination, convolution_times, handover
from voxboost.ops.checks import Declined, Sizes, require, triple
from voxboost.ops.convolution_gradients import Gradients
from voxboost.ops.convolution_nodes import CONVOLVE, Layer
from voxboost.ops.operator import Call, Decision, How, aten, binds, operator
from voxboost.pending import borrowing, computing, history, placeholders
from voxboost.pending.kept import Kept
from voxboost.pending.lazy import Lazy
from voxboost.pending.placeholders import Shown

_GPU_PRODUCTS_PER_READ = 256  # about what tensor cores multiply while one element arrives from memory
_MOST_TAPS = 4096  # a tile's scratch grows with them
_ONEDNN_BLOCK = 16  # channels
# Outside closed code a convolution that waits needs a copy of its weights, which must be cheap beside its result.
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
    is_held = placeholders.cell_of(call.input) is not None
    return handover.applies(_compare, call.input, trains, records, is_held, how, call.weight.shape, *_window(call))


def _compare(
    x: torch.Tensor, trains: bool, weight_trains: bool, records: bool, is_held: bool, how: How, *layer: Any
) -> bool:
    geometry, channels_first = _geometry(checks.batched(x).shape, *layer), not is_channels_last(x)
    if records and breaks_stock(geometry, channels_first):
        return False
    trains = trains or weight_trains
    return convolution_times.stock_is_faster(geometry, how, trains, channels_first, is_held)


def breaks_stock(geometry: Convolution, channels_first: bool) -> bool:
    """Whether oneDNN's weight gradient can be wrong, or corrupt the heap. docs/operators.md describes both kinds."""
    depth, channels = geometry.axes[0], geometry.outputs if geometry.transposed else geometry.inputs
    is_subsampling = all(axis.kernel == 1 for axis in geometry.axes) and any(axis.stride > 1 for axis in geometry.axes)
    return 1 < depth.stride < depth.padding or (is_subsampling and not channels_first and channels < _ONEDNN_BLOCK)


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


@conv3d.node("cpu")
@conv_transpose3d.node("cpu")
def _decide(call: Call, how: How) -> Decision:
    require(call.input.dim() == 5)
    (geometry, dtype), trains = _checked(call), history.needs_gradient(*call[:3])
    layer = Layer(geometry, how.may_use_winograd, how.is_half and not trains)
    if not trains:
        return Decision(functools.partial(infer, layer, dtype), call[:3])
    is_uneven = call.padding == "same" and any(axis.dilation * (axis.kernel - 1) % 2 for axis in geometry.axes)
    return Decision(functools.partial(_train, layer, dtype, is_uneven), call[:3])


def _has_few_weights(geometry: Convolution) -> bool:
    return math.prod(geometry.weight_shape) <= max(_FEW_WEIGHTS, math.prod(geometry.output_shape) // _RESULT_TO_WEIGHTS)


def _is_costly_to_keep(x: torch.Tensor, geometry: Convolution) -> bool:
    """Whether waiting would take a copy of the user's tensor that is larger than the result."""
    is_copied = not (borrowing.loans.is_trusting or placeholders.cell_of(x)) and x.stride(1) == 1
    return is_copied and x.numel() > math.prod(geometry.output_shape)


def convolved(layer: Layer, dtype: torch.dtype, x: Lazy, weight: torch.Tensor, bias: Any, waits: bool) -> Lazy:
    inputs = x, borrowing.borrowed(weight, waits), borrowing.parameter(bias, waits)
    return Lazy(CONVOLVE, layer, inputs, layer.geometry.output_shape, dtype)


def infer(layer: Layer, dtype: torch.dtype, shown: Shown, x: torch.Tensor, weight: Any, bias: Any) -> torch.Tensor:
    waits = shown.waits and (borrowing.loans.is_trusting or _has_few_weights(layer.geometry))
    waits = waits and not _is_costly_to_keep(x, layer.geometry)
    value = convolved(layer, dtype, placeholders.value_of(x, waits), weight, bias, waits)
    if shown.waits and not waits:
        computing.compute(value)
    return history.record(value, shown)


def _train(
    layer: Layer, dtype: torch.dtype, is_uneven: bool, shown: Shown, x: torch.Tensor, weight: Any, bias: Any
) -> torch.Tensor:
    # Stock saves a copy of what autocast casts, and of an input that it pads unevenly.
    x = combination.private_copy(x) if is_uneven or x.dtype != dtype else x
    saved_weight = weight if weight.dtype == dtype else weight.clone()
    waits = shown.waits and _has_few_weights(layer.geometry) and not _is_costly_to_keep(x, layer.geometry)
    source, link = placeholders.value_of(x, waits), history.link(x)
    value = convolved(layer, dtype, source, weight, bias, waits)
    kept = Kept.of(x, link, source, in_parts=layer.geometry.groups == 1)
    if shown.waits and not waits:
        computing.compute(value)
    gradients = Gradients(layer.geometry, layer.winograd, x.dtype, None if bias is None else bias.dtype)
    backward = functools.partial(_differentiate, gradients, kept)
    operands = link, saved_weight, bias
    return history.record(value, shown, None, operands, backward, lambda _: [saved_weight, *kept.tensors()])


def _differentiate(
    gradients: Gradients, kept: Kept, gradient: torch.Tensor, saved: Sequence[Any], wanted: Sequence[bool]
) -> list[torch.Tensor | None]:
    def read(takes_sources: bool) -> Any:
        sources = kept.sources(saved[1:])
        is_cheap = all(source.activation.kind in DEFERRED_ACTIVATIONS for source in sources)
        return sources if takes_sources and is_cheap else kept.tensor(saved[1:])

    return gradients(gradient, saved[0], read, wanted)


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
