"""Registers kernels with torch, so that autograd and whatever watches a backward pass can see them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from voxboost.core.geometry import Axis, dense_strides

_LIBRARY = torch.library.Library("voxboost", "DEF")


def register(
    kernel: Callable[..., Any],
    fake: Callable[..., Any],
    backward: Callable[..., Any] | None = None,
    setup_context: Callable[..., None] | None = None,
) -> Callable[..., Any]:
    """The operator named after `kernel`, whose annotations give its schema."""
    name = kernel.__name__.lstrip("_")
    _LIBRARY.define(name + torch.library.infer_schema(kernel, mutates_args=()))
    _LIBRARY.impl(name, kernel, "CPU")
    torch.library.register_fake(f"voxboost::{name}", fake, lib=_LIBRARY)
    if backward is not None:
        torch.library.register_autograd(
            f"voxboost::{name}", backward, setup_context=setup_context, lib=_LIBRARY
        )
    return getattr(torch.ops.voxboost, name).default


def fake_volume(
    like: torch.Tensor, shape: Sequence[int], dtype: torch.dtype, channels_first: bool = False
) -> torch.Tensor:
    return like.new_empty_strided(shape, dense_strides(shape, channels_first), dtype=dtype)


def flatten_axes(axes: Sequence[Axis]) -> list[int]:
    return [number for axis in axes for number in axis]


def unflatten_axes(numbers: Sequence[int]) -> tuple[Axis, ...]:
    fields = len(Axis._fields)
    return tuple(Axis(*numbers[start : start + fields]) for start in range(0, len(numbers), fields))
