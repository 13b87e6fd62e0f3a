"""ReLU, leaky ReLU, PReLU, ELU, SiLU and GELU."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F

from voxboost.core import devices
from voxboost.core.fusion import FROZEN, IDENTITY, Activation
from voxboost.core.geometry import has_adjacent_channels, memory_order, viewed
from voxboost.ir.graphs import Rewriting
from voxboost.ir.nodes import Node, primitive
from voxboost.ops import autocast, checks, combination, handover, norm_gradients
from voxboost.ops.checks import Declined, require
from voxboost.ops.operator import Call, Decision, How, aten, binds, operator
from voxboost.pending import borrowing, computing, history, norm_history, placeholders
from voxboost.pending.kept import Kept
from voxboost.pending.lazy import Lazy
from voxboost.pending.placeholders import Shown

_LEAST_TRAINED_CHANNELS = 4  # fewer would leave most of a vector idle


def _stock_is_faster(call: Call, how: How) -> bool:
    return not placeholders.cell_of(call.input) and (call.inplace or handover.applies(handover.activation, call.input))


@operator("activate", layout=lambda call: memory_order(call.input) == "last", cost=_stock_is_faster, is_public=False)
def activate(input: torch.Tensor, activation: Activation, inplace: bool = False) -> torch.Tensor:
    """The callers of an operator that works in place run stock themselves, if it has no part to play."""
    return activation.stock(input)


def _bind(x: Any, kind: str, alpha: Any = 0.0, inplace: bool = False, slopes: Any = None) -> Call | None:
    is_ordered = isinstance(x, torch.Tensor) and x.layout is torch.strided and not x.is_nested and x.dim() == 5
    is_ordered = is_ordered and memory_order(x) is not None
    return activate.bind(x, Activation(kind, alpha, slopes), inplace) if is_ordered else None


def _relu(input: Any, inplace: bool = False) -> Call | None:
    return _bind(input, "relu", inplace=inplace)


def _leaky_relu(input: Any, negative_slope: Any = 0.01, inplace: bool = False) -> Call | None:
    return _bind(input, "leaky_relu", negative_slope, inplace)


def _elu(input: Any, alpha: Any = 1.0, scale: Any = 1, input_scale: Any = 1, inplace: bool = False) -> Call | None:
    return _bind(input, "elu", alpha, inplace) if (scale, input_scale) == (1, 1) else None


def _silu(input: Any, inplace: bool = False) -> Call | None:
    return _bind(input, "silu", inplace=inplace)


for _binder, _pure, _in_place in (
    (
        _relu,
        (F.relu, torch.relu, torch.Tensor.relu, aten.relu.default),
        (F.relu_, torch.Tensor.relu_, aten.relu_.default),
    ),
    (_leaky_relu, (F.leaky_relu, aten.leaky_relu.default), (F.leaky_relu_, aten.leaky_relu_.default)),
    (_elu, (aten.elu.default,), (F.elu_, aten.elu_.default)),
    (_silu, (F.silu, aten.silu.default), (aten.silu_.default,)),
):
    binds(*_pure)(_binder)
    binds(*_in_place)(functools.partial(_binder, inplace=True))


@binds(F.elu)
def _functional_elu(input: Any, alpha: Any = 1.0, inplace: bool = False) -> Call | None:
    return _elu(input, alpha, inplace=inplace)


@binds(F.gelu, aten.gelu.default)
def _gelu(input: Any, *, approximate: str = "none") -> Call | None:
    kind = {"none": "gelu", "tanh": "gelu_tanh"}.get(approximate)
    return _bind(input, kind) if kind else None


@binds(F.prelu, torch.Tensor.prelu, aten.prelu.default)
def _prelu(input: Any, weight: Any) -> Call | None:
    return _bind(input, "prelu", slopes=weight) if isinstance(weight, torch.Tensor) else None


def _check(x: torch.Tensor, activation: Activation) -> None:
    checks.check_tensor(x, x)
    require(isinstance(activation.alpha, (int, float)))
    if (slopes := activation.slopes) is not None:
        checks.check_tensor(slopes, x)
        require(slopes.shape in ((1,), (x.shape[1],)) and not placeholders.cell_of(slopes))
        if x.dtype != (autocast.dtype(x.device.type) or slopes.dtype):
            raise Declined("PReLU would change the dtype")


@primitive("activate")
def ACTIVATE(activation: Activation, x: torch.Tensor, slopes: torch.Tensor | None) -> torch.Tensor:
    return activation._replace(slopes=None if slopes is None else slopes.to(x.dtype)).stock(x)


def _has_room(x: Lazy | Node) -> bool:
    return x.primitive.takes_activation and x.attributes.activation == IDENTITY


@ACTIVATE.rewrite
def _join_the_writer(node: Node, graph: Rewriting) -> Node | None:
    x, slopes = node.inputs
    if _has_room(x) and graph.is_private(x):
        return replace(x, attributes=x.attributes._replace(activation=node.attributes), inputs=(*x.inputs[:-1], slopes))
    return combination.summed(node, graph, [x], combination.Combination("activate", node.attributes), slopes)


@activate.node("cpu")
@activate.node("cuda")
def decide(call: Call, how: How) -> Decision:
    x, activation, in_place = call
    if not ((cell := placeholders.cell_of(x)) and cell.is_whole(x)):
        if in_place or devices.back_end(x) != "cpu":
            raise Declined("it follows no result of ours")
        if x.shape[1] == 1 or not has_adjacent_channels(placeholders.likeness(x)):
            raise Declined("channels-first input, which stock handles without converting")
    _check(x, activation)
    return Decision(functools.partial(_run, activation._replace(slopes=None), in_place), [x, activation.slopes])


def _run(activation: Activation, in_place: bool, shown: Shown, x: torch.Tensor, slopes: Any) -> torch.Tensor:
    require(not in_place or history.can_overwrite(x))
    source, trains = placeholders.value_of(x, shown.waits), history.needs_gradient(x, slopes)
    own_slopes, target = borrowing.parameter(slopes, shown.waits), x if in_place else None
    # PReLU saves a view of its slopes, which does not see new `.data`.
    as_saved = activation._replace(slopes=slopes[...]) if trains and slopes is not None else activation
    if source.primitive.is_norm and _has_room(source) and (not trains or norm_history.is_pending_norm(x, source)):
        if not source.attributes.takes(source.inputs[0].dtype, activation._replace(slopes=slopes)):
            raise Declined("the norm's kernel is faster without it")
        value = source.activated(activation, own_slopes)
        if trains:
            return norm_history.record_activation(value, x, as_saved, shown, in_place)
        return history.record(value, shown, target)
    value = source.then(ACTIVATE, activation, own_slopes)
    if not trains:
        return history.record(value, shown, target)
    require(devices.back_end(x) == "cpu")
    if activation.kind == "relu" or (in_place and activation.kind == "leaky_relu"):
        return _saving_the_result(value, x, shown, target)
    require(not in_place and x.shape[1] >= _LEAST_TRAINED_CHANNELS)
    return _saving_the_input(value, x, as_saved, shown)


def _saving_the_result(value: Lazy, x: torch.Tensor, shown: Shown, target: torch.Tensor | None) -> torch.Tensor:
    """As stock does, so that the model may go on to change the input."""
    activation, link, data = value.attributes, history.link(x), None
    if shown.waits:
        data, value.is_pinned = computing.compute(value), True

    def backward(gradient: torch.Tensor, saved: Sequence[Any], wanted: Sequence[bool]) -> Sequence[Any]:
        (y,) = saved
        is_ours = activation.kind == "relu" and has_adjacent_channels(y) and not torch.is_grad_enabled()
        if is_ours and not handover.applies(handover.activation, y):
            return _gradients(gradient, y, activation, [True, False])[:1]
        return [norm_history.from_result(activation, gradient, y)]

    def saved(y: torch.Tensor) -> list[torch.Tensor]:
        return [history.alias_of_result(y, viewed(y.detach(), 5) if data is None else data, 5)]

    return history.record(value, shown, target, [link], backward, saved)


def _saving_the_input(value: Lazy, x: torch.Tensor, activation: Activation, shown: Shown) -> torch.Tensor:
    link, slopes, kind = history.link(x), activation.slopes, value.attributes
    kept = Kept.of(x, link, value.inputs[0])

    def backward(gradient: torch.Tensor, saved: Sequence[Any], wanted: Sequence[bool]) -> Sequence[Any]:
        return _gradients(gradient, kept.tensor(saved[1:]), kind._replace(slopes=saved[0]), wanted)

    return history.record(value, shown, None, [link, slopes], backward, lambda _: [slopes, *kept.tensors()])


def _gradients(
    gradient: torch.Tensor, x: torch.Tensor, activation: Activation, wanted: Sequence[bool]
) -> Sequence[Any]:
    """Of the input and the slopes. With a mean of 0 and a variance of 1, a norm's kernels do only its activation."""
    unit = torch.arange(2, dtype=torch.float64, device="cpu").view(2, 1).repeat(len(x), 1, x.shape[1])
    operands, wanted = [x, None, None, activation.slopes], [wanted[0], False, False, wanted[1]]
    return norm_gradients.gradients(FROZEN, 0.0, gradient, operands, unit, activation, wanted)[::3]
