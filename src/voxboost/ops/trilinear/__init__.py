"""Contractions of three tensors, and the bilinear layer that is one of them."""

import math
from collections.abc import Sequence
from typing import Any, overload

import torch
import torch.nn.functional as F

from voxboost.core import devices, recorder, torch_versions
from voxboost.ops import checks, handover
from voxboost.ops.gpu import contraction
from voxboost.ops.operator import Call, How, aten, note_fallback, operator
from voxboost.ops.trilinear import derivatives, notation, stepwise
from voxboost.ops.trilinear.stepwise import LARGEST_KEPT_BYTES


@overload
def trilinear(equation: str, a: torch.Tensor, b: torch.Tensor, c: torch.Tensor, /) -> torch.Tensor: ...
@overload
def trilinear(
    a: torch.Tensor,
    b: torch.Tensor,
    c: torch.Tensor,
    expand1: Sequence[int],
    expand2: Sequence[int],
    expand3: Sequence[int],
    sumdim: Sequence[int],
    unroll_dim: int | None = None,
) -> torch.Tensor: ...
def trilinear(
    a: Any,
    b: Any,
    c: Any,
    expand1: Any = None,
    expand2: Any = None,
    expand3: Any = None,
    sumdim: Any = None,
    unroll_dim: Any = None,
) -> torch.Tensor:
    """Multiplies three tensors and sums, in bounded memory, as do its derivatives of every order.

    Either unsqueezes each operand at its `expand` dimensions and sums over `sumdim`, or follows an
    einsum equation: `trilinear("bi,oij,bj->bo", x, weight, y)`. Dimensions of size 1 broadcast.
    `unroll_dim` is a hint that never changes the result.
    """
    operands = (b, c, expand1) if isinstance(a, str) else (a, b, c)
    if not all(isinstance(operand, torch.Tensor) for operand in operands):
        raise TypeError(f"trilinear takes three tensors, not {', '.join(type(each).__name__ for each in operands)}")
    shapes = [operand.shape for operand in operands]
    if not isinstance(a, str):
        labels = notation.from_dimensions(shapes, (expand1, expand2, expand3), sumdim, unroll_dim)
    elif any(extra is not None for extra in (expand2, expand3, sumdim, unroll_dim)):
        raise TypeError("trilinear takes an equation and exactly three tensors")
    else:
        labels = notation.from_equation(shapes, a)
    return _contract(labels, _in_one_dtype(operands))


def bilinear(
    input1: torch.Tensor, input2: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None
) -> torch.Tensor:
    """`torch.nn.functional.bilinear`, at the speed of a matrix product and in bounded memory."""
    tensors = [input1, input2, weight, *([] if bias is None else [bias])]
    if torch_versions.forbids_own_operators() or not all(type(each) in checks.PLAIN for each in tensors):
        return F.bilinear(input1, input2, weight, bias)
    well_formed = (
        weight.dim() == 3
        and weight.is_floating_point()
        and input1.dim() == input2.dim() > 0
        and input1.shape[:-1] == input2.shape[:-1]
        and (input1.shape[-1], input2.shape[-1]) == weight.shape[1:]
        and (bias is None or bias.shape == weight.shape[:1])
    )
    if not well_formed:
        return F.bilinear(input1, input2, weight, bias)
    input1, input2, weight, *biases = _in_one_dtype(tensors)
    batch = math.prod(input1.shape[:-1])
    operands = weight, input1.reshape(batch, weight.shape[1]), input2.reshape(batch, weight.shape[2])
    y = _on_cuda(*operands) if devices.back_end(weight) == "cuda" else _layer(*operands)
    y = y.view(*input1.shape[:-1], len(weight))
    return y + biases[0] if biases else y


@operator("bilinear", F.bilinear, aten.bilinear.default, ranks=(), is_public=False)
def watched_bilinear(
    input1: torch.Tensor, input2: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None
) -> torch.Tensor:
    return F.bilinear(input1, input2, weight, bias)


@watched_bilinear.kernel("any")
def _bilinear(call: Call, how: How) -> torch.Tensor:
    return bilinear(*call)


