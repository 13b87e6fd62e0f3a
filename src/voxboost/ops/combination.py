"""Sums, concatenation, padding and copies. They have no kernels to themselves, only parts in others'."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from voxboost.core import torch_versions
from voxboost.core.geometry import memory_order
from voxboost.cpu import self_test
from voxboost.ops import checks
from voxboost.ops.checks import require
from voxboost.ops.operator import Call, How, aten, binds, operator
from voxboost.pending import history, placeholders
from voxboost.pending.values import Add, Cat, Pad, Value

_MOST_PARTS = 16  # of a `cat`; each adds to its kernel's code


def _check(volumes: Sequence[Any]) -> None:
    """That kernels can read them side by side, and that one at least is ours already."""
    require(any(map(placeholders.cell_of, volumes)) and not torch_versions.is_intercepted())
    first = volumes[0]
    for x in volumes:
        require(checks.is_plain(x) and x.dim() == 5 and x.numel() and self_test.has_kernels_for(x))
        require((x.dtype, len(x), x.shape[2:]) == (first.dtype, len(first), first.shape[2:]))


def _links(volumes: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return list(map(history.link, volumes)) if history.needs_gradient(*volumes) else []


def _to_each(gradient: torch.Tensor, saved: Sequence[Any], wanted: Sequence[bool]) -> list[torch.Tensor | None]:
    return [gradient if is_wanted else None for is_wanted in wanted]


@operator("add", ranks=(), is_public=False)
def add(input: torch.Tensor, other: torch.Tensor, inplace: bool = False) -> torch.Tensor:
    return input.add_(other) if inplace else input + other


def _sum(input: Any, other: Any, *, alpha: Any = 1, inplace: bool = False) -> Call | None:
    return add.bind(input, other, inplace) if type(alpha) is int and alpha == 1 else None


binds(torch.add, torch.Tensor.add, aten.add.Tensor)(_sum)
binds(torch.Tensor.add_, aten.add_.Tensor)(functools.partial(_sum, inplace=True))


@add.role("any")
def _add_later(call: Call, how: How) -> torch.Tensor:
    x, other, in_place = call
    _check([x, other])
    require(x.shape == other.shape and memory_order(x) and (not in_place or history.can_overwrite(x)))
    require(
        not in_place or other is x or placeholders.cell_of(other) is not placeholders.cell_of(x)
    )  # stock may object
    value = placeholders.value_of(x).then(Add(), placeholders.value_of(other))
    return history.record(value, memory_order(x) == "first", x if in_place else None, _links([x, other]), _to_each)


@operator("cat", torch.cat, torch.concat, aten.cat.default, aten.concat.default, ranks=(), is_public=False)
def cat(tensors: Sequence[torch.Tensor], dim: int = 0) -> torch.Tensor:
    return torch.cat(list(tensors), dim)


@cat.role("any")
def cat_later(call: Call, how: How) -> torch.Tensor:
    parts, dimension = call
    require(isinstance(parts, (list, tuple)) and 1 < len(parts) <= _MOST_PARTS)
    require(type(dimension) is int and dimension in (1, -4))
    _check(parts)
    first, channels = parts[0], [part.shape[1] for part in parts]
    shape = len(first), sum(channels), *first.shape[2:]
    value = Value(shape, first.dtype, first.device, Cat(), list(map(placeholders.value_of, parts)))
    channels_first = not all(map(torch_versions.suggests_channels_last, parts))
    return history.record(value, channels_first, None, _links(parts), lambda gradient, *_: gradient.split(channels, 1))


@operator("pad", F.pad, aten.pad.default, ranks=(), is_public=False)
def pad(input: torch.Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> torch.Tensor:
    return F.pad(input, list(pad), mode, value)


@pad.role("any")
def _pad_later(call: Call, how: How) -> torch.Tensor:
    x, mode = call.input, call.mode
    _check([x])
    require(isinstance(call.pad, (list, tuple)) and x.is_contiguous() and not torch_versions.suggests_channels_last(x))
    require(len(call.pad) in (2, 4, 6) if mode == "constant" else len(call.pad) == 6)
    require(mode in ("constant", "reflect", "replicate", "circular") and (call.value is None or call.value == 0))
    require(mode == "constant" or not torch.is_autocast_enabled("cpu"))  # which would change the dtype
    amounts = [checks.whole(amount, 0) for amount in (*call.pad, 0, 0, 0, 0)[:6]]
    if not any(amounts):  # U-Nets ask for this whenever their sizes are even
        return copy(x, channels_first=True)
    require(not history.needs_gradient(x))
    pairs = list(zip(x.shape[2:], amounts[4::-2], amounts[5::-2], strict=True))
    require(mode in ("constant", "replicate") or all(max(both) < size for size, *both in pairs))
    source = placeholders.value_of(x)
    return history.record(
        Value((*x.shape[:2], *map(sum, pairs)), x.dtype, x.device, Pad(amounts, mode), [source]), True
    )


@operator("clone", torch.clone, torch.Tensor.clone, aten.clone.default, ranks=(), is_public=False)
def clone(input: torch.Tensor) -> torch.Tensor:
    return input.clone()


@clone.role("any")
def _clone_later(call: Call, how: How) -> torch.Tensor:
    _check([call.input])
    require(call.input.is_contiguous() and not torch_versions.suggests_channels_last(call.input))
    return copy(call.input, channels_first=True)


def private_copy(x: torch.Tensor) -> torch.Tensor:
    """For a node to save where stock's saves a copy, so that the model may go on to change `x`."""
    cell = placeholders.cell_of(x)
    is_free = cell is not None and cell.is_whole(x) and not cell.value.is_borrowed
    return copy(x, cell.channels_first) if cell and is_free else history.opened(x).clone()


def copy(x: torch.Tensor, channels_first: bool) -> torch.Tensor:
    """A value never changes, so a copy is another placeholder for it."""
    return history.record(placeholders.value_of(x), channels_first, None, _links([x]), _to_each)
