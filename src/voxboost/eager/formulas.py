"""Defers element-wise calls and sums over the channels, so that a gate or a hand-written norm takes one pass."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from voxboost.cpu import self_test
from voxboost.ops import handover
from voxboost.ops.checks import Declined, require
from voxboost.pending import history, placeholders, ranks
from voxboost.pending.values import Map, Value, snapshot

Operand = Value | torch.Tensor | float

_LEAST_ELEMENTS = 1 << 15  # of a volume that starts a formula
_LEAST_CHANNELS = 4
_UNARY = ("square", "sqrt", "rsqrt", "sigmoid")
_BINARY = ("add", "sub", "mul", "div", "maximum")
_REVERSED = ("__rsub__", "__rdiv__", "__rtruediv__", "__rpow__")


def later(name: str, function: Any, args: Sequence[Any], kwargs: dict[str, Any], tensors: list[torch.Tensor]) -> Any:
    """For a call whose result stock makes channels-first. It raises `Declined` for any that it does not know."""
    rank = max(each.dim() for each in tensors)
    require(name in _BUILDERS and rank in (3, 4, 5) and not history.needs_gradient(*tensors))
    require(all(each.dtype == torch.float32 and each.is_cpu for each in tensors) and not self_test.failure())
    widest = max(tensors, key=lambda each: (math.prod(each.shape[2:]) if each.dim() == rank else 0, each.numel()))
    require(widest.dim() == rank and any(_is_worth_it(each, rank) for each in tensors))
    operands = [_operand(each, widest) if isinstance(each, torch.Tensor) else each for each in args]
    try:
        value = _BUILDERS[name](rank, *(operands[::-1] if function.__name__ in _REVERSED else operands), **kwargs)
    except TypeError:
        raise Declined("a form of the call that has no formula") from None
    result = history.record(value, channels_first=True)
    return result if rank == 5 else ranks.twin(result, rank)


def _is_worth_it(x: torch.Tensor, rank: int) -> bool:
    cell = placeholders.cell_of(x)
    if not (cell and x.dim() == rank and cell.is_whole(ranks.viewed(x, 5))):
        return False
    is_large = x.shape[1] >= _LEAST_CHANNELS and (x.numel() >= _LEAST_ELEMENTS or not handover.ENABLED)
    return is_large or isinstance(cell.value.recipe, Map)


def _operand(x: torch.Tensor, widest: torch.Tensor) -> Operand:
    """A volume, or a constant for each sample and channel."""
    shape = (1,) * (widest.dim() - x.dim()) + x.shape
    if math.prod(shape[2:]) == 1 and math.prod(widest.shape[2:]) > 1:
        require(shape[0] in (1, len(widest)))
        return snapshot(history.opened(x)).view(*shape[:2], 1, 1, 1)
    require(x.dim() == widest.dim() and (len(x), x.shape[2:]) == (len(widest), widest.shape[2:]))
    return placeholders.value_of(ranks.viewed(x, 5))


def _mapped(name: str, *operands: Any) -> Value:
    require(all(isinstance(each, (Value, torch.Tensor)) or type(each) in (int, float) for each in operands))
    require(all(abs(each) < 1e38 for each in operands if type(each) in (int, float)))
    volumes = [each for each in operands if isinstance(each, Value)]
    channels = {each.shape[1] for each in operands if isinstance(each, (Value, torch.Tensor))} - {1}
    require(volumes and len(channels) <= 1)
    first = volumes[0]
    shape = first.shape[0], 1 if name == "sum" else max(channels, default=1), *first.shape[2:]
    constants = [
        None if isinstance(each, Value) else each if torch.is_tensor(each) else float(each) for each in operands
    ]
    return Value(shape, first.dtype, first.device, Map(name, constants), volumes)


def _is_over_channels(x: Any, dim: Any, rank: int) -> bool:
    dims = list(dim) if isinstance(dim, (list, tuple)) else [dim]
    return (
        isinstance(x, Value) and x.shape[1] > 1 and len(dims) == 1 and type(dims[0]) is int and dims[0] in (1, 1 - rank)
    )


def _sum(rank: int, x: Any, dim: Any, keepdim: Any = False) -> Value:
    require(_is_over_channels(x, dim, rank) and keepdim is True)
    return _mapped("sum", x)


def _mean(rank: int, x: Any, dim: Any, keepdim: Any = False) -> Value:
    return _mapped("div", _sum(rank, x, dim, keepdim), x.shape[1])


def _power(rank: int, x: Any, exponent: Any, /) -> Value:
    require(type(exponent) in (int, float) and exponent == 2)
    return _mapped("square", x)


def _normalize(rank: int, x: Any, p: Any = 2, dim: Any = 1, eps: Any = 1e-12, out: None = None) -> Value:
    require(_is_over_channels(x, dim, rank) and type(p) in (int, float) and p == 2 and type(eps) is float)
    return _mapped("div", x, _mapped("maximum", _mapped("sqrt", _mapped("sum", _mapped("square", x))), eps))


def _plain(name: str, count: int) -> Callable[..., Value]:
    def build(rank: int, *operands: Any) -> Value:
        require(len(operands) == count and (name != "maximum" or not any(type(x) in (int, float) for x in operands)))
        return _mapped(name, *operands)

    return build


_BUILDERS: dict[str, Callable[..., Value]] = {
    **{name: _plain(name, 1) for name in _UNARY},
    **{name: _plain(name, 2) for name in _BINARY},
    **{"sum": _sum, "mean": _mean, "pow": _power, "normalize": _normalize},
}