def _layer(weight: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    is_plain = weight.is_cpu and weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    if handover.ENABLED and is_plain and not torch_versions.is_intercepted():
        with recorder.step("bilinear"):
            if (y := stepwise.as_one_matrix_product(weight, left, right)) is not None:
                recorder.note_fallback("one matrix product is faster for this shape")
                return y
    return _contract(("bi", "oij", "bj", "bo"), (left, weight, right))


def _on_cuda(weight: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    if not torch_versions.is_intercepted():
        with recorder.step("bilinear"):
            try:
                return contraction.bilinear(weight, left, right, _layer)
            except checks.Declined as reason:
                note_fallback(reason)
    return _layer(weight, left, right)


def _in_one_dtype(tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
    device = tensors[0].device
    if any(tensor.device != device for tensor in tensors):
        raise RuntimeError(f"the tensors must be on one device, but are on {', '.join(str(t.device) for t in tensors)}")
    if device.type != "meta" and torch.is_autocast_enabled(device.type):
        # Autocast's rule for this operator varies by device and version, so stock shows it.
        x, y, weight, *bias = (
            tensor.new_zeros([1] * rank) for tensor, rank in zip(tensors, (2, 2, 3, 1), strict=False)
        )
        dtype = F.bilinear(x, y, weight, *bias).dtype
        return [tensor.to(dtype) for tensor in tensors]
    if any(tensor.dtype != tensors[0].dtype for tensor in tensors):
        raise RuntimeError(f"the tensors must have one dtype, but have {', '.join(str(t.dtype) for t in tensors)}")
    return tensors


def _contract(labels: Sequence[str], operands: Sequence[torch.Tensor]) -> torch.Tensor:
    sizes = notation.broadcast_sizes(labels, [operand.shape for operand in operands])
    if torch_versions.forbids_own_operators() or not operands[0].is_floating_point() or 0 in sizes.values():
        output = "".join(label for label in labels[3] if label in "".join(labels[:3]))
        y = torch.einsum(f"{','.join(labels[:3])}->{output}", *operands)
        return y.reshape([sizes[label] for label in labels[3]])
    # Dimensions of size 1 go, and so do those that one operand can sum alone.
    output = "".join(label for label in labels[3] if sizes[label] != 1)
    real = [
        "".join(label for label, size in zip(own, t.shape, strict=True) if size != 1)
        for own, t in zip(labels, operands, strict=False)
    ]
    everywhere, kept, reduced = "".join([*real, output]), [], []
    for own, operand in zip(real, operands, strict=True):
        if len(own) < operand.dim():
            operand = operand.view([sizes[label] for label in own])
        lonely = [i for i, label in enumerate(own) if everywhere.count(label) == 1]
        reduced.append(operand.sum(lonely) if lonely else operand)
        kept.append("".join(label for label in own if everywhere.count(label) > 1))
    in_steps = _in_two_steps(kept, output, reduced) if torch.is_grad_enabled() else None
    y = derivatives.contract((*kept, output), reduced) if in_steps is None else in_steps
    return y if len(output) == len(labels[3]) else y.view([sizes[label] for label in labels[3]])


def _in_two_steps(labels: Sequence[str], output: str, operands: Sequence[torch.Tensor]) -> torch.Tensor | None:
    """Where one pair's product is no larger than the third operand, keeping it spares the gradient a product."""
    for last in (2, 0, 1):
        first, second = (slot for slot in range(3) if slot != last)
        pair, third = set(labels[first] + labels[second]), operands[last]
        only_scales = set(labels[last]) == pair & set(labels[last] + output) and pair > set(labels[last])
        if only_scales and set(output) <= set(labels[last]) and third.numel() * third.itemsize <= LARGEST_KEPT_BYTES:
            factors = operands[first], operands[second], third.new_ones(())
            product = derivatives.contract((labels[first], labels[second], "", labels[last]), factors) * third
            summed = [i for i, label in enumerate(labels[last]) if label not in output]
            remaining = [label for label in labels[last] if label in output]
            return (product.sum(summed) if summed else product).permute([remaining.index(label) for label in output])
    return None
