"""A contraction of three tensors, seen as a form in four.

Give the result's gradient a fourth slot, and sum the product of all four tensors over every label.
The contraction and its three gradients are then that one number's derivatives by each slot.
"""

from collections.abc import Sequence

import torch

SLOTS = range(4)
Labels = tuple[str, ...]  # for each slot, a letter for each dimension; every letter is in two slots or more
Slots = Sequence[torch.Tensor | None]


def sizes_of(labels: Labels, tensors: Slots) -> dict[str, int]:
    present = [(own, tensor) for own, tensor in zip(labels, tensors, strict=True) if tensor is not None]
    return {label: size for own, tensor in present for label, size in zip(own, tensor.shape, strict=True)}
