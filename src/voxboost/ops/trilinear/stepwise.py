"""Where a product of two slots is small, letting autograd keep it spares later passes from redoing it."""

import itertools
import math
from collections.abc import Sequence

import torch

from voxboost.core import devices
from voxboost.core.contraction import SLOTS, Labels, Slots, sizes_of

LARGEST_KEPT_BYTES = 12 << 20
_FEW_SAMPLES = 8  # with these a layer only reads its weights, and packing them for a kernel would read them twice
_MANY_OUTPUTS = 4  # times the wider input, from which the outer product costs next to nothing


def as_one_matrix_product(weight: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor | None:
    """A bilinear layer, for the shapes in which a kernel has no large intermediate to save. None for others."""
    (outputs, rows, columns), batch, room = weight.shape, len(left), LARGEST_KEPT_BYTES // weight.itemsize
    if outputs == 1 and batch * columns <= room:
        return torch.linalg.vecdot(left @ weight.squeeze(0), right)[:, None]
    is_worth_it = batch <= _FEW_SAMPLES or outputs >= _MANY_OUTPUTS * max(rows, columns)
    if is_worth_it and batch * rows * columns <= room and weight.is_contiguous():
        return torch.nn.functional.linear((left[:, :, None] * right[:, None]).flatten(1), weight.flatten(1))
    return None


def pair_of_derivatives(labels: Labels, tensors: Slots, wanted: Sequence[int]) -> dict[int, torch.Tensor]:
    """Two of the wanted derivatives, from one differentiable product of the other two slots; or none."""
    sizes = sizes_of(labels, tensors)
    present = {slot: tensor for slot, tensor in enumerate(tensors) if tensor is not None}

    def volume(own: str) -> int:
        return math.prod(sizes[label] for label in set(own))

    for pair in itertools.combinations(wanted, 2):
        # With the larger operand second, einsum reads it in place, and its gradient needs no transposing.
        first, second = sorted((slot for slot in SLOTS if slot not in pair), key=lambda slot: volume(labels[slot]))
        outer, inner = labels[pair[0]] + labels[pair[1]], labels[first] + labels[second]
        middle = "".join(label for label in dict.fromkeys(inner) if label in outer)
        room = LARGEST_KEPT_BYTES // present[first].itemsize
        worth_keeping = volume(middle) <= room and volume(inner) > volume(outer)
        small = (present[i].numel() <= room or _is_matrix(present[i], labels[i], middle) for i in (first, second))
        if worth_keeping and all(small):
            with devices.without_autocast(present[first].device):
                kept = torch.einsum(f"{labels[first]},{labels[second]}->{middle}", present[first], present[second])
                return {
                    slot: torch.einsum(f"{middle},{labels[other]}->{labels[slot]}", kept, present[other])
                    for slot, other in (pair, pair[::-1])
                }
    return {}


def _is_matrix(tensor: torch.Tensor, own: str, kept: str) -> bool:
    """Whether einsum can multiply it without a copy: its summed dimensions all lead, or all trail."""
    return tensor.is_contiguous() and len(list(itertools.groupby(label in kept for label in own))) <= 2
