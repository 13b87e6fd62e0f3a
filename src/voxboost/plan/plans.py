"""`Plan`, which gives a list of launches their memory and runs them."""

import contextlib
import itertools
import threading
import time
from collections.abc import Callable, Iterator, Sequence

import torch

from voxboost.core import recorder, torch_versions
from voxboost.core.arithmetic import round_up
from voxboost.plan import allocation, draft, linking, placement, releasing, threads
from voxboost.plan.buffers import Buffer, Slot
from voxboost.plan.draft import Launch
from voxboost.runtime.executable import FIRST_GIVEN_BLOCK, NUMBERS, Address, Executable, Instruction

LARGEST_KEPT_ARENA = 64 << 20  # by each thread, between runs
_kept = threading.local()
Origins = Sequence[recorder.Origin] | None  # which sections refer to


class Plan:
    """Its blocks of memory are an arena, the tensors that it is given, and its results."""

    def __init__(self, emit: Callable[[], Sequence[Buffer] | None], given: int) -> None:
        """`emit` adds the launches and gives the results. Each is all of a new slot, or one of the `given` buffers."""
        launches, results = draft.drafted(lambda: emit() or ())
        brought = {each.slot for launch in launches for each in launch.buffers() if each.slot.given is not None}
        for slot in brought if any(launch.routine is None for launch in launches) else ():
            slot.is_spent = False  # so that another plan can start again where this one stops
        self.spends_inputs = any(slot.is_spent for slot in brought)
        places, self._arena = linking.Places(launches, results, given), Slot(0)
        uses, self._places = places.uses, {**places.of, self._arena: (linking.ARENA, 0)}
        self._allocated, self._results, self._scratch = places.allocated, places.results, places.scratch
        self._constants = [each.slot.constant for launch in launches for each in launch.buffers()]  # kept alive
        scratch = (_threads(each) * linking.scratch_bytes(each) for each in launches)
        self.arena_bytes = self._scratch + max(scratch, default=0)

        spent = {slot: uses[slot] for slot in uses if slot.given is not None and slot.is_spent}
        spent = {slot: spent[slot] for slot in spent if slot.given not in self._results}
        if self.arena_bytes > LARGEST_KEPT_ARENA:
            self._arena.nbytes = self.arena_bytes
            spent[self._arena] = [use.moved(offset) for slot, offset in places.offsets.items() for use in uses[slot]]
        self._link(list(_with_releases(launches, spent)))

    def _link(self, launches: Sequence[Launch]) -> None:
        self._executable = Executable(list(map(self._step, launches)), threads.openmp())
        self._reported = [
            (each.routine and each.routine.short_name, each.context._replace(flag=None, overwritable=None))
            for each in launches
        ]
        del self._places

    def _address(self, buffer: Buffer) -> Address:
        if buffer.slot.constant is not None:
            return NUMBERS, buffer.slot.constant.buffer_info()[0] + buffer.offset
        block, offset = self._places[buffer.slot]
        return FIRST_GIVEN_BLOCK + block, offset + buffer.offset

    def _step(self, launch: Launch) -> Instruction:
        return linking.instruction(launch, self._address, _threads(launch), (FIRST_GIVEN_BLOCK, self._scratch))

    def __len__(self) -> int:
        return len(self._reported)

    def __call__(self, given: Sequence[torch.Tensor], origins: Origins = None) -> list[torch.Tensor]:
        """The tensors must have the shapes, strides and dtypes that it was made for."""
        tensors = [*given, *itertools.starmap(allocation.allocate, self._allocated)]
        is_kept = self.arena_bytes <= LARGEST_KEPT_ARENA
        arena = vars(_kept).pop("arena", None)  # so that a signal's handler, which may run a plan too, finds none
        if arena is None or len(arena) < self.arena_bytes:
            del arena
            arena = allocation.flat(round_up(self.arena_bytes + 1, 2 * allocation.HUGE_PAGE), torch.uint8)
        self._run([arena.data_ptr(), *[each.data_ptr() for each in tensors]], origins)
        if is_kept:
            _kept.arena = arena
        return [tensors[position] for position in self._results]

    def _run(self, addresses: Sequence[int], origins: Origins) -> None:
        if recorder.is_on() or torch_versions.is_profiling():
            self._run_reporting(self._executable.stepper(addresses), origins)
        else:
            self._executable.run(addresses)

    def _run_reporting(self, take_step: Callable[[int], bool], origins: Origins) -> None:
        summary = recorder.PlanSummary(len(self), self.arena_bytes)
        is_profiling, nothing = torch_versions.is_profiling(), contextlib.nullcontext()
        for section, launches in itertools.groupby(enumerate(self._reported), key=lambda each: each[1][1].section):
            with (
                recorder.step(section.label, origins[section.origin] if origins else None)
                if section
                else nothing as own
            ):
                if own and section:
                    own.fused, own.products, own.plan = [*section.fused], section.products, summary
                step = recorder.open_step()
                for number, (name, context) in launches:
                    start = time.perf_counter()
                    with torch.profiler.record_function(f"voxboost::{name}") if is_profiling else nothing:
                        has_run = take_step(number)
                    if step and has_run:
                        step.note_launch(str(name), time.perf_counter() - start, context.method, context.conversion)


def _threads(launch: Launch) -> int:
    return min(threads.count(), linking.useful_threads(launch))


def _with_releases(launches: Sequence[Launch], spent: dict[Slot, list[placement.Use]]) -> Iterator[Launch]:
    finished: dict[int, list[Buffer]] = {}  # by the last launch that touches them
    for slot, uses in spent.items():
        if releasing.IS_POSSIBLE and slot.nbytes >= releasing.LEAST_SLOT_BYTES:
            for number, start, stop in placement.finished_runs(uses, releasing.LEAST_BYTES):
                finished.setdefault(number, []).append(Buffer(slot, start, (stop - start,), (1,), torch.uint8))
    for number, launch in enumerate(launches):
        yield launch
        for memory in finished.get(number, ()) if number + 1 < len(launches) else ():
            yield releasing.launch(memory)._replace(context=draft.Context(section=launch.context.section))
