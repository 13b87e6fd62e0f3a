"""ONNX's operators as torch's. Each takes a node's inputs in order, and its attributes by name."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from voxboost.integrations.onnx import resizing, shapes, windows
from voxboost.integrations.onnx.shapes import numbers

Operator = Callable[..., Any]
OLDEST_OPSET = 7  # before it, operators broadcast by rules of their own
DTYPES = {  # by ONNX's numbers for them
    **{1: torch.float32, 2: torch.uint8, 3: torch.int8, 5: torch.int16, 6: torch.int32, 7: torch.int64},
    **{9: torch.bool, 10: torch.float16, 11: torch.float64, 16: torch.bfloat16},
}


def dtype_of(number: int) -> torch.dtype:
    if number not in DTYPES:
        raise ValueError(f"the data type with ONNX's number {number} is not supported")
    return DTYPES[number]


def _of_one(function: Callable[[Tensor], Any]) -> Operator:
    """With a signature, so that an attribute that it would not follow is refused."""
    return lambda x: function(x)


def _of_two(function: Callable[[Tensor, Tensor], Tensor]) -> Operator:
    return lambda a, b: function(a, b)


def _of_many(function: Callable[[Tensor, Tensor], Tensor]) -> Operator:
    return lambda *operands: functools.reduce(function, operands)


def _reduction(reduce: Callable[[Tensor, list[int]], Tensor]) -> Operator:
    """`reduce` keeps the axes."""

    def operator(x: Tensor, axes: Any = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Tensor:
        if not numbers(axes) and noop_with_empty_axes:
            return reduce(x[None], [0])[0].to(x.dtype)
        axes = numbers(axes) or list(range(x.dim()))
        y = reduce(x, axes).to(x.dtype)
        return y if keepdims else y.squeeze(axes)

    return operator


def _product(x: Tensor, axes: list[int]) -> Tensor:
    return functools.reduce(lambda rest, axis: rest.prod(axis, keepdim=True), axes, x)


def _mean(x: Tensor, axes: list[int]) -> Tensor:
    return x.mean(axes, keepdim=True) if x.is_floating_point() else x.double().mean(axes, keepdim=True)


def _argmax(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
    if select_last_index:
        return x.shape[axis] - 1 - x.flip(axis).argmax(axis, bool(keepdims))
    return x.argmax(axis, bool(keepdims))


def _over_trailing_axes(function: Callable[[Tensor, int], Tensor]) -> Operator:
    """A softmax before opset 13."""

    def operator(x: Tensor, *, axis: int = 1) -> Tensor:
        return function(x, -1) if axis % x.dim() == x.dim() - 1 else function(x.flatten(axis), -1).view(x.shape)

    return operator


def _prelu(x: Tensor, slope: Tensor) -> Tensor:
    aligned = [1] * (x.dim() - slope.dim()) + list(slope.shape)
    if slope.numel() == 1 or (x.dim() > 1 and aligned[1] == slope.numel()):
        return F.prelu(x, slope.reshape(-1))
    return x.relu() - (-x).relu() * slope


def _clip(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    low, high = (each.item() if isinstance(each, Tensor) else each for each in (min, max))
    return x if low is None and high is None else x.clamp(low, high)


def _power(x: Tensor, exponent: Tensor) -> Tensor:
    is_number = exponent.numel() == 1 and exponent.dim() <= x.dim()
    return torch.pow(x, exponent.item() if is_number else exponent).to(x.dtype)


def _dropout(x: Tensor, ratio: Any = None, training_mode: Any = False, *, seed: int = 0) -> Tensor:
    if training_mode:
        raise ValueError("it was exported in training mode: call .eval() first")
    return x


def _batch_norm(
    x: Tensor,
    *parameters: Tensor,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> Tensor:
    if training_mode or not spatial:
        raise ValueError("it was exported in training mode, or has statistics for each voxel")
    weight, bias, mean, variance = parameters
    return F.batch_norm(x, mean, variance, weight, bias, eps=epsilon)


def _instance_norm(x: Tensor, weight: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    if math.prod(x.shape[2:]) == 1:  # which torch's instance norm refuses
        return x * 0 + bias.view(-1, *[1] * (x.dim() - 2))
    return F.instance_norm(x, weight=weight, bias=bias, eps=epsilon)


def _group_norm(
    x: Tensor, weight: Tensor, bias: Tensor, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    """Before opset 21, there is a weight for each group."""
    weight, bias = (each.repeat_interleave(x.shape[1] // len(each)) for each in (weight, bias))
    return F.group_norm(x, num_groups, weight, bias, epsilon)


def _layer_norm(
    x: Tensor, weight: Tensor, bias: Any = None, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    shape = x.shape[axis:]
    return F.layer_norm(x, shape, weight.expand(shape), None if bias is None else bias.expand(shape), epsilon)


def _gemm(
    a: Tensor, b: Tensor, c: Any = None, *, alpha: float = 1.0, beta: float = 1.0, transA: int = 0, transB: int = 0
) -> Tensor:
    y = F.linear(a.t() if transA else a, b if transB else b.t())
    y = y if alpha == 1 else y * alpha
    return y if c is None else y + (c if beta == 1 else c * beta)


def _filled(shape: Tensor, *, value: Tensor | None = None) -> Tensor:
    return (torch.zeros((), dtype=torch.float32) if value is None else value.reshape(())).expand(numbers(shape))


_CURRENT: dict[str, Operator] = {
    "Abs": _of_one(torch.abs),
    "Add": _of_two(torch.add),
    "And": _of_two(torch.logical_and),
    "ArgMax": _argmax,
    "AveragePool": windows.average_pool,
    "BatchNormalization": _batch_norm,
    "Cast": lambda x, *, to, saturate=1, round_mode="up": x.to(dtype_of(to)),
    "CastLike": lambda x, like, *, saturate=1, round_mode="up": x.to(like.dtype),
    "Ceil": _of_one(torch.ceil),
    "Celu": lambda x, *, alpha=1.0: F.celu(x, alpha),
    "Clip": _clip,
    "Concat": lambda *parts, axis: torch.cat(parts, axis),
    "ConstantOfShape": _filled,
    "Conv": windows.convolve,
    "ConvTranspose": windows.convolve_transposed,
    "DepthToSpace": shapes.depth_to_space,
    "Div": lambda a, b: a / b if a.is_floating_point() else a.div(b, rounding_mode="trunc"),
    "Dropout": _dropout,
    "Einsum": lambda *operands, equation: torch.einsum(equation, *operands),
    "Elu": lambda x, *, alpha=1.0: F.elu(x, alpha),
    "Equal": _of_two(torch.eq),
    "Erf": _of_one(torch.erf),
    "Exp": _of_one(torch.exp),
    "Expand": shapes.expand,
    "Flatten": shapes.flatten,
    "Floor": _of_one(torch.floor),
    "Gather": shapes.gather,
    "GatherElements": shapes.gather_elements,
    "GatherND": shapes.gather_points,
    "Gelu": lambda x, *, approximate="none": F.gelu(x, approximate=approximate),
    "Gemm": _gemm,
    "GlobalAveragePool": lambda x: x.mean(list(range(2, x.dim())), keepdim=True),
    "GlobalMaxPool": lambda x: x.amax(list(range(2, x.dim())), keepdim=True),
    "Greater": _of_two(torch.gt),
    "GreaterOrEqual": _of_two(torch.ge),
    "GroupNormalization": _group_norm,
    "HardSigmoid": lambda x, *, alpha=0.2, beta=0.5: (x * alpha + beta).clamp(0, 1),
    "HardSwish": _of_one(F.hardswish),
    "Identity": lambda x: x,
    "InstanceNormalization": _instance_norm,
    "LayerNormalization": _layer_norm,
    "LeakyRelu": lambda x, *, alpha=0.01: F.leaky_relu(x, alpha),
    "Less": _of_two(torch.lt),
    "LessOrEqual": _of_two(torch.le),
    "Log": _of_one(torch.log),
    "LogSoftmax": lambda x, *, axis=-1: x.log_softmax(axis),
    "MatMul": lambda a, b: F.linear(a, b.T) if b.dim() == 2 else a @ b,
    "Max": _of_many(torch.maximum),
    "MaxPool": windows.max_pool,
    "Min": _of_many(torch.minimum),
    "Mish": _of_one(F.mish),
    "Mod": lambda a, b, *, fmod=0: a.fmod(b) if fmod else a.remainder(b),
    "Mul": _of_two(torch.mul),
    "Neg": _of_one(torch.neg),
    "Not": _of_one(torch.logical_not),
    "Or": _of_two(torch.logical_or),
    "Pad": shapes.pad,
    "Pow": _power,
    "PRelu": _prelu,
    "Range": lambda start, limit, delta: torch.arange(start.item(), limit.item(), delta.item(), dtype=start.dtype),
    "Reciprocal": _of_one(torch.reciprocal),
    "ReduceL2": _reduction(lambda x, axes: x.square().sum(axes, keepdim=True).sqrt()),
    "ReduceMax": _reduction(lambda x, axes: x.amax(axes, keepdim=True)),
    "ReduceMean": _reduction(_mean),
    "ReduceMin": _reduction(lambda x, axes: x.amin(axes, keepdim=True)),
    "ReduceProd": _reduction(_product),
    "ReduceSum": _reduction(lambda x, axes: x.sum(axes, keepdim=True)),
    "Relu": _of_one(F.relu),
    "Reshape": lambda x, shape, *, allowzero=0: x.reshape(shapes.reshaped(x, shape, allowzero)),
    "Resize": resizing.resize,
    "ScatterElements": shapes.scatter_elements,
    "ScatterND": shapes.scatter,
    "Selu": lambda x, *, alpha=1.6732632423543772, gamma=1.0507009873554805: F.elu(x, alpha) * gamma,
    "Shape": lambda x, *, start=0, end=None: torch.tensor(x.shape[start:end], dtype=torch.int64, device="cpu"),
    "Sigmoid": _of_one(torch.sigmoid),
    "Size": lambda x: torch.tensor(x.numel(), device="cpu"),
    "Slice": shapes.slice_of,
    "Softmax": lambda x, *, axis=-1: x.softmax(axis),
    "Softplus": _of_one(F.softplus),
    "Split": shapes.split,
    "Sqrt": _of_one(torch.sqrt),
    "Squeeze": lambda x, axes=None: x.squeeze() if axes is None else x.squeeze(numbers(axes)),
    "Sub": _of_two(torch.sub),
    "Sum": _of_many(torch.add),
    "Swish": lambda x, *, alpha=1.0: F.silu(x) if alpha == 1 else x * (x * alpha).sigmoid(),
    "Tanh": _of_one(torch.tanh),
    "Tile": lambda x, repeats: x.repeat(numbers(repeats)),
    "Transpose": lambda x, *, perm=None: x.permute(perm or list(reversed(range(x.dim())))),
    "Unsqueeze": shapes.unsqueeze,
    "Upsample": resizing.upsample,
    "Where": lambda condition, a, b: torch.where(condition.to(a.device), a, b),
}
# The opset in which an operator's meaning changed, and what it meant before.
_EARLIER: dict[str, tuple[int, Operator]] = {
    "LogSoftmax": (13, _over_trailing_axes(torch.log_softmax)),
    "Softmax": (13, _over_trailing_axes(torch.softmax)),
    "Resize": (11, resizing.upsample),
}
NAMES = sorted([*_CURRENT, "Constant", "If"])


def named(name: str, opset: int) -> Operator:
    changed, earlier = _EARLIER.get(name, (0, None))
    return earlier if earlier and opset < changed else _CURRENT[name]
