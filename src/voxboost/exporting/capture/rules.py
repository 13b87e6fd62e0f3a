"""The operators that become nodes, by aten's names and with aten's signatures."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from voxboost.core import operator_names, torch_graphs, torch_private
from voxboost.core.fusion import FROZEN, OVER_BATCH, Activation
from voxboost.core.settings import Settings
from voxboost.cpu.functions import FUNCTIONS
from voxboost.exporting.capture.primitives import EACH, JOIN, PRODUCT, REDUCE, TAKE
from voxboost.exporting.capture.tensors import Tensors, as_volume, node
from voxboost.ir.nodes import Node
from voxboost.ops import convolution, images, resampling, windows
from voxboost.ops.activations import ACTIVATE
from voxboost.ops.checks import Declined
from voxboost.ops.combination import ADD, CAT, MOST_JOINED, PAD
from voxboost.ops.convolution_nodes import CONVOLVE, Layer
from voxboost.ops.elementwise import MAP, ElementFunction
from voxboost.ops.max_pooling import POOL
from voxboost.ops.norms import FROZEN_STATISTICS, NORMALIZE, STATISTICS, Frozen, Norm
from voxboost.ops.softmax import SOFTMAX

THRESHOLDS = "gt", "ge", "lt", "le"
_LEAST_THRESHOLD = 1e-3
_LEAST_FORMULA_CHANNELS = 4  # fewer would leave most of a vector idle


class Step(NamedTuple):
    """A call that stock has just run."""

    tensors: Tensors
    settings: Settings
    result: torch.Tensor  # the first, if it has several

    @property
    def volume_shape(self) -> tuple[int, ...]:
        return as_volume(self.result.shape)


Rule = Callable[..., Node]  # takes a `Step` and the call's arguments. It raises `Declined` with the form that it lacks.
RULES: dict[str, Rule] = {}


def _rule(*names: str, **bound: Any) -> Callable[[Rule], Rule]:
    """A name with braces stands for three ranks, and its rule is also given the rank of the batch."""

    def enter(rule: Rule) -> Rule:
        for name in names:
            for axes in (1, 2, 3) if "{}" in name else (None,):
                fixed = {**bound, "rank": axes + 2} if axes else bound
                RULES[name.format(axes)] = functools.partial(rule, **fixed)
        return rule

    return enter


def _spread(values: Any, rank: int, unit: Any) -> tuple[Any, ...]:
    """For the three axes of a volume."""
    values = list(values) if isinstance(values, (list, tuple)) else [values]
    values *= (rank - 2) // len(values)
    return tuple(values) if rank == 5 else images.spread(values, rank, unit)


def _lifted(x: torch.Tensor, rank: int) -> torch.Tensor:
    """Of which only the shape counts."""
    if x.dim() != rank:
        raise Declined("on an input without a batch axis")
    return torch.empty(as_volume(x.shape), device="meta")


@_rule("convolution", torch_private.CONVOLUTION)
def _convolution(
    step: Step, x: Any, weight: Any, bias: Any, stride: Any, padding: Any, dilation: Any, *rest: Any
) -> Node:
    (transposed, extra, groups), rank = rest[:3], weight.dim()
    padding = padding if isinstance(padding, str) else _spread(padding, rank, 0)
    operands = _lifted(x, rank), _lifted(weight, rank), None, _spread(stride, rank, 1), padding
    dilation = _spread(dilation, rank, 1)
    if transposed:
        call = convolution.conv_transpose3d.bind(*operands, _spread(extra, rank, 0), groups, dilation)
    else:
        call = convolution.conv3d.bind(*operands, dilation, groups)
    layer = Layer(convolution.geometry_for(call), step.settings.winograd, step.settings.precision == "half")
    inputs = step.tensors.volume(x), step.tensors.value(weight), step.tensors.if_given(bias)
    return node(CONVOLVE, layer, inputs, step.volume_shape)


@_rule("conv{}d")
def _plain_convolution(
    step: Step, x: Any, weight: Any, bias: Any = None, stride: Any = 1, padding: Any = 0, *rest: Any, rank: int
) -> Node:
    """Decomposing it would lose "same" padding."""
    dilation, groups = (*rest, 1, 1)[:2]
    return _convolution(step, x, weight, bias, stride, padding, dilation, False, 0, groups)


def _norm(step: Step, x: Any, weight: Any, bias: Any, norm: Norm, running: Sequence[Any] = ()) -> Node:
    volume, shape, if_given = step.tensors.volume(x), (len(x), 2, x.shape[1]), step.tensors.if_given
    if norm.groups == FROZEN:
        known = Node(FROZEN_STATISTICS, tuple(map(if_given, running)), Frozen("norm", len(x)), shape, torch.float64, 0)
    else:
        known = Node(STATISTICS, (volume,), norm, shape, torch.float64, 0)
    return node(NORMALIZE, norm, [volume, known, if_given(weight), if_given(bias), None], volume.shape)


@_rule("batch_norm", "native_batch_norm", is_over_batch=True)
@_rule("instance_norm", is_over_batch=False)
def _channel_norm(step: Step, x: Any, weight: Any, bias: Any, *rest: Any, is_over_batch: bool) -> Node:
    mean, variance, measures, _, eps = rest[:5]
    groups = FROZEN if not measures else OVER_BATCH if is_over_batch else x.shape[1]
    return _norm(step, x, weight, bias, Norm("norm", groups, eps), (mean, variance))


@_rule(torch_private.FROZEN_BATCH_NORM)
def _frozen_norm(step: Step, x: Any, weight: Any, bias: Any, mean: Any, variance: Any, _: float, eps: float) -> Node:
    return _norm(step, x, weight, bias, Norm("norm", FROZEN, eps), (mean, variance))


@_rule("group_norm")
def _group_norm(
    step: Step, x: Any, groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any
) -> Node:
    return _norm(step, x, weight, bias, Norm("norm", groups, eps))


@_rule("native_group_norm")
def _native_group_norm(step: Step, x: Any, weight: Any, bias: Any, *rest: Any) -> Node:
    *_, groups, eps = rest
    return _group_norm(step, x, groups, weight, bias, eps)


def _activation(step: Step, x: Any, kind: str, alpha: float = 0.0) -> Node:
    if step.tensors.is_volume(x):
        return node(ACTIVATE, Activation(kind, float(alpha)), [step.tensors.volume(x), None], step.volume_shape)
    return _each(step, x, alpha, name=kind)


RULES["relu"] = lambda step, x: _activation(step, x, "relu")
RULES["silu"] = lambda step, x: _activation(step, x, "silu")
RULES["leaky_relu"] = lambda step, x, slope=0.01: _activation(step, x, "leaky_relu", slope)
RULES["elu"] = lambda step, x, alpha=1.0, *_: _activation(step, x, "elu", alpha)  # one with scales is decomposed


@_rule("gelu")
def _gelu(step: Step, x: Any, approximate: str = "none") -> Node:
    return _activation(step, x, "gelu_tanh" if approximate == "tanh" else "gelu")


@_rule("prelu")
def _prelu(step: Step, x: Any, slopes: Any) -> Node:
    inputs = step.tensors.volume(x), step.tensors.value(slopes, [slopes.numel()])
    return node(ACTIVATE, Activation("prelu"), inputs, step.volume_shape)


def _each(step: Step, *operands: Any, name: str) -> Node:
    return node(EACH, name, list(map(step.tensors.value, operands)), step.result.shape)


def _function(step: Step, *operands: Any, name: str) -> Node:
    """As part of a formula, if it follows a kernel for volumes."""
    tensors, rank = step.tensors, step.result.dim()
    if not any(tensors.is_volume(each) and each.dim() == rank for each in operands):
        return _each(step, *operands, name=name)
    batch, channels, *size = whole = step.volume_shape
    if name == "add" and all(getattr(each, "shape", None) == step.result.shape for each in operands):
        return node(ADD, None, list(map(tensors.volume, operands)), whole)
    if channels < _LEAST_FORMULA_CHANNELS or math.prod(size) == 1:
        return _each(step, *operands, name=name)
    inputs, are_constants = [], []  # a formula's constants have one value for each sample and channel
    for each in operands:
        own = getattr(each, "shape", ())
        shape = as_volume((*[1] * (rank - len(own)), *own))
        are_constants.append(math.prod(shape[2:]) == 1)
        if not are_constants[-1] and (len(own), shape[0], *shape[2:]) != (rank, batch, *size):
            return _each(step, *operands, name=name)
        inputs.append(tensors.value(each, shape) if are_constants[-1] else tensors.volume(each))
    return node(MAP, ElementFunction(name, tuple(are_constants)), inputs, whole)


def _threshold(step: Step, x: Any, limit: Any, *, name: str) -> Node:
    """Winograd's rounding would tell equal values apart, and so their difference from zero."""
    is_number = not step.tensors.is_traced(limit) and torch.as_tensor(limit).numel() == 1
    if not is_number or abs(limit) < _LEAST_THRESHOLD:
        raise Declined("against zero or another tensor")
    return _each(step, x, limit, name=name)


