"""Registers kernels with torch, so that autograd and whatever watches a backward pass can see them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, get_args

import torch

from voxboost.core import torch_versions
from voxboost.core.geometry import Axis, dense_strides
from voxboost.ops import checks
from voxboost.pending import history

_LIBRARY = torch.library.Library("voxboost", "DEF")
_SCHEMA_TYPES: dict[Any, str] = {
    torch.Tensor: "Tensor",
    torch.Tensor | None: "Tensor?",
    torch.dtype: "ScalarType",
    list[int]: "SymInt[]",
    list[float]: "float[]",
    **{kind: kind.__name__ for kind in (bool, int, float, str)},
}


def register(
    kernel: Callable[..., Any],
    fake: Callable[..., Any],
    backward: Callable[..., Any] | None = None,
    setup_context: Callable[..., None] | None = None,
    any_device: bool = False,
) -> Callable[..., Any]:
    """Defines the operator named after `kernel`, whose annotations give its schema.

    The result calls it. When nothing is watching, it goes around torch's dispatcher, whose Python
    autograd wrapper costs more than a small layer does.
    """
    name = kernel.__name__.lstrip("_")
    _LIBRARY.define(name + _schema(kernel))
    _LIBRARY.impl(name, kernel, "CompositeExplicitAutograd" if any_device else "CPU")
    torch.library.register_fake(f"voxboost::{name}", fake, lib=_LIBRARY)
    differentiable = registered = getattr(torch.ops.voxboost, name).default
    if backward is not None and setup_context is not None:
        torch.library.register_autograd(f"voxboost::{name}", backward, setup_context=setup_context, lib=_LIBRARY)
        differentiable = _autograd_function(name, kernel, backward, setup_context)

    def call(*arguments: Any) -> Any:
        tensors = [argument for argument in arguments if isinstance(argument, torch.Tensor)]
        if torch_versions.is_intercepted() or not all(map(checks.is_plain, tensors)):
            return registered(*arguments)
        return differentiable(*arguments) if history.needs_gradient(*tensors) else kernel(*arguments)

    return call


def _schema(kernel: Callable[..., Any]) -> str:
    # torch's own `infer_schema` rejects `list[int]` before version 2.7.
    *parameters, (_, result) = kernel.__annotations__.items()
    arguments = ", ".join(f"{_SCHEMA_TYPES[kind]} {name}" for name, kind in parameters)
    return f"({arguments}) -> ({', '.join(_SCHEMA_TYPES[kind] for kind in get_args(result) or [result])})"


def _autograd_function(
    name: str, kernel: Callable[..., Any], backward: Callable[..., Any], setup_context: Callable[..., None]
) -> Callable[..., Any]:
    def forward(ctx: Any, *arguments: Any) -> Any:
        result = kernel(*arguments)
        setup_context(ctx, arguments, result)
        return result

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type(f"Voxboost{name.title().replace('_', '')}", (torch.autograd.Function,), methods)
    return function.apply


def fake_volume(
    like: torch.Tensor, shape: Sequence[int], dtype: torch.dtype, channels_first: bool = False
) -> torch.Tensor:
    return like.new_empty_strided(shape, dense_strides(shape, channels_first), dtype=dtype)


def flatten_axes(axes: Sequence[Axis]) -> list[int]:
    return [number for axis in axes for number in axis]


def unflatten_axes(numbers: Sequence[int]) -> tuple[Axis, ...]:
    return _axes(*numbers)


@functools.lru_cache(1024)
def _axes(*numbers: int) -> tuple[Axis, ...]:
    fields = len(Axis._fields)
    return tuple(Axis(*numbers[start : start + fields]) for start in range(0, len(numbers), fields))
