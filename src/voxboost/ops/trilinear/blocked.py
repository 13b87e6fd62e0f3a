"""Any contraction on any device, as two matrix products over blocks that fit a fixed workspace."""

import functools
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch

from voxboost.core.arithmetic import ceil_div
from voxboost.core.contraction import SLOTS, Labels, Slots, sizes_of

WORKSPACE_BYTES = 24 << 20
_MOVE_COST, _CALL_COST = 20, 1_000_000  # of moving one element and of one block, in multiply-adds


class MatrixProducts(NamedTuple):
    cost: float
    order: tuple[int, ...]  # the first two operands multiply first
    middle: str  # the labels of their product
    blocks: dict[str, int]


@functools.lru_cache(512)
def plan(labels: Labels, size_items: tuple[tuple[str, int], ...], room: int) -> MatrixProducts:
    """For three operands' labels and then the result's, with `room` elements of workspace."""
    return min(
        (_plan_order(labels, dict(size_items), room, order) for order in ((0, 1, 2), (1, 2, 0), (0, 2, 1))),
        key=lambda each: each.cost,
    )


def _plan_order(labels: Labels, sizes: dict[str, int], room: int, order: tuple[int, ...]) -> MatrixProducts:
    first, second, third, result = *(labels[slot] for slot in order), labels[3]
    middle = "".join(label for label in dict.fromkeys(first + second) if label in third + result)

    def volume(own: str, blocks: Mapping[str, int]) -> int:
        return math.prod(blocks[label] for label in set(own))

    def workspace(blocks: Mapping[str, int]) -> int:
        # einsum may copy each operand, the middle included; the result has a product and a running sum.
        return sum(volume(own, blocks) for own in (first, second, third, middle, middle, result, result))

    def cost(blocks: Mapping[str, int]) -> float:
        count = math.prod(ceil_div(sizes[label], block) for label, block in blocks.items())
        arithmetic = volume(first + second, blocks) + volume(middle + third, blocks)
        return count * (arithmetic + _MOVE_COST * workspace(blocks) + _CALL_COST)

    def price(halved: Mapping[str, int]) -> float:
        return math.log(cost(halved) / cost(blocks)) / math.log(workspace(blocks) / workspace(halved))

    blocks = dict(sizes)
    while workspace(blocks) > room:
        blocks = min(({**blocks, label: ceil_div(block, 2)} for label, block in blocks.items() if block > 1), key=price)
    return MatrixProducts(cost(blocks), order, middle, blocks)


def derivative(labels: Labels, tensors: Slots, slot: int, total: torch.Tensor | None) -> torch.Tensor:
    """Contracts the other three slots, and adds that to `total` if there is one."""
    sizes, output = sizes_of(labels, tensors), labels[slot]
    others = [(labels[i], tensor) for i in SLOTS if i != slot and (tensor := tensors[i]) is not None]
    like = others[0][1]
    wide = torch.promote_types(like.dtype, torch.float32)
    chosen = plan((*(own for own, _ in others), output), tuple(sizes.items()), WORKSPACE_BYTES // wide.itemsize)
    first, second, third = (others[i] for i in chosen.order)

    def windows(own: str) -> Iterator[dict[str, slice]]:
        cuts = (
            [slice(at, at + chosen.blocks[label]) for at in range(0, sizes[label], chosen.blocks[label])]
            for label in own
        )
        return (dict(zip(own, window, strict=True)) for window in itertools.product(*cuts))

    def block(window: Mapping[str, slice]) -> torch.Tensor:
        a, b, c = (tensor[tuple(window[label] for label in own)] for own, tensor in (first, second, third))
        middle = torch.einsum(f"{first[0]},{second[0]}->{chosen.middle}", a, b)
        return torch.einsum(f"{chosen.middle},{third[0]}->{output}", middle, c).to(wide)

    result = like.new_empty([sizes[label] for label in output]) if total is None else total
    summed = "".join(label for label in sizes if label not in output)
    for kept in windows(output):
        part = functools.reduce(torch.Tensor.add_, (block({**kept, **window}) for window in windows(summed)))
        target = result[tuple(kept.values())]
        (target.copy_ if total is None else target.add_)(part)
    return result