for _name in FUNCTIONS:
    _rule(_name, name=_name)(_threshold if _name in THRESHOLDS else _function)


@_rule("clone")
def _clone(step: Step, x: Any, **_: Any) -> Node:
    """A node never changes, so a copy is the same one."""
    return step.tensors.whole(x) or step.tensors.value(x)


@_rule("cat")
def _cat(step: Step, parts: Sequence[torch.Tensor], dim: int = 0) -> Node:
    tensors, axis = step.tensors, dim % step.result.dim()
    parts = [each for each in parts if each.numel()]
    if axis == 1 and 1 < len(parts) <= MOST_JOINED and any(map(tensors.is_volume, parts)):
        return node(CAT, None, list(map(tensors.volume, parts)), step.volume_shape)
    return node(JOIN, axis, list(map(tensors.value, parts)), step.result.shape)


@_rule("index_select")
def _take(step: Step, x: Any, dim: int, indices: torch.Tensor) -> Node:
    if step.tensors.is_traced(indices) or not x.dim():
        raise Declined("with indices that depend on the input")
    return node(TAKE, (dim % x.dim(), tuple(indices.flatten().tolist())), [step.tensors.value(x)], step.result.shape)


@_rule("pad")
def _pad(step: Step, x: Any, amounts: Sequence[int], mode: str = "constant", value: Any = None) -> Node:
    """Of the spatial axes, by zeros or by the tensor's own values. A convolution that follows takes it over."""
    if not any(amounts):
        return _clone(step, x)
    six = (*amounts, 0, 0, 0, 0)[:6]
    lifted = six if x.dim() == 5 else (*six[:2], 0, 0, *six[2:4])  # an image's height is the depth
    return node(PAD, (lifted, mode), [step.tensors.volume(x)], step.volume_shape)


