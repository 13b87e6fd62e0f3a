"""Defers element-wise calls and sums over the channels, so that a gate or a hand-written norm takes one pass."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from voxboost.core.geometry import viewed
from voxboost.cpu import self_test
from voxboost.eager import permuted
from voxboost.ops import handover
from voxboost.ops.checks import Declined, require
from voxboost.ops.elementwise import MAP, ElementFunction
from voxboost.pending import history, placeholders
from voxboost.pending.lazy import Lazy, snapshot
from voxboost.pending.placeholders import Shown

Operand = Lazy | torch.Tensor | float
Axis = tuple[int, int]  # the two numbers of the channels' axis

_LEAST_ELEMENTS = 1 << 15  # of a volume that starts a formula
_LEAST_CHANNELS = 4
_UNARY = ("square", "sqrt", "rsqrt", "sigmoid")
_BINARY = ("add", "sub", "mul", "div", "maximum")
_REVERSED = ("rsub", "rdiv", "rtruediv", "rpow")  # as special methods, functions or overloads


def later(name: str, function: Any, args: Sequence[Any], kwargs: dict[str, Any], is_permuted: bool) -> torch.Tensor:
    """For a call whose result stock makes channels-first, or permutes alike. It raises `Declined` for most."""
    require(name in _BUILDERS and not any(map(torch.is_tensor, kwargs.values())))
    rank = max((each.dim() for each in args if torch.is_tensor(each)), default=0)
    if is_permuted:
        args = [permuted.undone(each, rank) if torch.is_tensor(each) else each for each in args]
    tensors, channels = list(filter(torch.is_tensor, args)), (-1, rank - 1) if is_permuted else (1, 1 - rank)
    require(rank in (3, 4, 5) and not history.needs_gradient(*tensors))
    require(all(each.dtype == torch.float32 and each.is_cpu for each in tensors) and not self_test.failure())
    widest = max(tensors, key=lambda each: (math.prod(each.shape[2:]) if each.dim() == rank else 0, each.numel()))
    require(widest.dim() == rank and any(_is_worth_it(each, rank) for each in tensors))
    operands = [_operand(each, widest) if torch.is_tensor(each) else each for each in args]
    if function.__name__.partition(".")[0].strip("_") in _REVERSED:
        operands.reverse()
    try:
        value = _BUILDERS[name](channels, *operands, **kwargs)
    except TypeError:
        raise Declined("a form of the call that has no formula") from None
    result = history.record(value, Shown(channels_first=True))
    shown = viewed(result, rank)
    result.data = shown.movedim(1, -1) if is_permuted else shown
    return result


def _is_worth_it(x: torch.Tensor, rank: int) -> bool:
    cell = placeholders.cell_of(x)
    if not (cell and x.dim() == rank and cell.shows_whole(x)):
        return False
    is_large = x.shape[1] >= _LEAST_CHANNELS and (x.numel() >= _LEAST_ELEMENTS or not handover.ENABLED)
    return is_large or cell.value.primitive is MAP


def _operand(x: torch.Tensor, widest: torch.Tensor) -> Operand:
    """A volume, or a constant for each sample and channel."""
    shape = (1,) * (widest.dim() - x.dim()) + x.shape
    if math.prod(shape[2:]) == 1 and math.prod(widest.shape[2:]) > 1:
        require(shape[0] in (1, len(widest)))
        return snapshot(history.opened(x)).view(*shape[:2], 1, 1, 1)
    require(x.dim() == widest.dim() and (len(x), x.shape[2:]) == (len(widest), widest.shape[2:]))
    return placeholders.value_of(x)


def _mapped(name: str, *operands: Any) -> Lazy:
    require(all(isinstance(each, (Lazy, torch.Tensor)) or type(each) in (int, float) for each in operands))
    require(all(abs(each) < 1e38 for each in operands if type(each) in (int, float)))
    volumes = [each for each in operands if isinstance(each, Lazy)]
    channels = {each.shape[1] for each in operands if isinstance(each, (Lazy, torch.Tensor))} - {1}
    require(volumes and len(channels) <= 1)
    first = volumes[0]
    shape = first.shape[0], 1 if name == "sum" else max(channels, default=1), *first.shape[2:]
    tensors = [
        torch.full((1,) * 5, x, dtype=torch.float32, device="cpu") if type(x) in (int, float) else x for x in operands
    ]
    inputs = [each if isinstance(each, Lazy) else Lazy.of(each) for each in tensors]
    return Lazy(MAP, ElementFunction(name, tuple(map(torch.is_tensor, tensors))), inputs, shape, first.dtype)


def _is_over_channels(x: Any, dim: Any, channels: Axis) -> bool:
    dims = list(dim) if isinstance(dim, (list, tuple)) else [dim]
    return isinstance(x, Lazy) and x.shape[1] > 1 and len(dims) == 1 and type(dims[0]) is int and dims[0] in channels


def _sum(channels: Axis, x: Any, dim: Any, keepdim: Any = False) -> Lazy:
    require(_is_over_channels(x, dim, channels) and keepdim is True)
    return _mapped("sum", x)


def _mean(channels: Axis, x: Any, dim: Any, keepdim: Any = False) -> Lazy:
    return _mapped("div", _sum(channels, x, dim, keepdim), x.shape[1])


def _variance(channels: Axis, x: Any, dim: Any, unbiased: Any = True, keepdim: Any = False) -> Lazy:
    require(type(unbiased) is bool)
    squares = _mapped("square", _mapped("sub", x, _mean(channels, x, dim, keepdim)))
    return _mapped("div", _mapped("sum", squares), x.shape[1] - unbiased)


def _power(channels: Axis, x: Any, exponent: Any, /) -> Lazy:
    require(type(exponent) in (int, float) and exponent == 2)
    return _mapped("square", x)


def _normalize(channels: Axis, x: Any, p: Any = 2, dim: Any = 1, eps: Any = 1e-12, out: None = None) -> Lazy:
    require(_is_over_channels(x, dim, channels) and type(p) in (int, float) and p == 2 and type(eps) is float)
    return _mapped("div", x, _mapped("maximum", _mapped("sqrt", _mapped("sum", _mapped("square", x))), eps))


def _plain(name: str, count: int) -> Callable[..., Lazy]:
    def build(channels: Axis, *operands: Any) -> Lazy:
        require(len(operands) == count and (name != "maximum" or not any(type(x) in (int, float) for x in operands)))
        return _mapped(name, *operands)

    return build


_BUILDERS: dict[str, Callable[..., Lazy]] = {
    **{name: _plain(name, 1) for name in _UNARY},
    **{name: _plain(name, 2) for name in _BINARY},
    **{"sum": _sum, "mean": _mean, "var": _variance, "pow": _power, "normalize": _normalize},
}
