"""The usual way from a call to a node, for an operator whose tensors are all volumes."""

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import torch

from voxboost.ir.nodes import Primitive
from voxboost.ops.operator import Decision
from voxboost.pending import history, placeholders
from voxboost.pending.kept import Kept
from voxboost.pending.lazy import Lazy
from voxboost.pending.placeholders import Shown


def follows_in_inference(x: torch.Tensor) -> bool:
    """Whether a call on it can join a plan that is waiting, with no gradient to record."""
    return x.dim() == 5 and placeholders.cell_of(x) is not None and not history.needs_gradient(x)


def decision(
    primitive: Primitive, attributes: Hashable, shape: Sequence[int], dtype: torch.dtype, *volumes: torch.Tensor
) -> Decision:
    """Its gradients are those of the primitive's definition."""
    return Decision(functools.partial(_run, primitive, attributes, tuple(shape), dtype), volumes)


def _run(
    primitive: Primitive,
    attributes: Any,
    shape: Sequence[int],
    dtype: torch.dtype,
    shown: Shown,
    *volumes: torch.Tensor,
) -> torch.Tensor:
    value = Lazy(primitive, attributes, [placeholders.value_of(x, shown.waits) for x in volumes], shape, dtype)
    if not history.needs_gradient(*volumes):
        return history.record(value, shown)
    links = list(map(history.link, volumes))
    kept = list(map(Kept.of, volumes, links, value.inputs))

    def backward(gradient: torch.Tensor, saved: Sequence[Any], wanted: Sequence[bool]) -> Sequence[Any]:
        count = len(saved) // len(kept)
        inputs = [each.tensor(saved[i * count : (i + 1) * count]) for i, each in enumerate(kept)]
        return history.through_definition(functools.partial(primitive.definition, attributes), inputs, wanted, gradient)

    return history.record(value, shown, None, links, backward, lambda _: [x for each in kept for x in each.tensors()])
