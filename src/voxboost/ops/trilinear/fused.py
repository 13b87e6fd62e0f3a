"""Recognises a bilinear layer's contractions, and assigns their dimensions to the CPU kernels' roles.

The pattern is a *core* slot and three *factor* slots. Each factor shares one group of labels with
the core, and all three share the batch labels. Any group may be empty.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from voxboost.core.arithmetic import ceil_div, round_up
from voxboost.core.contraction import SLOTS, Labels, Slots, sizes_of
from voxboost.cpu import bilinear as kernels
from voxboost.ops import checks, handover
from voxboost.ops.checks import Declined
from voxboost.plan import allocation
from voxboost.plan.buffers import row_major

_EPILOGUE_STEPS = 8  # what finishing a register tile costs, in steps of its depth
_PACKING_ROWS = {False: 12, True: 24}  # what copying the core costs, in rows of the batch; by whether it flips
_TYPICAL_PANEL = 16


class _Pattern(NamedTuple):
    core: int
    batch: str
    groups: dict[int, str]  # by factor


@functools.lru_cache(512)
def _pattern(labels: Labels) -> _Pattern | None:
    for core in SLOTS:
        factors = [slot for slot in SLOTS if slot != core]
        groups = {slot: "".join(label for label in labels[core] if label in labels[slot]) for slot in factors}
        batches = [
            "".join(label for label in labels[slot] if label not in labels[core]) for slot in factors if labels[slot]
        ]
        is_partition = sorted("".join(groups.values())) == sorted(labels[core])
        if is_partition and sum(map(bool, groups.values())) >= 2 and len({frozenset(batch) for batch in batches}) == 1:
            return _Pattern(core, batches[0], groups)
    return None


class _Form:
    """The slots as matrices, and the core as a volume."""

    def __init__(self, labels: Labels, tensors: Slots, pattern: _Pattern) -> None:
        self.labels, self.tensors, self.pattern = labels, tensors, pattern
        self.sizes = sizes_of(labels, tensors)
        self.batch = self.count(pattern.batch)
        self.extents = {slot: self.count(group) for slot, group in pattern.groups.items()}

    def count(self, own: str) -> int:
        return math.prod(self.shape(own))

    def shape(self, own: str) -> list[int]:
        return [self.sizes[label] for label in own]

    def matrix(self, slot: int) -> torch.Tensor:
        tensor, own = self.tensors[slot], self.labels[slot]
        assert tensor is not None
        if not own:
            return tensor.expand(self.batch, 1).contiguous()
        order = [own.index(label) for label in self.pattern.batch + self.pattern.groups[slot]]
        return tensor.permute(order).reshape(self.batch, self.extents[slot]).contiguous()

    def from_matrix(self, slot: int, matrix: torch.Tensor) -> torch.Tensor:
        order, own = self.pattern.batch + self.pattern.groups[slot], self.labels[slot]
        return (
            matrix.view(self.shape(order)).permute([order.index(label) for label in own]).contiguous()
            if own
            else matrix.sum()
        )

    def volume(self, core: torch.Tensor, roles: Sequence[int]) -> torch.Tensor:
        order = [self.labels[self.pattern.core].index(label) for slot in roles for label in self.pattern.groups[slot]]
        try:
            return core.permute(order).view([self.extents[slot] for slot in roles])
        except RuntimeError:
            raise Declined("the core's dimensions cannot be merged without a copy") from None


def add_derivatives(labels: Labels, tensors: Slots, wanted: Sequence[int], totals: dict[int, torch.Tensor]) -> None:
    """Raises Declined before it changes `totals`."""
    present = [tensor for tensor in tensors if tensor is not None]
    for tensor in present:
        checks.check_tensor(tensor)
    if (pattern := _pattern(labels)) is None or any(tensor.numel() == 0 for tensor in present):
        raise Declined("not shaped like a bilinear layer")
    checks.check_kernels_work()
    if present[0].dtype == torch.float32 and handover.stock_multiplies_faster():
        raise Declined(handover.MATRIX_UNIT)
    form, dtype = _Form(labels, tensors, pattern), present[0].dtype
    found = {}
    if (core := tensors[pattern.core]) is not None and (
        factors := tuple(slot for slot in wanted if slot != pattern.core)
    ):
        strides = dict(zip(pattern.groups, form.volume(core, list(pattern.groups)).stride(), strict=True))
        adjacent = frozenset(slot for slot, stride in strides.items() if stride == 1 and form.extents[slot] > 1)
        for (p, q, r), outputs in _passes(tuple(form.extents.items()), form.batch, adjacent, factors):
            for_p, for_r = kernels.contract(
                form.volume(core, (p, q, r)),
                form.matrix(p) if r in outputs else None,
                form.matrix(q),
                form.matrix(r) if p in outputs else None,
            )
            found.update({slot: matrix for slot, matrix in ((p, for_p), (r, for_r)) if matrix is not None})
    if pattern.core in wanted:
        totals[pattern.core] = _core_derivative(form, totals.get(pattern.core), dtype)
    for slot, matrix in found.items():
        result = form.from_matrix(slot, matrix)
        totals[slot] = totals[slot].add_(result) if slot in totals else result.to(dtype).detach()


def _core_derivative(form: _Form, total: torch.Tensor | None, dtype: torch.dtype) -> torch.Tensor:
    own = form.labels[form.pattern.core]
    shape = form.shape(own)
    result = allocation.allocate(shape, row_major(shape), dtype) if total is None else total
    # The last label's group is contiguous, and the longer of the other two fills the register tile's rows.
    roles = sorted(form.extents, key=lambda slot: (own[-1] in form.pattern.groups[slot], form.extents[slot]))
    p, q, r = map(form.matrix, roles)
    kernels.outer(p, q, r, form.volume(result, roles), add=total is not None)
    return result


@functools.lru_cache(512)
def _passes(
    extent_items: tuple[tuple[int, int], ...], batch: int, adjacent: frozenset[int], wanted: tuple[int, ...]
) -> list[tuple[tuple[int, ...], tuple[int, ...]]]:
    """The cheapest launches: each gives factors the roles p, q and r, and yields one or both of p and r."""
    extents = dict(extent_items)
    assignments = [roles for roles in itertools.permutations(extents) if adjacent & set(roles[1:])]
    if not assignments:
        raise Declined("the core is contiguous along none of its dimensions")

    def cost(roles: tuple[int, ...]) -> float:
        p, q, r = (extents[slot] for slot in roles)
        steps = q + _EPILOGUE_STEPS * ceil_div(q, kernels.BLOCK)
        rows = batch + _PACKING_ROWS[roles[2] not in adjacent] * ceil_div(batch, kernels.BATCH_BLOCK)
        return p * steps * round_up(r, _TYPICAL_PANEL) * rows

    divisions: list[list[tuple[int, ...]]] = [[(slot,) for slot in wanted]]
    divisions += [
        [pair, *((slot,) for slot in wanted if slot not in pair)] for pair in itertools.combinations(wanted, 2)
    ]
    plans = []
    for division in divisions:
        options = [[roles for roles in assignments if roles[1] not in outputs] for outputs in division]
        if all(options):
            plans.append([(min(each, key=cost), outputs) for each, outputs in zip(options, division, strict=True)])
    return min(plans, key=lambda passes: sum(cost(roles) for roles, _ in passes))
