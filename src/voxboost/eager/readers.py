"""Tells which calls would give another answer if Winograd's noise told equal values apart."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from voxboost.core import torch_private
from voxboost.cpu.convolution import is_learned
from voxboost.eager import lineage, plateaus
from voxboost.eager.blind import Arguments
from voxboost.eager.lineage import LoggedCall, Operand, Outsider
from voxboost.pending import history

# True or false where the call alone decides. Otherwise, a test of the values in hand.
Harm = bool | Callable[[], bool]

COMPARISONS = {"eq", "ne", "not_equal", "lt", "le", "gt", "ge", "less", "less_equal", "greater", "greater_equal"}
# These jump or have a pole at zero, which is what equal values give when one is taken from the other.
SINGULAR = {
    *("sign", "sgn", "signbit", "heaviside", "floor", "ceil", "sqrt", "rsqrt", "log", "log2", "log10", "reciprocal"),
    *("atan2", "normalize", "cosine_similarity", "nonzero", "argwhere", "count_nonzero", "bool", "any", "all"),
    *("logical_not", "hypot"),
}
DIFFERENCES = {"sub", "subtract", "rsub"}

_EXTREMES = {"argmax", "argmin", "max", "min"}
_SORTS = {"sort", "argsort"}  # unless they are stable, these and `topk` promise no order among equal values
_ALWAYS = {"unique", "unique_consecutive", "cummax", "cummin"}
_DIVISIONS = {"div", "divide", "true_divide", "floor_divide"}
_READERS = {*COMPARISONS, *SINGULAR, *_EXTREMES, *_SORTS, *_ALWAYS, *_DIVISIONS, "pow"}
_KEEP_ZEROS = {
    *("abs", "neg", "square", "pow", "mul", "div", "relu", "leaky_relu", "clamp", "clamp_min", "sqrt", "tanh"),
    *("add", "sub", "maximum", "minimum", "sum", "mean", "amax", "norm", "linalg_norm", "linalg_vector_norm"),
    *("clone", "contiguous", "reshape", "flatten", "to", "float", "double", "cat", "stack", "pad", "getitem"),
    *("setitem", "flip", "roll", "interpolate"),
    *(f"{kind}_pool{rank}d" for kind in ("max", "avg") for rank in (1, 2, 3)),
}
_NEGLIGIBLE = 1e-6  # an epsilon or a threshold this small is lost in the noise


@functools.cache
def is_convolution(name: str) -> bool:
    return name.startswith(("conv1d", "conv2d", "conv3d", "conv_transpose", "convolution", torch_private.CONVOLUTION))


@functools.cache
def may_read_ties(name: str) -> bool:
    return name.removesuffix("_") in _READERS or is_pooling_with_indices(name)


def is_pooling_with_indices(name: str) -> bool:
    return "max_pool" in name and name.endswith("with_indices")


def compares_volumes(name: str, tensors: Sequence[torch.Tensor]) -> bool:
    """For a call whose operands' lineage is not known."""
    return name.removesuffix("_") in COMPARISONS and sum(x.is_floating_point() and x.dim() > 2 for x in tensors) == 2


def harm(step: LoggedCall, arguments: Arguments) -> Harm:
    """Of a call that `may_read_ties`, and that has a noisy operand."""
    name, noisy = step.name.removesuffix("_"), _noisy(step)
    if not noisy or name in _ALWAYS or is_pooling_with_indices(name):
        return bool(noisy)
    if name in _SORTS:
        return bool(step.kwargs.get("stable"))
    given: Any = (*arguments[0], *arguments[1].values(), None)[:2]
    first, second = (*step.args, *step.kwargs.values(), None)[:2]
    if name in _EXTREMES:
        return _harm_to_extreme(step, noisy[0], given[0])
    if name in COMPARISONS and isinstance(given[1], torch.Tensor):
        if given[0] is given[1]:  # `x != x` asks for NaNs
            return False
        return _may_have_cancelled(noisy) or (lambda: plateaus.has_broken_ties(*map(history.opened, given)))
    if name in _DIVISIONS:
        is_reflected = getattr(step.function, "__name__", "").startswith("__r")
        divisor = first if is_reflected else second
        if _may_have_cancelled([each for each in noisy if each is divisor]):
            return True
        divides_difference = not is_reflected and isinstance(given[1], torch.Tensor) and _may_have_cancelled(noisy)
        return divides_difference and (lambda: plateaus.would_magnify_noise(history.opened(given[1])))
    if name in COMPARISONS and not is_negligible(second):
        return False
    return (name != "pow" or (isinstance(second, (int, float)) and second < 1)) and _may_have_cancelled(noisy)


