"""Sums, concatenation, padding and copies. Most become parts of other operators' kernels."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from voxboost.core import recorder, torch_versions
from voxboost.core.fusion import IDENTITY, Activation
from voxboost.core.geometry import memory_order
from voxboost.cpu import self_test
from voxboost.cpu import sources as kernels
from voxboost.ir import reading
from voxboost.ir.graphs import Graph, Rewriting
from voxboost.ir.nodes import Node, Primitive, primitive
from voxboost.ops import checks, nodes
from voxboost.ops.checks import require
from voxboost.ops.operator import Call, Decision, How, always_channels_first, aten, binds, operator
from voxboost.pending import history, placeholders
from voxboost.pending.lazy import Lazy
from voxboost.pending.placeholders import Shown
from voxboost.plan import draft
from voxboost.plan.buffers import Buffer

MOST_JOINED = 16  # of a `cat`; each adds to its kernel's code
_LEAST_CHANNELS, _LEAST_ELEMENTS = 4, 1 << 18  # so many values in fewer channels would leave most of a vector idle
_RULES: dict[str, Any] = {"ranks": (), "is_public": False}


class Combination(NamedTuple):
    label: str
    activation: Activation = IDENTITY


SUMMED = Primitive("add", takes_activation=True)  # of one source or several


def summed(node: Node, graph: Rewriting, terms: Sequence[Node], kind: Combination, slopes: Any = None) -> Node | None:
    """For a rule. None leaves the node to stock."""
    sources = [reading.deferred(each, graph) for each in terms]
    is_thin = node.shape[1] < _LEAST_CHANNELS and math.prod(node.shape) >= _LEAST_ELEMENTS
    if is_thin and not any(each.primitive is reading.DEFERRED for each in sources):
        return None
    return replace(node, primitive=SUMMED, attributes=kind, inputs=(*sources, slopes))


@SUMMED.lowering
def _lower(node: Node, graph: Graph, *inputs: Any) -> Buffer:
    sources, (label, activation) = reading.as_sources(inputs[:-1]), node.attributes
    draft.note_fused(*[activation.kind] * (label != "activate"))
    return kernels.combine(sources, False, activation._replace(slopes=inputs[-1]))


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


@operator("add", layout=lambda call: memory_order(call.input) == "last", **_RULES)
def add(input: torch.Tensor, other: torch.Tensor, inplace: bool = False) -> torch.Tensor:
    return input.add_(other) if inplace else input + other


def _sum(input: Any, other: Any, *, alpha: Any = 1, inplace: bool = False) -> Call | None:
    return add.bind(input, other, inplace) if type(alpha) is int and alpha == 1 else None


binds(torch.add, torch.Tensor.add, aten.add.Tensor)(_sum)
binds(torch.Tensor.add_, aten.add_.Tensor)(functools.partial(_sum, inplace=True))

ADD = Primitive("add", lambda attributes, x, other: x + other)
ADD.rewrite(lambda node, graph: summed(node, graph, node.inputs, Combination("add")))


@add.node("any")
def _decide_add(call: Call, how: How) -> Decision:
    x, other, in_place = call
    _check([x, other])
    require(x.shape == other.shape and memory_order(x))
    return Decision(functools.partial(_add, in_place), [x, other])


def _add(in_place: bool, shown: Shown, x: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    if in_place:  # stock may object to an overlap
        require(history.can_overwrite(x) and (other is x or placeholders.cell_of(other) is not placeholders.cell_of(x)))
    value = placeholders.value_of(x).then(ADD, None, placeholders.value_of(other))
    return history.record(value, shown, x if in_place else None, _links([x, other]), _to_each)


def _all_suggest_channels_last(call: Call) -> bool:
    return all(map(torch_versions.suggests_channels_last, call.tensors))


@operator(
    "cat", torch.cat, torch.concat, aten.cat.default, aten.concat.default, layout=_all_suggest_channels_last, **_RULES
)
def cat(tensors: Sequence[torch.Tensor], dim: int = 0) -> torch.Tensor:
    return torch.cat(list(tensors), dim)


CAT = Primitive("cat", lambda attributes, *parts: torch.cat(parts, 1), is_concatenation=True)


@cat.node("any")
def decide_cat(call: Call, how: How) -> Decision:
    parts, dimension = call
    require(isinstance(parts, (list, tuple)) and 1 < len(parts) <= MOST_JOINED)
    require(type(dimension) is int and dimension in (1, -4))
    _check(parts)
    return Decision(_concatenate, parts)


def _concatenate(shown: Shown, *parts: torch.Tensor) -> torch.Tensor:
    inputs, channels = list(map(placeholders.value_of, parts)), [part.shape[1] for part in parts]
    value = Lazy(CAT, None, inputs, (inputs[0].shape[0], sum(channels), *inputs[0].shape[2:]), parts[0].dtype)
    return history.record(value, shown, None, _links(parts), lambda gradient, *_: gradient.split(channels, 1))


@CAT.rewrite
def _read_parts(node: Node, graph: Rewriting) -> Node:
    """In one pass, however the parts were nested."""
    parts = reading.parts_of(node, MOST_JOINED)
    return replace(node, inputs=tuple(reading.deferred(each, graph) for each in (parts if parts[1:] else node.inputs)))


@CAT.lowering
def _lower_cat(node: Node, graph: Graph, *parts: Any) -> Buffer:
    return kernels.combine(reading.as_sources(parts), joined=True)


@operator("pad", F.pad, aten.pad.default, layout=always_channels_first, **_RULES)
def pad(input: torch.Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> torch.Tensor:
    return F.pad(input, list(pad), mode, value)


@primitive("pad")
def PAD(padding: tuple[Sequence[int], str], x: torch.Tensor) -> torch.Tensor:
    """The amounts are before and after each axis, from the width back to the depth."""
    if step := recorder.open_step():
        step.is_uncovered = True
    return F.pad(x, list(padding[0]), padding[1])


@pad.node("any")
def _decide_pad(call: Call, how: How) -> Decision:
    x, mode = call.input, call.mode
    _check([x])
    require(isinstance(call.pad, (list, tuple)) and x.is_contiguous() and not torch_versions.suggests_channels_last(x))
    require(len(call.pad) in (2, 4, 6) if mode == "constant" else len(call.pad) == 6)
    require(mode in ("constant", "reflect", "replicate", "circular") and (call.value is None or call.value == 0))
    require(mode == "constant" or not torch.is_autocast_enabled("cpu"))  # which would change the dtype
    amounts = tuple(checks.whole(amount, 0) for amount in (*call.pad, 0, 0, 0, 0)[:6])
    if not any(amounts):  # U-Nets ask for this whenever their sizes are even
        return Decision(copy, [x])
    require(not history.needs_gradient(x))
    pairs = list(zip(x.shape[2:], amounts[4::-2], amounts[5::-2], strict=True))
    require(mode in ("constant", "replicate") or all(max(both) < size for size, *both in pairs))
    return nodes.decision(PAD, (amounts, mode), (*x.shape[:2], *map(sum, pairs)), x.dtype, x)


@operator("clone", torch.clone, torch.Tensor.clone, aten.clone.default, layout=always_channels_first, **_RULES)
def clone(input: torch.Tensor) -> torch.Tensor:
    return input.clone()


@clone.node("any")
def _decide_clone(call: Call, how: How) -> Decision:
    _check([call.input])
    require(call.input.is_contiguous() and not torch_versions.suggests_channels_last(call.input))
    return Decision(copy, [call.input])


def private_copy(x: torch.Tensor) -> torch.Tensor:
    """For a node to save where stock's saves a copy, so that the model may go on to change `x`."""
    cell = placeholders.cell_of(x)
    is_free = cell is not None and cell.shows_whole(x) and not cell.value.is_outside
    return copy(Shown(cell.channels_first, x.dim()), x) if cell and is_free else history.opened(x).clone()


def copy(shown: Shown, x: torch.Tensor) -> torch.Tensor:
    """A value never changes, so a copy is another placeholder for it."""
    return history.record(placeholders.value_of(x), shown, None, _links([x]), _to_each)
