"""Autograd for a pending norm and the activation after it, whose backward passes run as one."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from voxboost.core import torch_versions
from voxboost.core.fusion import IDENTITY, Activation, Source
from voxboost.pending import computing, history, placeholders
from voxboost.pending.kept import Kept
from voxboost.pending.lazy import Lazy, snapshot
from voxboost.pending.placeholders import Exposure, Shown

_aten = torch.ops.aten

# From the result's gradient, the operands, the statistics, the activation and which are wanted, to the operands'
# gradients. Those are the input, the weight, the bias and PReLU's slopes.
Gradients = Callable[[torch.Tensor, Sequence[Any], Any, Activation, Sequence[bool]], Sequence[torch.Tensor | None]]


class _Norm(NamedTuple):
    """What the norm's node leaves for an activation's."""

    gradients: Gradients
    statistics: Any
    again: Callable[[torch.Tensor], torch.Tensor]  # its result, from its input
    operands: tuple[Any, ...]  # the input's link, the weight and the bias
    exposure: Exposure  # of the input
    first_weight: torch.Tensor | None  # as the forward pass read it


def record_norm(
    value: Lazy, x: torch.Tensor, weight: Any, bias: Any, shown: Shown, gradients: Gradients
) -> torch.Tensor:
    if not history.needs_gradient(x, weight, bias):
        return history.record(value, shown)
    computing.compute_all(value.inputs[:2] if placeholders.cell_of(x) else value.inputs[1:2])
    statistics, link = value.inputs[1].values(), history.link(x)
    kept = Kept.of(x, link, value.inputs[0])

    def backward(gradient: torch.Tensor, saved: Sequence[Any], wanted: Sequence[bool]) -> Sequence[Any]:
        return gradients(gradient, [kept.tensor(saved[2:]), *saved[:2], None], statistics, IDENTITY, [*wanted, False])[
            :3
        ]

    definition = functools.partial(value.primitive.definition, value.attributes)
    parameters = [each and snapshot(each.values()) for each in value.inputs[2:]] if shown.waits else []
    y = history.record(value, shown, None, (link, weight, bias), backward, lambda _: [weight, bias, *kept.tensors()])
    y.grad_fn.norm = _Norm(  # type: ignore[union-attr]
        gradients,
        statistics,
        lambda x: definition(x, statistics, *parameters),
        (link, weight, bias),
        kept.exposure,
        parameters[0] if parameters else None,
    )
    return y


def is_pending_norm(y: torch.Tensor, value: Lazy) -> bool:
    """Whether `record_activation` can follow it. `value` is a norm's, without an activation."""
    return hasattr(y.grad_fn, "norm") and y.grad_fn.norm.statistics is value.inputs[1].tensor  # type: ignore[union-attr]


def record_activation(
    value: Lazy, y: torch.Tensor, activation: Activation, shown: Shown, in_place: bool
) -> torch.Tensor:
    """Its node leads both to the norm's and past it. The short way is taken, unless the user has seen a part."""
    norm: _Norm = y.grad_fn.norm  # type: ignore[union-attr]
    cell: Any = placeholders.cell_of(y)
    x, link = value.inputs[0], history.link(y)
    x.is_pinned = True
    kept = Kept(norm.operands[0], norm.exposure, [Source(computing.compute(x))])
    node = _Activated(norm, activation._replace(slopes=None), kept, link, [norm.exposure, cell.exposure])
    # Stock differentiates these from their results.
    uses_result = activation.kind == "relu" or (in_place and activation.kind in ("leaky_relu", "elu"))

    def saved(result: torch.Tensor) -> list[Any]:
        alias = None
        if uses_result and not torch_versions.saved_tensors_are_hooked():
            alias = history.alias_of_result(result, None, 5)
            node.result.append(placeholders.cell_of(result).exposure)  # type: ignore[union-attr]
        return [alias, *norm.operands[1:], activation.slopes, *kept.tensors()]

    return history.record(value, shown, y if in_place else None, (*norm.operands, activation.slopes, link), node, saved)


class _Activated:
    def __init__(
        self, norm: _Norm, activation: Activation, kept: Kept, link: torch.Tensor, inputs: Sequence[Exposure]
    ) -> None:
        self._norm, self._activation, self._kept, self._link, self._inputs = norm, activation, kept, link, inputs
        self.result: list[Exposure] = []

    def __call__(self, gradient: torch.Tensor, saved: Sequence[Any], wanted: Sequence[bool]) -> Sequence[Any]:
        result, weight, bias, slopes, *kept = saved
        if any(each.is_revealed for each in self.result) and not torch.is_grad_enabled():
            return None, None, None, None, from_result(self._activation, gradient, result)
        if not (any(each.is_revealed for each in self._inputs) or self._has_changed(weight)):
            operands = self._kept.tensor(kept), weight, bias, slopes
            return *self._norm.gradients(gradient, operands, self._norm.statistics, self._activation, wanted[:4]), None
        with torch.no_grad():
            y = self._norm.again(kept[1])
        arguments = history.filled(self._link, y), slopes
        for_y, for_slopes = history.through_definition(self._definition, arguments, (True, wanted[3]), gradient)
        return None, None, None, for_slopes, for_y

    def _has_changed(self, weight: torch.Tensor | None) -> bool:
        """Through `.data`. Stock's norm then sees the new weight, but its activation does not. A GPU would stall."""
        first = self._norm.first_weight
        return weight is not None and first is not None and weight.is_cpu and not torch.equal(weight, first)

    def _definition(self, y: torch.Tensor, slopes: torch.Tensor | None) -> torch.Tensor:
        return self._activation._replace(slopes=None if slopes is None else slopes.to(y.dtype)).stock(y)


def from_result(activation: Activation, gradient: torch.Tensor, result: torch.Tensor) -> torch.Tensor:
    """The gradient before a ReLU, a leaky ReLU or an ELU."""
    kind, alpha, _ = activation
    if kind == "relu":
        return _aten.threshold_backward(gradient, result, 0)
    if kind == "leaky_relu":
        return _aten.leaky_relu_backward(gradient, result, alpha, True)
    return _aten.elu_backward(gradient, alpha, 1, 1, True, result)
