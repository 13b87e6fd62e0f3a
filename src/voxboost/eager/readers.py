"""Which calls would give another answer if rounding told equal values apart."""

from collections.abc import Iterator
from typing import Any

from voxboost.cpu.convolution import is_learned
from voxboost.eager import lineage
from voxboost.eager.lineage import Operand, Step

_EQUALITIES = {"eq", "ne", "not_equal", "equal"}
_ORDERS = {"lt", "le", "gt", "ge", "less", "less_equal", "greater", "greater_equal"}
_RANKINGS = {"argmax": 0, "argmin": 0, "argsort": 0, "sort": 0, "topk": 1}  # the place of `dim` after the input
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
_NEGLIGIBLE = 1e-7  # an epsilon this small is lost in Winograd's errors
_NAMES = {*_SINGULAR, *_DIVISIONS, *_RANKINGS, *_COUNTS, "pow"}


def is_convolution(name: str) -> bool:
    return name.startswith(("conv1d", "conv2d", "conv3d", "conv_transpose", "convolution", "_convolution"))


def reads_ties(step: Step, minds_indices: bool) -> bool:
    """Of a call that has a rounded operand."""
    name = step.name.removesuffix("_")
    if name not in _NAMES:
        return minds_indices and "max_pool" in name and bool("indices" in name or step.kwargs.get("return_indices"))
    rounded = list(_rounded(step))
    first, second = (*step.args, *step.kwargs.values(), None)[:2]
    if name in _COUNTS:
        return True
    if name in _RANKINGS:
        given = step.args[1 + _RANKINGS[name] :]
        default = None if name in ("argmax", "argmin") else -1
        return not _is_along_channels(rounded[0], step.kwargs.get("dim", given[0] if given else default))
    if name in _EQUALITIES and not isinstance(second, (int, float)) and not _is_same(first, second):
        return True
    if name in _ORDERS and _are_alike(rounded):
        return True
    if name in _DIVISIONS:
        is_reflected = getattr(step.function, "__name__", "").startswith("__r")
        rounded = [each for each in rounded if each is (first if is_reflected else second)]
    if name == "pow" and not (isinstance(second, (int, float)) and second < 1):
        return False
    return _may_have_cancelled(rounded)


def _rounded(step: Step) -> Iterator[Operand]:
    return (operand for operand in step.operands if operand.result.is_rounded)


def _is_same(first: Any, second: Any) -> bool:
    """As in `x != x`, which asks for NaNs."""
    are_operands = isinstance(first, Operand) and isinstance(second, Operand)
    return are_operands and (first.result, first.view) == (second.result, second.view)


def _are_alike(operands: list[Operand]) -> bool:
    return len(operands) == 2 and operands[0].view.shape == operands[1].view.shape


def _is_along_channels(x: Operand, dim: Any) -> bool:
    """Voxels tie where the input is flat. A voxel's channels, which have different weights, do not."""
    whole, rank = x.result.view, len(x.view.shape)
    if type(dim) is not int or not -rank <= dim < rank or len(whole.shape) < 3:
        return False
    return (x.view.shape[dim], x.view.strides[dim]) == (whole.shape[1], whole.strides[1])


def _may_have_cancelled(operands: list[Operand]) -> bool:
    """Whether stock could have zeros there, as differences of equal values."""
    waiting, seen = [each.result for each in operands], set()
    while waiting:
        result = waiting.pop()
        step, name = result.step, result.step.name.removesuffix("_")
        is_total = not result.view.shape  # which is not zero because a part of its input is
        if step in seen or step.has_no_differences or is_total:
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
