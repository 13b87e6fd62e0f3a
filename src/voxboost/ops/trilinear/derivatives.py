"""One operator gives any of a four-slot form's derivatives, so it is closed under differentiation."""

from collections.abc import Sequence
from typing import Any

import torch

from voxboost.core import devices, recorder, torch_versions
from voxboost.core.contraction import SLOTS, Labels, Slots, sizes_of
from voxboost.jit.machine import KernelUnavailable
from voxboost.ops import checks, library
from voxboost.ops.operator import note_fallback
from voxboost.ops.trilinear import blocked, fused, stepwise
from voxboost.ops.trilinear.notation import LETTERS

_Four = tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]


def contract(labels: Labels, operands: Sequence[torch.Tensor]) -> torch.Tensor:
    return _derive(labels, [*operands, None], [3])[3]


def _derive(labels: Labels, tensors: Slots, wanted: Sequence[int]) -> _Four:
    """The derivative by each wanted slot, and an empty tensor for each other."""
    run = _Transformable.apply if not torch.compiler.is_compiling() and torch_versions.is_transformed() else operator
    return run(*tensors, ",".join(labels), sum(1 << slot for slot in wanted))


def _slots(mask: int) -> list[int]:
    return [slot for slot in SLOTS if mask >> slot & 1]


def _replaced(tensors: Slots, slot: int, tensor: torch.Tensor | None) -> list[torch.Tensor | None]:
    return [tensor if i == slot else each for i, each in enumerate(tensors)]


def _add_derivatives(labels: Labels, tensors: Slots, wanted: Sequence[int], totals: dict[int, torch.Tensor]) -> None:
    """Adds in place, because a weight's gradient may be far larger than the workspace we allow."""
    with (
        recorder.step("trilinear"),
        devices.without_autocast(next(tensor for tensor in tensors if tensor is not None).device),
    ):
        try:
            fused.add_derivatives(labels, tensors, wanted, totals)
        except (checks.Declined, KernelUnavailable) as reason:
            note_fallback(reason)
            for slot in wanted:
                totals[slot] = blocked.derivative(labels, tensors, slot, totals.get(slot))


def _trilinear(
    a: torch.Tensor | None,
    b: torch.Tensor | None,
    c: torch.Tensor | None,
    d: torch.Tensor | None,
    labels: str,
    wanted: int,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
    totals: dict[int, torch.Tensor] = {}
    _add_derivatives(tuple(labels.split(",")), (a, b, c, d), _slots(wanted), totals)
    like = next(iter(totals.values()))
    return tuple(totals[slot] if slot in totals else like.new_empty(0) for slot in SLOTS)  # type: ignore[return-value]


def _fake(*arguments: Any) -> tuple[torch.Tensor, ...]:
    *tensors, joined, wanted = arguments
    labels, like = joined.split(","), next(tensor for tensor in tensors if tensor is not None)
    sizes = sizes_of(labels, tensors)
    return tuple(
        like.new_empty([sizes[label] for label in labels[slot]] if slot in _slots(wanted) else 0) for slot in SLOTS
    )


def _save(ctx: Any, inputs: tuple[Any, ...], output: _Four) -> None:
    ctx.labels, ctx.wanted = tuple(inputs[4].split(",")), _slots(inputs[5])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs[:4])


def _differentiate(ctx: Any, *gradients: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
    """A derivative is linear in the other three slots: put its gradient in its own slot, and derive again."""
    saved, needed = ctx.saved_tensors, torch_versions.wanted_gradients(ctx)
    totals: dict[int, torch.Tensor] = {}
    recorded = torch.is_grad_enabled() or torch_versions.is_intercepted()
    for source in ctx.wanted:
        gradient = gradients[source]
        wanted = [slot for slot in SLOTS if slot != source and saved[slot] is not None and needed[slot]]
        if gradient is None or not wanted:
            continue
        tensors = _replaced(saved, source, gradient)
        if recorded or not all(torch_versions.owns_memory(each) for each in gradients if each is not None):
            found = stepwise.pair_of_derivatives(ctx.labels, tensors, wanted) if torch.is_grad_enabled() else {}
            if rest := [slot for slot in wanted if slot not in found]:
                found.update(
                    (slot, each) for slot, each in enumerate(_derive(ctx.labels, tensors, rest)) if slot in rest
                )
            totals.update({slot: totals[slot] + found[slot] if slot in totals else found[slot] for slot in wanted})
        else:
            _add_derivatives(ctx.labels, tensors, wanted, totals)
    return (*map(totals.get, SLOTS), None, None)


operator = library.register(_trilinear, _fake, _differentiate, _save, any_device=True)


class _Transformable(torch.autograd.Function):
    """The same operator, with the rules that `torch.func` and forward-mode differentiation need."""

    forward = staticmethod(_trilinear)
    backward = staticmethod(_differentiate)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: _Four) -> None:
        _save(ctx, inputs, output)
        ctx.save_for_forward(*inputs[:4])
        ctx.shapes = [each.shape for each in output]

    @staticmethod
    def jvp(ctx: Any, *tangents: torch.Tensor | None) -> tuple[torch.Tensor, ...]:
        like = next(tangent for tangent in tangents if tangent is not None)
        totals = [like.new_zeros(shape) for shape in ctx.shapes]
        for source in SLOTS:
            wanted = [slot for slot in ctx.wanted if slot != source]
            if tangents[source] is not None and wanted:
                found = _derive(ctx.labels, _replaced(ctx.saved_tensors, source, tangents[source]), wanted)
                totals = [total + found[slot] if slot in wanted else total for slot, total in enumerate(totals)]
        return tuple(totals)

    @staticmethod
    def vmap(info: Any, in_dims: Sequence[int | None], *arguments: Any) -> tuple[Any, ...]:
        """The mapped dimension is one more label."""
        *tensors, joined, wanted = arguments
        mapped = next(letter for letter in LETTERS if letter not in joined)
        labels = [
            own if at is None else own[:at] + mapped + own[at:]
            for own, at in zip(joined.split(","), in_dims, strict=False)
        ]
        like = next(tensor for tensor in tensors if tensor is not None)
        results = [like.new_empty(0) for _ in SLOTS]
        out_dims: list[int | None] = [None] * 4
        for slot in _slots(wanted):
            varies = any(in_dims[other] is not None for other in SLOTS if other != slot)
            own = [mapped * varies + each.replace(mapped, "") if i == slot else each for i, each in enumerate(labels)]
            results[slot] = _derive(tuple(own), _replaced(tensors, slot, None), [slot])[slot]
            out_dims[slot] = 0 if varies else None
        return tuple(results), tuple(out_dims)
