"""Plans a network for a machine that need not be this one, as steps that hold no address."""

import contextlib
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import torch

from voxboost.exporting.capture.primitives import LEFT_OVER
from voxboost.exporting.library.data import Data
from voxboost.exporting.networks import Entries
from voxboost.ir import schedules
from voxboost.ir.graphs import Graph, Rewriting
from voxboost.ir.nodes import GIVEN
from voxboost.jit import machine
from voxboost.jit.machine import Machine
from voxboost.jit.routine import Routine
from voxboost.plan import buffers, draft, linking, threads
from voxboost.plan.buffers import Buffer
from voxboost.runtime import executable
from voxboost.runtime.executable import FIRST_GIVEN_BLOCK, Address

ARENA, DATA, WEIGHTS, INPUT, OUTPUT = range(FIRST_GIVEN_BLOCK, FIRST_GIVEN_BLOCK + 5)  # the blocks of a run
BLOCKS = OUTPUT + 1


class Functions:
    """The table of kernels. Its first entry is null, for the steps at which a run stops."""

    def __init__(self) -> None:
        self.numbers: dict[tuple[Machine, Routine, Hashable], int] = {}

    def number(self, target: Machine, routine: Routine | None, spec: Hashable) -> int:
        return self.numbers.setdefault((target, routine, spec), 1 + len(self.numbers)) if routine else 0


class Program(NamedTuple):
    start: int  # of its steps, in words of the data
    stop: int
    may_stop: bool  # where float16 cannot hold a result
    arena_bytes: int  # without the threads' scratch, which follows
    scratch_bytes: int  # for each thread
    frame_words: int


def add_weights(constants: Sequence[torch.Tensor], data: Data) -> tuple[int, tuple[int, ...]]:
    """Where they begin, and each one's offset from there. A network's folds thus share its programs."""
    start = data.size
    stored = (each if each.is_contiguous() else each[(0,) * each.dim()] for each in constants)  # or it is one value
    return start, tuple(data.append(each.reshape(-1).numpy()) - start for each in stored)


@contextlib.contextmanager
def planning_for(target: Machine, thread_count: int) -> Iterator[None]:
    tokens = machine.chosen.set(target), threads.chosen.set(thread_count)
    try:
        yield
    finally:
        machine.chosen.reset(tokens[0])
        threads.chosen.reset(tokens[1])


def add_launches(entries: Entries, may_narrow: bool) -> list[Buffer]:
    """To the plan that is being made. Gives its one result."""
    described = [entry for entry in entries if entry.primitive is GIVEN]  # which come first
    given = {i: buffers.given(i, each.shape, each.attributes, each.dtype) for i, each in enumerate(described)}  # type: ignore[arg-type]
    return schedules.lowered(Graph(Rewriting(entries, [len(entries) - 1]), may_narrow), given, LEFT_OVER)


def program(entries: Entries, offsets: Sequence[int], may_narrow: bool, data: Data, functions: Functions) -> Program:
    """For the machine that is being planned for. `offsets` are those of `add_weights`."""
    launches, results = draft.drafted(lambda: add_launches(entries, may_narrow))
    places = linking.Places(launches, results, 1 + len(offsets))
    blocks = [(ARENA, 0), (INPUT, 0), *((WEIGHTS, offset) for offset in offsets), (OUTPUT, 0)]

    def address(buffer: Buffer) -> Address:
        if buffer.slot.constant is not None:
            return DATA, data.shared(buffer.slot.constant) + buffer.offset
        number, offset = places.of[buffer.slot]
        return blocks[number][0], blocks[number][1] + offset + buffer.offset

    steps = [
        executable.encoded(
            linking.instruction(launch, address, linking.useful_threads(launch), (ARENA, places.scratch)),
            functions.number(machine.target(), launch.routine, launch.spec),
        )
        for launch in launches
    ]
    start = data.words(word for step in steps for word in step) // 8
    return Program(
        start,
        start + sum(map(len, steps)),
        any(launch.routine is None for launch in launches),
        places.scratch,
        max(map(linking.scratch_bytes, launches)),
        max(map(executable.frame_length, steps)),
    )
