"""From launches on buffers to instructions on numbered blocks of memory."""

import struct
from collections.abc import Callable, Sequence
from typing import Any

from voxboost.core.arithmetic import round_up
from voxboost.jit.machine import CACHE_LINE
from voxboost.plan import placement
from voxboost.plan.buffers import Buffer, Slot
from voxboost.plan.draft import Launch
from voxboost.runtime.executable import NUMBERS, Address, Instruction

ARENA = 0  # the first block. Those of the given tensors follow, and then those of the results.
_SMALLEST_SHARED_WORK = 1 << 14  # elements; below it, another thread costs more than it saves


class Places:
    """Gives each slot that is not constant a block and an offset."""

    def __init__(self, launches: Sequence[Launch], results: Sequence[Buffer], given: int) -> None:
        """Each result is all of a new slot, or one of the `given` buffers."""
        merged = placement.merge_overwritten(launches, {each.slot for each in results})
        self.uses = uses = placement.uses_of(launches, merged)
        self.of = {slot: (1 + slot.given, 0) for slot in uses if slot.given is not None}
        self.allocated: list[tuple[Any, ...]] = []  # the shape, strides and dtype of each result that needs a block
        self.results: list[int] = []  # their positions among the given tensors and the allocated ones
        for each in results:
            slot = merged.get(each.slot, each.slot)
            if slot.given is None and slot not in self.of:
                assert not each.offset and each.nbytes == slot.nbytes and slot.constant is None
                self.of[slot] = 1 + given + len(self.allocated), 0
                self.allocated.append((each.shape, each.strides, each.dtype))
            self.results.append(self.of[slot][0] - 1 if slot.given is None else slot.given)
        in_arena: dict[Slot, list[placement.Use]] = {slot: uses[slot] for slot in uses if slot not in self.of}
        self.offsets, self.scratch = placement.place(in_arena)  # the threads' scratch comes after all the slots
        self.of |= {slot: (ARENA, offset) for slot, offset in self.offsets.items()}
        self.of |= {slot: self.of[shared] for slot, shared in merged.items()}


def useful_threads(launch: Launch) -> int:
    return max(min(launch.tasks, launch.work // _SMALLEST_SHARED_WORK), 1)


def scratch_bytes(launch: Launch) -> int:
    """For each thread."""
    return round_up(4 * launch.scratch_floats, CACHE_LINE)


def instruction(launch: Launch, address: Callable[[Buffer], Address], threads: int, scratch: Address) -> Instruction:
    def word(argument: Any, kind: str) -> Any:
        if isinstance(argument, list):
            return [word(each, "Pointer") for each in argument]
        if isinstance(argument, Buffer):
            return address(argument)
        return NUMBERS, struct.unpack("q", struct.pack("d", argument))[0] if kind == "Real" else int(argument or 0)

    kinds, (when, flag, *_) = launch.routine.kinds if launch.routine else {}, launch.context
    step = Instruction(
        launch.routine,
        launch.spec,
        range(launch.tasks),
        launch.work,
        threads,
        scratch,
        scratch_bytes(launch),
        [word(launch.arguments[name], kind) for name, kind in kinds.items()],
    )
    return step._replace(when=when, flag=address(flag)) if flag else step