@_rule("softmax", torch_private.SOFTMAX)
def _softmax(step: Step, x: Any, *_: Any) -> Node:
    """Over the channels."""
    return node(SOFTMAX, None, [step.tensors.volume(x)], step.volume_shape)


@_rule("sum", name="add")
@_rule("amax", "max", name="maximum")
@_rule("amin", "min", name="minimum")
def _reduce(step: Step, x: Any, dim: Any = None, keepdim: bool = False, *, name: str, dtype: Any = None) -> Node:
    """Its shape has the reduced axes in any case, since those of size 1 do not count."""
    x = x if x.dim() else x[None]
    axes = tuple(sorted(axis % x.dim() for axis in ([dim] if isinstance(dim, int) else dim or range(x.dim()))))
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    return node(REDUCE, (name, axes), [step.tensors.value(x)], shape)


@_rule("bmm")
def _product(step: Step, left: Any, right: Any) -> Node:
    return node(PRODUCT, None, list(map(step.tensors.value, (left, right))), step.result.shape)


def _window(rank: int, kernel: Any, stride: Any, padding: Any) -> tuple[Any, Any, Any]:
    return _spread(kernel, rank, 1), _spread(stride or kernel, rank, 1), _spread(padding, rank, 0)


@_rule("max_pool{}d", "max_pool{}d_with_indices")
def _max_pool(
    step: Step,
    x: Any,
    kernel: Any,
    stride: Any = (),
    padding: Any = 0,
    dilation: Any = 1,
    ceil: Any = False,
    *,
    rank: int,
) -> Node:
    where = windows.sliding(_lifted(x, rank), *_window(rank, kernel, stride, padding), _spread(dilation, rank, 1), ceil)
    return node(POOL, where, [step.tensors.volume(x)], step.volume_shape)


@_rule("adaptive_max_pool{}d")
def _adaptive_max_pool(step: Step, x: Any, size: Any, *, rank: int) -> Node:
    where = windows.adaptive(_lifted(x, rank), step.volume_shape[2:])
    return node(POOL, where, [step.tensors.volume(x)], step.volume_shape)


def _resample(step: Step, x: Any, request: resampling.Request) -> Node:
    attributes = resampling.Resampling(request.method, request)
    return node(resampling.RESAMPLE, attributes, [step.tensors.volume(x)], step.volume_shape)


@_rule("avg_pool{}d")
def _average(step: Step, x: Any, kernel: Any, stride: Any = (), padding: Any = 0, *rest: Any, rank: int) -> Node:
    call = resampling.avg_pool3d.bind(_lifted(x, rank), *_window(rank, kernel, stride, padding), *rest)
    where = windows.sliding(call.input, call.kernel_size, call.stride, call.padding, 1, call.ceil_mode)
    request = resampling.Request("average", where, call.count_include_pad, (call.divisor_override or 0,))
    return _resample(step, x, request)


@_rule("adaptive_avg_pool{}d")
def _adaptive_average(step: Step, x: Any, size: Any, *, rank: int) -> Node:
    return _resample(step, x, resampling.Request("area", windows.adaptive(_lifted(x, rank), step.volume_shape[2:])))


_NEAREST_EXACT = {axes: operator_names.of_function(each) for axes, each in torch_graphs.NEAREST_EXACT.items()}


@_rule("upsample_nearest{}d", mode="nearest")
@_rule(*filter(None, _NEAREST_EXACT.values()), mode="nearest-exact")
@_rule("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d", mode="trilinear")
def _upsample(step: Step, x: Any, size: Any, *rest: Any, mode: str, rank: int = 0) -> Node:
    """One overload takes a list of scales in place of the size. The other may take a scale for each axis beside it."""
    align_corners, scales = (rest[0], rest[1:]) if mode == "trilinear" else (None, rest)
    scales = scales[0] if scales and not isinstance(scales[0], float) else scales
    rank, sizes = x.dim(), step.volume_shape[2:]
    given = (None, _spread(scales, rank, 1)) if scales and all(scales) and len(scales) == rank - 2 else (sizes, None)
    call = resampling.interpolate.bind(_lifted(x, rank), *given, mode, align_corners)
    request = resampling.request_of(call)
    if tuple(request.where.output_size) != sizes or not resampling.ignores_layout(call):
        raise Declined("with a scale that barely changes the size, for which PyTorch's own layouts disagree")
    return _resample(step, x, request)