def _harm_to_extreme(step: LoggedCall, operand: Operand, x: torch.Tensor) -> Harm:
    dim, rank = _dim(step), len(operand.view.shape)
    is_whole = dim is None and step.name.startswith("arg")  # `max` gives indices only along an axis
    if not x.numel() or not (is_whole or (type(dim) is int and -rank <= dim < rank)) or _is_channels(operand, dim):
        return False
    return lambda: plateaus.has_plateau(history.opened(x), dim, at_top=step.name.endswith("max"))


def _dim(step: LoggedCall) -> Any:
    return step.kwargs.get("dim", step.kwargs.get("axis", step.args[1] if step.args[1:] else None))


def _noisy(step: LoggedCall) -> list[Operand]:
    """The operands in which voxels could tie."""
    return [each for each in step.operands if each.result.is_noisy and each.result.has_voxels]


def is_negligible(number: Any) -> bool:
    return isinstance(number, (int, float)) and abs(number) <= _NEGLIGIBLE


def _is_channels(x: Operand, dim: Any) -> bool:
    """Voxels tie where the input is flat. A voxel's channels, which have different weights, do not."""
    whole, rank = x.result.view, len(x.view.shape)
    if type(dim) is not int or not -rank <= dim < rank or len(whole.shape) < 3:
        return False
    return (x.view.shape[dim], x.view.strides[dim]) == (whole.shape[1], whole.strides[1])


def _may_have_cancelled(operands: list[Operand]) -> bool:
    """Whether stock could have zeros in them, as differences of equal values."""
    waiting, seen = [each.result.step for each in operands], set()
    while waiting:
        step = waiting.pop()
        if step in seen or step.has_no_differences:
            continue
        seen.add(step)
        if _takes_differences(step):
            return True
        name, constants = step.name.removesuffix("_"), [x for x in step.args[1:2] if isinstance(x, (int, float))]
        if name in _KEEP_ZEROS and not (name in ("add", "sub") and not all(map(is_negligible, constants))):
            waiting += (each.result.step for each in _noisy(step))
    for step in seen:
        step.has_no_differences = True
    return False


def _takes_differences(step: LoggedCall) -> bool:
    name, noisy = step.name.removesuffix("_"), _noisy(step)
    if not noisy:
        return False
    if name in DIFFERENCES:
        return noisy[0].view.shape == noisy[1].view.shape if len(noisy) == 2 else _takes_bias_away(step, noisy[0])
    if name in ("var", "std"):
        return not _is_channels(noisy[0], _dim(step))
    return name in ("diff", "gradient") or (is_convolution(name) and _has_written_down_filters(step))


def _takes_bias_away(step: LoggedCall, minuend: Operand) -> bool:
    """As a partial convolution does, to get back the zeros of its holes."""
    layer = minuend.result.step
    bias = layer.kwargs.get("bias", layer.args[2] if layer.args[2:] else None)
    if not (is_convolution(layer.name) and isinstance(bias, Outsider)):
        return False
    return any(isinstance(each, Outsider) and each.shares_memory_with(bias.tensor) for each in step.args)


def _has_written_down_filters(convolution: LoggedCall) -> bool:
    weight = convolution.kwargs.get("weight") or convolution.args[1]
    if isinstance(weight, Operand) and weight.result.is_noisy:
        return False
    try:
        return not is_learned(lineage.values_of(weight))
    except RuntimeError:
        return True
