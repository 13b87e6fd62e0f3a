"""The backward pass of attention, which computes the scores again, a few matrices at a time."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from voxboost.core import torch_versions
from voxboost.pending import history
from voxboost.pending.placeholders import Exposure

_SCORES_AT_ONCE = 1 << 18  # for each thread


@dataclass
class Scores:
    """query @ key · scale + addends, which are its inputs in that order and need not be volumes."""

    scale: float = 1.0
    shapes: Sequence[Sequence[int]] = ()  # that the scores had as each addend was added
    is_softmax: bool = False
    links: Sequence[torch.Tensor] = ()  # in training, the history of each input
    exposures: Sequence[Any] = ()  # in training, those of the earlier steps

    def definition(self, query: torch.Tensor, key: torch.Tensor, *addends: torch.Tensor) -> torch.Tensor:
        with torch.autocast("cpu", enabled=False):
            scores = query @ key
        if self.scale != 1:
            scores *= self.scale
        for addend, shape in zip(addends, self.shapes, strict=True):
            scores.view(tuple(shape)).add_(addend)
        return (scores.softmax(-1) if self.is_softmax else scores).view(1, 1, -1, *scores.shape[-2:])


def record(
    y: torch.Tensor,
    weights: torch.Tensor,
    values: torch.Tensor,
    recipe: Scores,
    inputs: Sequence[torch.Tensor],
    exposures: Sequence[Exposure],
) -> torch.Tensor:
    """Its node leads both to the softmax's and past it. The short way is taken, unless the model has seen scores."""

    def backward(gradient: torch.Tensor, saved: Sequence[Any], wanted: Sequence[bool]) -> Sequence[Any]:
        values, *inputs = saved
        is_watched = torch.is_grad_enabled() or torch_versions.is_intercepted()
        if not (is_watched or any(each.is_revealed for each in exposures)):
            with torch.autocast("cpu", enabled=False):
                return None, *_in_blocks(gradient, values, recipe, inputs, wanted[1:])
        operands = history.filled(weights, recipe.definition(*inputs).view(weights.shape)), values
        return *history.through_definition(torch.matmul, operands, wanted[:2], gradient), *[None] * len(recipe.links)

    return history.VoxboostPending.apply(None, lambda: (y, [values, *inputs]), backward, weights, values, *recipe.links)


def _in_blocks(
    gradient: torch.Tensor, values: torch.Tensor, recipe: Scores, inputs: Sequence[torch.Tensor], wanted: Sequence[bool]
) -> list[torch.Tensor | None]:
    """Of the values, and then of as many inputs as have links."""
    outer, *stacks = (x.reshape(-1, *x.shape[-2:]) for x in (gradient, values, *inputs))
    results = [x.new_zeros(x.shape) if want else None for x, want in zip(stacks, wanted, strict=False)]
    for_values, for_query, for_key, *for_addends = results + [None] * (len(stacks) - len(results))
    stacked_values, query, key, *addends = stacks
    numbers = [_matrix_numbers(x, shape) for x, shape in zip(inputs[2:], recipe.shapes, strict=True)]
    step = max(_SCORES_AT_ONCE // (query.shape[1] * key.shape[2]), 1) * torch.get_num_threads()
    for start in range(0, len(query), step):
        own = slice(start, start + step)
        scores = (query[own] * recipe.scale) @ key[own]
        for addend, which in zip(addends, numbers, strict=True):
            scores += addend.index_select(0, which[own])
        weights = scores.softmax(-1)
        if for_values is not None:
            for_values[own] = weights.mT @ outer[own]
        slopes = torch_versions.softmax_gradient(outer[own] @ stacked_values[own].mT, weights, -1, weights.dtype)
        if for_query is not None:
            for_query[own] = slopes @ key[own].mT * recipe.scale
        if for_key is not None:
            for_key[own] = query[own].mT @ slopes * recipe.scale
        for total, which in zip(for_addends, numbers, strict=True):
            if total is not None:
                total.index_add_(0, which[own], slopes.sum_to_size(len(slopes), *total.shape[1:]))
    return [None if x is None else x.view(like.shape) for x, like in zip(results, (values, *inputs), strict=False)]


def _matrix_numbers(addend: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """Which of its matrices was added to each matrix of scores."""
    stack = addend.shape[:-2]
    return torch.arange(stack.numel(), device=addend.device).view(stack).expand(shape[:-2]).flatten()
