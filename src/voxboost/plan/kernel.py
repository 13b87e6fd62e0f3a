"""The `@Kernel` decorator: a routine that plans launch."""

from array import array
from collections.abc import Hashable
from typing import Any

import torch

from voxboost.jit.routine import Routine
from voxboost.plan import buffers, draft
from voxboost.plan.cache import planned


class Kernel(Routine):
    def __call__(self, spec: Hashable, tasks: int, work: int, scratch_floats: int = 0, /, **arguments: Any) -> None:
        """Adds a launch of `tasks` tasks, which touch about `work` elements in all, to the plan that is being made.

        A Pointer or a Table is a buffer, an array or None. A list of those becomes a table of their addresses.
        Outside any plan, tensors take the place of buffers, and the launch runs at once.
        """
        header, values = (spec, tasks, work, scratch_floats), [arguments[name] for name in self.kinds]
        _launch(self, header, _as_tensors(values) if draft.current.launches is None else values)


@planned
def _launch(kernel: Kernel, header: tuple[Hashable, int, int, int], values: list[Any]) -> tuple[()]:
    draft.add(kernel, *header, dict(zip(kernel.kinds, _as_buffers(values), strict=True)))
    return ()


def _as_tensors(argument: Any) -> Any:
    """An array may be a flag or hold addresses, so each run must bring its own."""
    if isinstance(argument, array):
        return torch.frombuffer(argument, dtype=torch.uint8) if argument else None
    return list(map(_as_tensors, argument)) if isinstance(argument, list) else argument


def _as_buffers(argument: Any) -> Any:
    assert not isinstance(argument, torch.Tensor), "a plan must hold no tensor"
    if isinstance(argument, array):
        return buffers.constant(argument)
    return list(map(_as_buffers, argument)) if isinstance(argument, list) else argument
