"""Asks stock, once and on a tiny example, how it lays out a call's result. No one rule covers all of its operators."""

import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

_REMEMBERED = 1024

_answers: dict[Hashable, bool] = {}


def keeps_order(
    function: Callable[..., Any], arguments: tuple[Sequence[Any], dict[str, Any]], like: torch.Tensor
) -> bool:
    """Whether an element-wise call's result has its axes in memory in the order of this operand's."""
    args, kwargs = arguments
    key = function, _describe(like), *map(_describe, args), *kwargs, *map(_describe, kwargs.values())
    if (answer := _answers.get(key)) is None:
        if len(_answers) >= _REMEMBERED:
            _answers.clear()
        answer = _answers[key] = _ask(function, args, kwargs, like)
    return answer


def _describe(argument: Any) -> Hashable:
    if isinstance(argument, torch.Tensor):
        return argument.shape, argument.stride(), argument.dtype, argument.is_cpu
    return "float" if isinstance(argument, float) else repr(argument)  # a schedule gives ever new floats


def _ask(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], like: torch.Tensor) -> bool:
    try:
        with torch.no_grad(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            result = function(*map(_shrunk, args), **{name: _shrunk(each) for name, each in kwargs.items()})
    except (RuntimeError, TypeError, ValueError, IndexError):  # stock is to raise its own, for the call as it was
        return False
    is_alike = isinstance(result, torch.Tensor) and result.shape == _shrunk(like).shape
    return is_alike and _order(result) == _order(like)


def _shrunk(x: Any) -> Any:
    """With two elements at most along each axis, and strides that compare with each other as its own do."""
    if not isinstance(x, torch.Tensor):
        return x
    shape, strides, step = [min(size, 2) for size in x.shape], [0] * x.dim(), 1
    for axis in sorted(range(x.dim()), key=lambda axis: (x.stride(axis), x.shape[axis])):
        if x.stride(axis):
            strides[axis], step = step, step * shape[axis]
    return torch.ones(max(step, 1), dtype=x.dtype, device=x.device).as_strided(shape, strides)


def _order(x: torch.Tensor) -> list[int]:
    return sorted((axis for axis in range(x.dim()) if x.shape[axis] > 1), key=x.stride)
