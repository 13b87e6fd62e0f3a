"""The `@Kernel` decorator: a routine that plans launch."""

from array import array
from collections.abc import Hashable
from typing import Any

import torch

from voxboost.jit.routine import Routine
from voxboost.plan import buffers, draft
from voxboost.plan.plans import Plan


class Kernel(Routine):
    def __call__(self, spec: Hashable, tasks: int, work: int, scratch_floats: int = 0, /, **arguments: Any) -> None:
        """Adds a launch of `tasks` tasks, which touch about `work` elements in all, to the plan that is being made.

        A Pointer or a Table is a buffer, an array or None. A list of those becomes a table of their addresses.
        Outside any plan, tensors take the place of buffers, and the launch runs at once.
        """
        tensors: list[torch.Tensor] = []

        def converted(argument: Any) -> Any:
            if isinstance(argument, torch.Tensor):
                tensors.append(argument)
                return buffers.given(len(tensors) - 1, argument.shape, argument.stride(), argument.dtype)
            if isinstance(argument, list):
                return list(map(converted, argument))
            return buffers.constant(argument) if isinstance(argument, array) else argument

        launch = self, spec, tasks, work, scratch_floats, {name: converted(arguments[name]) for name in self.kinds}
        if draft.current.launches is not None:
            assert not tensors, "a plan must hold no tensor"
            draft.add(*launch)
        else:
            Plan(lambda: draft.add(*launch), len(tensors))(tensors)
