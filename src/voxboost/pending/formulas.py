"""Gathers a chain of element-wise values, which nothing else reads, into one formula."""

from collections.abc import Iterator

import torch

from voxboost.cpu.formulas import Step
from voxboost.pending.values import Activate, Add, Map, Value

_MOST_MEMBERS = 24


def is_member(value: Value) -> bool:
    """An activation or a sum belongs only after a `Map`. Elsewhere other kernels take it on."""
    follows = isinstance(value.recipe, (Activate, Add)) and any(isinstance(each.recipe, Map) for each in value.inputs)
    return follows or isinstance(value.recipe, Map)


class Formula:
    def __init__(self, result: Value) -> None:
        self.steps: list[Step] = []
        self.leaves: list[Value] = []
        self.constants: list[torch.Tensor | float] = []
        self._members, self._numbers = _members(result), dict[Value, int]()
        self._number(result)

    @property
    def names(self) -> list[str]:
        return [step.name for step in self.steps if step.name not in ("source", "constant")]

    def _number(self, value: Value) -> int:
        if value not in self._numbers:
            if value in self._members:
                name = (
                    value.recipe.activation.kind
                    if isinstance(value.recipe, Activate)
                    else getattr(value.recipe, "name", "add")
                )
                operands = tuple(self._operands(value))
            else:
                name, operands = "source", (len(self.leaves),)
                self.leaves.append(value)
            self._numbers[value] = len(self.steps)
            self.steps.append(Step(name, operands, value.shape[1] > 1))
        return self._numbers[value]

    def _operands(self, value: Value) -> Iterator[int]:
        recipe, inputs = value.recipe, iter(value.inputs)
        if isinstance(recipe, Map):
            for constant in recipe.constants:
                yield self._number(next(inputs)) if constant is None else self._constant(constant)
            return
        yield from map(self._number, inputs)
        if isinstance(recipe, Activate):
            _, alpha, slopes = recipe.activation
            yield self._constant(float(alpha) if slopes is None else slopes.view(1, -1))

    def _constant(self, constant: torch.Tensor | float) -> int:
        is_wide = isinstance(constant, torch.Tensor) and constant.shape[1] > 1
        self.steps.append(Step("constant", (len(self.constants),), is_wide))
        self.constants.append(constant.flatten(1) if isinstance(constant, torch.Tensor) else constant)
        return len(self.steps) - 1


def _members(result: Value) -> set[Value]:
    """Newest first, so that all of a value's readers have been judged before it."""
    members, waiting = {result}, set(result.inputs)
    while waiting and len(members) < _MOST_MEMBERS:
        value = max(waiting, key=lambda each: each.serial)
        waiting.remove(value)
        is_private = not value.is_pinned and all(reader in members for reader in value.readers)
        fits = all(each.shape[1] in (1, result.shape[1]) for each in value.inputs)
        if is_member(value) and is_private and fits:
            members.add(value)
            waiting.update(value.inputs)
    return members
