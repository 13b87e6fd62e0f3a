"""The memory planner. It follows each part of a slot, so a result that is written in slabs can lie over its input."""

import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from voxboost.core.arithmetic import round_up
from voxboost.jit.machine import CACHE_LINE
from voxboost.plan.buffers import Slot
from voxboost.plan.draft import Launch

_LEAST_SHARED_BYTES = 1 << 14  # smaller slots each get a place of their own, which saves most of the search


class Use(NamedTuple):
    """Some bytes, and the first and the last launch that touch them."""

    start: int
    stop: int
    first: int
    last: int

    def moved(self, offset: int) -> "Use":
        return Use(self.start + offset, self.stop + offset, self.first, self.last)


def merge_overwritten(launches: Sequence[Launch], results: Collection[Slot]) -> dict[Slot, Slot]:
    """For each result that may replace an operand which nothing reads later, the slot that it then shares."""
    merged: dict[Slot, Slot] = {}
    last_use = {buffer.slot: number for number, launch in enumerate(launches) for buffer in launch.buffers()}
    for number, launch in enumerate(launches):
        y, operands = launch.context.overwritable or (None, ())
        for x in operands:
            is_free = x.slot.is_spent and x.slot not in results and last_use.get(x.slot) == number
            is_only_view = all(each == x for each in launch.buffers() if each.slot is x.slot)
            if y and is_free and is_only_view and replace(x, slot=y.slot) == y and x.slot.nbytes == y.slot.nbytes:
                merged[y.slot] = merged.get(x.slot, x.slot)
                break
    return merged


def uses_of(launches: Sequence[Launch], merged: dict[Slot, Slot]) -> dict[Slot, list[Use]]:
    touches: dict[Slot, list[Use]] = {}
    for number, launch in enumerate(launches):
        for buffer in launch.buffers():
            if buffer.slot.constant is None:
                touch = Use(buffer.offset, buffer.end, number, number)
                touches.setdefault(merged.get(buffer.slot, buffer.slot), []).append(touch)
    return {slot: list(_disjoint(each)) for slot, each in touches.items()}


def _disjoint(uses: Sequence[Use]) -> Iterator[Use]:
    for start, stop in itertools.pairwise(sorted({edge for use in uses for edge in use[:2]})):
        if covering := [use for use in uses if use.start <= start < use.stop]:
            yield Use(start, stop, min(use.first for use in covering), max(use.last for use in covering))


def place(uses: dict[Slot, list[Use]]) -> tuple[dict[Slot, int], int]:
    """Each slot's offset in an arena, and the arena's size. The largest go first, each where it adds least."""
    offsets: dict[Slot, int] = {}
    placed: list[Use] = []
    low = high = 0
    for slot in sorted(uses, key=lambda each: -each.nbytes):
        size, offset = round_up(slot.nbytes, CACHE_LINE), high
        if size >= _LEAST_SHARED_BYTES:
            growths = ((max(high, at + size) - min(low, at), at) for at in _free_offsets(uses[slot], placed, low))
            offset = min(growths)[1]
            placed += (use.moved(offset) for use in uses[slot])
        offsets[slot], low, high = offset, min(low, offset), max(high, offset + size)
    return {slot: offset - low for slot, offset in offsets.items()}, high - low


def _free_offsets(own: Sequence[Use], placed: Sequence[Use], low: int) -> Iterator[int]:
    """Both ends of each run of offsets at which a slot collides with nothing, and `low` if that is in one."""
    collisions = sorted(  # the offsets that lie strictly between each pair
        (-round_up(mine.stop - other.start, CACHE_LINE), round_up(other.stop - mine.start, CACHE_LINE))
        for mine in own
        for other in placed
        if mine.first <= other.last and other.first <= mine.last
    )
    if not any(start < low < stop for start, stop in collisions):
        yield low
    reached = None
    for start, stop in collisions:
        if reached is None or reached <= start:
            yield from (start,) if reached is None else (reached, start)
        reached = stop if reached is None else max(reached, stop)
    if reached is not None:
        yield reached


def finished_runs(uses: Iterable[Use], least_bytes: int) -> Iterator[tuple[int, int, int]]:
    """A launch, and the start and stop of bytes that no later one touches, whenever enough have been added to those."""
    parts, reported = list(_disjoint(list(uses))), -1
    for number in sorted({part.last for part in parts}):
        if sum(part.stop - part.start for part in parts if reported < part.last <= number) < least_bytes:
            continue
        for is_finished, group in itertools.groupby(parts, key=lambda part: part.last <= number):
            run = list(group)
            if is_finished and any(part.last > reported for part in run):
                yield number, run[0].start, run[-1].stop
        reported = number
