"""Runs a windowed operator on a shard: the interior while halos travel, and then the borders.

It is one autograd node on every rank, whatever that rank holds, so all ranks talk in the same order.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from voxboost.core import devices
from voxboost.core.geometry import dense_strides
from voxboost.cpu import self_test
from voxboost.distributed import halos
from voxboost.distributed.halos import Exchange, Reach, Region
from voxboost.distributed.team import Place, Team, first_order, shared
from voxboost.ops import autocast
from voxboost.pending import computing, history, placeholders
from voxboost.pending.kept import Kept
from voxboost.plan import allocation


def has_kernels(x: torch.Tensor) -> bool:
    """The same on every rank, even where the shard is empty."""
    is_float32 = x.dtype == torch.float32 and autocast.dtype() is None
    return is_float32 and devices.back_end(x) == "cpu" and not self_test.failure()


def empty(like: torch.Tensor, channels: int, size: Sequence[int]) -> torch.Tensor:
    shape = (len(like), channels, *size)
    return (
        allocation.volume(shape, like.dtype)
        if like.is_cpu
        else like.new_empty_strided(shape, dense_strides(shape, False))
    )


class Windowed:
    """Subclasses define a region's result in differentiable stock operators, and may add faster ways."""

    reaches: tuple[Reach, ...]
    mode = "zeros"  # of padding
    needs_input = True  # for its gradients

    def channels(self, x: torch.Tensor) -> int:
        return x.shape[1]

    def define(
        self, block: torch.Tensor, region: Region, weight: torch.Tensor | None, bias: torch.Tensor | None
    ) -> torch.Tensor:
        raise NotImplementedError

    def forward(
        self,
        block: torch.Tensor,
        region: Region,
        weight: torch.Tensor | None,
        bias: torch.Tensor | None,
        out: torch.Tensor,
    ) -> None:
        out.copy_(self.define(block, region, weight, bias))

    def backward(
        self,
        block: torch.Tensor,
        region: Region,
        weight: torch.Tensor | None,
        bias: torch.Tensor | None,
        gradient: torch.Tensor,
        wanted: Sequence[bool],
    ) -> Sequence[torch.Tensor | None]:
        """The gradients of the block, the weight and the bias."""
        operands = block, weight, bias
        return history.through_definition(lambda x, *own: self.define(x, region, *own), operands, wanted, gradient)


def run(
    operator: Windowed,
    x: torch.Tensor,
    team: Team,
    weight: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
) -> torch.Tensor:
    """`x` may be a placeholder."""
    cell, link, kept = placeholders.cell_of(x), history.link(x), None
    value = placeholders.value_of(x) if cell else None
    if operator.needs_input and history.needs_gradient(x, weight, bias):
        kept = Kept.of(x, link, value, in_parts=True)
    values = computing.compute(value) if value else x.detach()
    with devices.without_autocast(x.device):
        return _OnShard.apply(link, shared(weight, team), shared(bias, team), operator, team, [values], kept)


def _blocks(
    plan: Exchange, x: torch.Tensor, received: Mapping[Place, torch.Tensor], place: Place, wait: Callable[[], None]
) -> Iterator[tuple[Region, torch.Tensor]]:
    for region in plan.regions:
        if region.parts is None:
            yield region, x
            continue
        wait()
        block = empty(x, x.shape[1], list(map(len, region.positions)))
        for holder, mapping in region.parts.items():
            halos.copy(block, x if holder == place else received[holder], mapping)
        yield region, block
    wait()


def _total(gradients: Sequence[Any], parameter: torch.Tensor) -> torch.Tensor:
    return functools.reduce(torch.Tensor.add_, gradients) if gradients else torch.zeros_like(parameter)


class _OnShard(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, link: torch.Tensor, weight: Any, bias: Any, operator: Windowed, team: Team, values: Any, kept: Any
    ) -> torch.Tensor:
        (x,) = values  # in a list, so that autograd does not take it for an operand
        plan = halos.plan(operator.reaches, operator.mode, team.parts, team.place) if len(x) else Exchange([], {}, {})
        sent = {place: empty(x, x.shape[1], halos.size_of(mapping)) for place, mapping in plan.outgoing.items()}
        for place, mapping in plan.outgoing.items():
            halos.copy(sent[place], x, mapping)
        received = {place: empty(x, x.shape[1], size) for place, size in plan.incoming.items()}
        wait = team.exchange(sent, received)
        box = team.box([1, 1, *(reach.output for reach in operator.reaches)])
        y = empty(x, operator.channels(x), list(map(len, box[2:])))
        for region, block in _blocks(plan, x, received, team.place, wait):
            operator.forward(block, region, weight, bias, y[region.within])
        ctx.context, ctx.bias = (operator, team, plan, received), bias
        ctx.kept, ctx.outline = kept, x.new_zeros(()).expand(x.shape)
        ctx.save_for_backward(weight, *(kept.tensors() if kept else ()))
        return y

    @staticmethod
    @first_order
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        (operator, team, plan, received), wanted = ctx.context, ctx.needs_input_grad[:3]
        weight, *saved = ctx.saved_tensors
        x = ctx.kept.tensor(saved) if ctx.kept else ctx.outline
        parameters, by_region = (weight, ctx.bias), []

        def differentiate(region: Region, block: torch.Tensor) -> Any:
            for_block, *parts = operator.backward(block, region, *parameters, gradient[region.within], wanted)
            by_region.append(parts)
            return for_block

        # The borders go first, so that their share of the neighbours' gradients travels during the interior.
        borders = plan._replace(regions=[region for region in plan.regions if region.parts is not None])
        found = [
            (region, differentiate(region, block))
            for region, block in _blocks(borders, x, received, team.place, lambda: None)
        ]
        returned = {place: torch.zeros_like(each) for place, each in received.items() if wanted[0]}
        for region, for_block in found:
            for holder in returned.keys() & (region.parts or {}).keys():
                halos.add_back(for_block, returned[holder], (region.parts or {})[holder])
        arriving = {
            place: empty(x, x.shape[1], halos.size_of(each)) for place, each in plan.outgoing.items() if wanted[0]
        }
        wait = team.exchange(returned, arriving)
        for_input = differentiate(plan.regions[0], x) if len(borders.regions) < len(plan.regions) else None
        wait()
        totals = [_total([parts[i] for parts in by_region], parameters[i]) if wanted[1 + i] else None for i in (0, 1)]
        if not wanted[0]:
            return None, *totals, None, None, None, None
        for_input = empty(x, x.shape[1], x.shape[2:]).zero_() if for_input is None else for_input
        for region, for_block in found:
            if mapping := (region.parts or {}).get(team.place):
                halos.add_back(for_block, for_input, mapping)
        for place, message in arriving.items():
            halos.add_back(message, for_input, plan.outgoing[place])
        return for_input, *totals, None, None, None, None
