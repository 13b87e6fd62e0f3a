"""Which calls would give another answer if rounding told equal values apart."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from voxboost.core import torch_versions
from voxboost.cpu.convolution import is_learned
from voxboost.eager import lineage
from voxboost.eager.lineage import Operand, Step
from voxboost.pending import placeholders

_EQUALITIES = {"eq", "ne", "not_equal", "equal"}
_ORDERS = {"lt", "le", "gt", "ge", "less", "less_equal", "greater", "greater_equal"}
_EXTREMES = {"argmax", "argmin"}
_SORTS = {"sort", "argsort"}  # unless they are stable, these and `topk` promise no order among equal values
_COUNTS = {"unique", "unique_consecutive"}
_DIVISIONS = {"div", "divide", "true_divide", "floor_divide"}
# These jump or have a pole at zero, which is what equal values give when one is taken from the other.
_SINGULAR = {
    *("sign", "sgn", "signbit", "heaviside", "floor", "ceil", "sqrt", "rsqrt", "log", "log2", "log10", "reciprocal"),
    *("atan2", "normalize", "nonzero", "argwhere", "count_nonzero", "bool", "any", "all", "logical_not", "hypot"),
    *_EQUALITIES,
    *_ORDERS,
}
_DIFFERENCES = {"sub", "subtract", "rsub"}
_KEEP_ZEROS = {
    *("abs", "neg", "square", "pow", "mul", "div", "relu", "leaky_relu", "clamp", "clamp_min", "sqrt", "tanh"),
    *("add", "sub", "maximum", "minimum", "sum", "mean", "amax", "norm", "clone", "contiguous", "reshape", "flatten"),
    *("to", "float", "double", "cat", "stack", "pad", "getitem", "setitem", "flip", "roll", "interpolate"),
    *(f"{kind}_pool{rank}d" for kind in ("max", "avg") for rank in (1, 2, 3)),
}
_LEAST_RANK = 3
_NEGLIGIBLE = 1e-7  # an epsilon this small is lost in Winograd's errors
_NEARLY_EQUAL, _LEAST_PLATEAU = 1e-3, 4  # as a share of the largest value, and in elements
_NAMES = {*_SINGULAR, *_DIVISIONS, *_EXTREMES, *_SORTS, *_COUNTS, "pow"}


@functools.cache
def is_convolution(name: str) -> bool:
    return name.startswith(("conv1d", "conv2d", "conv3d", "conv_transpose", "convolution", "_convolution"))


@functools.cache
def may_read_ties(name: str) -> bool:
    return name.removesuffix("_") in _NAMES or _gives_pooling_indices(name)


def _gives_pooling_indices(name: str) -> bool:
    return "max_pool" in name and name.endswith("with_indices")


def depends_on_values(step: Step) -> bool:
    """Whether `reads_ties` may answer differently for the same call on other values."""
    return step.name in _EXTREMES and any(not _is_along_channels(each, _dim(step)) for each in _rounded(step))


def compares_voxels(name: str, tensors: Sequence[torch.Tensor], minds_indices: bool) -> bool:
    """As far as can be told without knowing where the tensors came from."""
    volumes = [x for x in tensors if x.is_floating_point() and x.dim() >= _LEAST_RANK]
    is_comparison = name.removesuffix("_") in _EQUALITIES | _ORDERS and len(volumes) == 2
    return is_comparison or (minds_indices and _gives_pooling_indices(name))


def reads_ties(step: Step, x: torch.Tensor, minds_indices: bool) -> bool:
    """Of a call that `may_read_ties`, and has a rounded operand. `x` is its first tensor."""
    name = step.name.removesuffix("_")
    if _gives_pooling_indices(name):
        return minds_indices
    if not (rounded := list(_rounded(step))):
        return False
    first, second = (*step.args, *step.kwargs.values(), None)[:2]
    if name in _COUNTS:
        return True
    if name in _SORTS:
        return bool(step.kwargs.get("stable"))
    if name in _EXTREMES:
        return depends_on_values(step) and _has_plateau(x, _dim(step), is_top=name == "argmax")
    if name in _EQUALITIES and not isinstance(second, (int, float)) and not _is_same(first, second):
        return True
    if name in _ORDERS and _are_alike(rounded):
        return True
    if name in _EQUALITIES | _ORDERS and isinstance(second, (int, float)) and abs(second) > _NEGLIGIBLE:
        return False
    if name in _DIVISIONS:
        is_reflected = getattr(step.function, "__name__", "").startswith("__r")
        rounded = [each for each in rounded if each is (first if is_reflected else second)]
    if name == "pow" and not (isinstance(second, (int, float)) and second < 1):
        return False
    return _may_have_cancelled(rounded)


def _dim(step: Step) -> Any:
    return step.kwargs.get("dim", step.kwargs.get("axis", step.args[1] if step.args[1:] else None))


def _rounded(step: Step) -> Iterator[Operand]:
    """Those that still have their voxels, unlike a total or a detector's boxes."""
    return (each for each in step.operands if each.result.is_rounded and len(each.result.view.shape) >= _LEAST_RANK)


