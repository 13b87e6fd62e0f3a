"""Works out what each rank must fetch to compute its part of a windowed operator, and what it can do meanwhile."""

import functools
import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple, Protocol

import torch

from voxboost.core.arithmetic import round_up
from voxboost.core.geometry import padded_position
from voxboost.distributed.team import Place, part_of

_TILE = 4  # a border that is whole Winograd tiles thick wastes no arithmetic
LEAST_INTERIOR = 16  # planes; a thinner interior does not repay transforming the weights once more

Runs = list[tuple[slice, slice]]  # along one axis: where in the target, and where in the source
Mapping3D = Sequence[Runs]


class Reach(Hashable, Protocol):
    """What an operator reads along one axis."""

    @property
    def input(self) -> int: ...
    @property
    def output(self) -> int: ...
    def positions(self, outputs: range) -> Sequence[int]:
        """Ascending, and never none. Any outside the volume are padding that the mode maps back inside."""


class Region(NamedTuple):
    """A box of outputs, and the block of inputs from which it is computed."""

    outputs: Sequence[range]
    within: tuple[slice, ...]  # the same box, in this rank's part of the output
    positions: Sequence[Sequence[int]]
    parts: dict[Place, Mapping3D] | None  # how to fill the block; None if it is this rank's shard as it is


class Exchange(NamedTuple):
    regions: list[Region]  # the interior first, if there is one
    outgoing: dict[Place, Mapping3D]  # from this rank's shard into each message
    incoming: dict[Place, Sequence[int]]  # each message's size


def size_of(mapping: Mapping3D) -> list[int]:
    return [runs[-1][0].stop for runs in mapping]


def copy(target: torch.Tensor, source: torch.Tensor, mapping: Mapping3D) -> None:
    for (d, from_d), (h, from_h), (w, from_w) in itertools.product(*mapping):
        target[:, :, d, h, w] = source[:, :, from_d, from_h, from_w]


def add_back(target: torch.Tensor, source: torch.Tensor, mapping: Mapping3D) -> None:
    """The gradient of `copy`: adds what it would have written back to where it read."""
    for (d, from_d), (h, from_h), (w, from_w) in itertools.product(*mapping):
        source[:, :, from_d, from_h, from_w] += target[:, :, d, h, w]


def _runs(pairs: Sequence[tuple[int, int]]) -> Runs:
    """Joins neighbouring pairs of a target and a source position."""
    groups = itertools.groupby(enumerate(pairs), lambda item: (item[1][0] - item[0], item[1][1] - item[0]))
    runs = ([pair for _, pair in group] for _, group in groups)
    return [(slice(run[0][0], run[-1][0] + 1), slice(run[0][1], run[-1][1] + 1)) for run in runs]


class _Line:
    """One axis, as one rank sees it."""

    def __init__(self, reach: Reach, mode: str, parts: int, index: int) -> None:
        self.reach, self._mode, self.parts, self.index = reach, mode, parts, index
        self.own, self.outputs = part_of(reach.input, parts, index), part_of(reach.output, parts, index)
        self.fetched = [self.passed(giver, index) for giver in range(parts)]

    def sources(self, positions: Sequence[int]) -> list[int | None]:
        return [padded_position(position, self.reach.input, self._mode) for position in positions]

    def passed(self, giver: int, taker: int) -> list[int]:
        """The inputs in one part that the outputs of another read."""
        outputs, held = part_of(self.reach.output, self.parts, taker), part_of(self.reach.input, self.parts, giver)
        needed = set(self.sources(self.reach.positions(outputs))) if outputs else set()
        return [position for position in held if position in needed]

    def interior(self) -> range:
        """The outputs that need nothing but the shard."""
        local = [
            i for i in self.outputs if all(position in self.own for position in self.reach.positions(range(i, i + 1)))
        ]
        if len(local) == len(self.outputs):
            return self.outputs
        if not local or local[-1] - local[0] >= len(local):
            return range(0)
        start = self.outputs.start + round_up(local[0] - self.outputs.start, _TILE)
        inner = range(start, self.outputs.stop - round_up(self.outputs[-1] - local[-1], _TILE))
        return inner if len(inner) >= LEAST_INTERIOR else range(0)


@functools.lru_cache(512)
def plan(reaches: tuple[Reach, ...], mode: str, parts: Place, place: Place) -> Exchange:
    lines = [_Line(reach, mode, *pair) for reach, *pair in zip(reaches, parts[2:], place[2:], strict=True)]
    outgoing: dict[Place, Mapping3D] = {}
    incoming: dict[Place, Sequence[int]] = {}
    given = [[line.passed(line.index, taker) for taker in range(line.parts)] for line in lines]
    for other in itertools.product(*map(range, parts[2:])):
        sent = [each[index] for each, index in zip(given, other, strict=True)]
        size = [len(line.fetched[index]) for line, index in zip(lines, other, strict=True)]
        if other != place[2:] and all(sent):
            outgoing[place[:2] + other] = [
                _runs([(i, position - line.own.start) for i, position in enumerate(each)])
                for line, each in zip(lines, sent, strict=True)
            ]
        if other != place[2:] and all(size):
            incoming[place[:2] + other] = size
    return Exchange(list(_regions(lines, place, [place, *incoming])), outgoing, incoming)


def _regions(lines: Sequence[_Line], place: Place, holders: Sequence[Place]) -> Iterator[Region]:
    whole, inner = [line.outputs for line in lines], [line.interior() for line in lines]
    borders = [whole]
    if all(inner):
        yield Region(inner, _within(inner, whole), [line.own for line in lines], None)
        borders = [
            [*inner[:axis], side, *whole[axis + 1 :]]
            for axis in range(3)
            for side in (range(whole[axis].start, inner[axis].start), range(inner[axis].stop, whole[axis].stop))
        ]
    for outputs in filter(all, borders):
        positions = [line.reach.positions(each) for line, each in zip(lines, outputs, strict=True)]
        parts = {holder: _filling(lines, positions, holder, holder == place) for holder in holders}
        yield Region(outputs, _within(outputs, whole), positions, {at: each for at, each in parts.items() if all(each)})


def _filling(lines: Sequence[_Line], positions: Sequence[Sequence[int]], holder: Place, is_own: bool) -> Mapping3D:
    """From this rank's shard, or from another's message, into a block."""
    mapping = []
    for line, wanted, index in zip(lines, positions, holder[2:], strict=True):
        held: dict[int | None, int] = {
            position: i for i, position in enumerate(line.own if is_own else line.fetched[index])
        }
        mapping.append(_runs([(i, held[source]) for i, source in enumerate(line.sources(wanted)) if source in held]))
    return mapping


def _within(outputs: Sequence[range], whole: Sequence[range]) -> tuple[slice, ...]:
    spatial = (slice(part.start - own.start, part.stop - own.start) for part, own in zip(outputs, whole, strict=True))
    return slice(None), slice(None), *spatial
