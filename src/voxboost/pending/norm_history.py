"""Autograd for a pending norm and the activation after it, whose backward passes run as one."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from voxboost.core import torch_versions
from voxboost.core.fusion import IDENTITY, Activation, Source
from voxboost.pending import fusion, history, placeholders
from voxboost.pending.history import Kept
from voxboost.pending.placeholders import Exposure
from voxboost.pending.values import Normalize, Value

_aten = torch.ops.aten


class _Norm(NamedTuple):
    """What the norm's node leaves for an activation's."""

    recipe: Normalize
    operands: tuple[Any, ...]  # the input's link, the weight and the bias
    exposure: Exposure  # of the input


def record_norm(value: Value, x: torch.Tensor, weight: Any, bias: Any, channels_first: bool) -> torch.Tensor:
    if not history.needs_gradient(x, weight, bias):
        return history.record(value, channels_first)
    fusion.compute(value.inputs[0])
    fusion.measure(value)
    recipe, link = value.recipe, history.link(x)
    kept = Kept.of(x, link, [fusion.Reading(value.inputs[0], False)])

    def backward(gradient: torch.Tensor, saved: Sequence[Any], wanted: Sequence[bool]) -> Sequence[Any]:
        return recipe.gradients(gradient, [kept.tensor(saved[2:]), *saved[:2], None], IDENTITY, [*wanted, False])[:3]

    y = history.record(
        value, channels_first, None, (link, weight, bias), backward, lambda _: [weight, bias, *kept.tensors()]
    )
    y.grad_fn.norm = _Norm(recipe, (link, weight, bias), kept.exposure)  # type: ignore[union-attr]
    return y


def is_pending_norm(y: torch.Tensor) -> bool:
    """Whether `record_activation` can follow it."""
    cell = placeholders.cell_of(y)
    return bool(cell and hasattr(y.grad_fn, "norm") and y.grad_fn.norm.recipe is cell.value.recipe)  # type: ignore[union-attr]


def record_activation(value: Value, y: torch.Tensor, activation: Activation, in_place: bool) -> torch.Tensor:
    """Its node leads both to the norm's and past it. The short way is taken, unless the user has seen a part."""
    norm: _Norm = y.grad_fn.norm  # type: ignore[union-attr]
    cell: Any = placeholders.cell_of(y)
    x, link = cell.value.inputs[0], history.link(y)
    x.is_pinned = True
    kept = Kept(norm.operands[0], norm.exposure, [Source(x.tensor)])
    node = _Activated(norm.recipe, activation._replace(slopes=None), kept, link, [norm.exposure, cell.exposure])
    # Stock differentiates these from their results.
    uses_result = activation.kind == "relu" or (in_place and activation.kind in ("leaky_relu", "elu"))

    def saved(result: torch.Tensor) -> list[Any]:
        alias = None
        if uses_result and not torch_versions.saved_tensors_are_hooked():
            alias = history.alias_of_result(result, None)
            node.result.append(placeholders.cell_of(result).exposure)  # type: ignore[union-attr]
        return [alias, *norm.operands[1:], activation.slopes, *kept.tensors()]

    operands = *norm.operands, activation.slopes, link
    return history.record(value, cell.channels_first, y if in_place else None, operands, node, saved)


class _Activated:
    def __init__(
        self, recipe: Normalize, activation: Activation, kept: Kept, link: torch.Tensor, inputs: Sequence[Exposure]
    ) -> None:
        self._recipe, self._activation, self._kept, self._link, self._inputs = recipe, activation, kept, link, inputs
        self.result: list[Exposure] = []

    def __call__(self, gradient: torch.Tensor, saved: Sequence[Any], wanted: Sequence[bool]) -> Sequence[Any]:
        result, weight, bias, slopes, *kept = saved
        if any(each.is_revealed for each in self.result) and not torch.is_grad_enabled():
            return None, None, None, None, self._from_result(gradient, result)
        if not any(each.is_revealed for each in self._inputs):
            operands = self._kept.tensor(kept), weight, bias, slopes
            return *self._recipe.gradients(gradient, operands, self._activation, wanted[:4]), None
        with torch.no_grad():
            y = self._recipe.apply(kept[1], IDENTITY, False)
        arguments = history.filled(self._link, y), slopes
        for_y, for_slopes = history.through_definition(self._definition, arguments, (True, wanted[3]), gradient)
        return None, None, None, for_slopes, for_y

    def _definition(self, y: torch.Tensor, slopes: torch.Tensor | None) -> torch.Tensor:
        return self._activation._replace(slopes=None if slopes is None else slopes.to(y.dtype)).stock(y)

    def _from_result(self, gradient: torch.Tensor, result: torch.Tensor) -> torch.Tensor:
        kind, alpha, _ = self._activation
        if kind == "relu":
            return _aten.threshold_backward(gradient, result, 0)
        if kind == "leaky_relu":
            return _aten.leaky_relu_backward(gradient, result, alpha, True)
        return _aten.elu_backward(gradient, alpha, 1, 1, True, result)