def _is_same(first: Any, second: Any) -> bool:
    """As in `x != x`, which asks for NaNs."""
    are_operands = isinstance(first, Operand) and isinstance(second, Operand)
    return are_operands and (first.result, first.view) == (second.result, second.view)


def _are_alike(operands: list[Operand]) -> bool:
    return len(operands) == 2 and operands[0].view.shape == operands[1].view.shape


def _is_along_channels(x: Operand, dim: Any) -> bool:
    """Voxels tie where the input is flat. A voxel's channels, which have different weights, do not."""
    whole, rank = x.result.view, len(x.view.shape)
    if type(dim) is not int or not -rank <= dim < rank:
        return False
    return (x.view.shape[dim], x.view.strides[dim]) == (whole.shape[1], whole.strides[1])


def _has_plateau(x: torch.Tensor, dim: Any, is_top: bool) -> bool:
    """At its extreme. A heat map's peak is none, so a network that ends in one keeps its speed."""
    if not x.numel() or not (dim is None or (type(dim) is int and -x.dim() <= dim < x.dim())):
        return False
    with torch_versions.without_function_modes(), torch.no_grad():
        placeholders.reveal([x])
        values, axis = (x.flatten(), 0) if dim is None else (x, dim)
        gaps = values.amax(axis, keepdim=True) - values if is_top else values - values.amin(axis, keepdim=True)
        scale = values.nan_to_num(0, 0, 0).abs().max()
        return bool(((gaps <= _NEARLY_EQUAL * scale).sum(axis) >= _LEAST_PLATEAU).any())


def _may_have_cancelled(operands: list[Operand]) -> bool:
    """Whether stock could have zeros there, as differences of equal values."""
    waiting, seen = [each.result for each in operands], set()
    while waiting:
        result = waiting.pop()
        step, name = result.step, result.step.name.removesuffix("_")
        if step in seen or step.has_no_differences:
            continue
        seen.add(step)
        rounded = list(_rounded(step))
        if (name in _DIFFERENCES and _are_alike(rounded)) or name in ("diff", "gradient"):
            return True
        if is_convolution(name) and rounded and _is_written_down(step):
            return True
        constants = [each for each in step.args[1:2] if isinstance(each, (int, float))]
        is_shifted = name in ("add", "sub") and any(abs(each) > _NEGLIGIBLE for each in constants)
        if name in _KEEP_ZEROS and not is_shifted:
            waiting += (each.result for each in rounded)
    for step in seen:
        step.has_no_differences = True
    return False


def _is_written_down(convolution: Step) -> bool:
    """Its filters may then take differences."""
    weight = convolution.kwargs.get("weight") or convolution.args[1]
    if isinstance(weight, Operand) and weight.result.is_rounded:
        return False
    try:
        return not is_learned(lineage.values_of(weight))
    except RuntimeError:
        return True
