"""Divides a result into blocks, and the blocks into tasks.

A window that crosses from one column of blocks into another is computed for both. Along a column none is, for as
long as one task goes on. So columns are as wide as memory allows, and blocks are thin, so that little is ever lost.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from voxboost.blocks import boxes, sweeping
from voxboost.blocks.boxes import Box
from voxboost.blocks.sweeping import Job, Traits
from voxboost.blocks.workers import Workers
from voxboost.windows import blending

# For a small network. Doing a window twice costs a large one more, so it gets up to four times as much, or
# sixteen times on workers that are known to have it.
_BYTES, _AREA = 1 << 30, 1 << 19
_SMALL_WEIGHT_BYTES, _MOST_GROWTH = 32e6, 4
_SHARE_OF_A_WORKER = 0.35  # of its memory. Dask stops giving work to one that holds 80%.
_LEAST_SIDE, _LEAST_DEPTH, _MOST_SIDES = 32, 64, 128
_TASK_PATCHES = 16  # the length of a task on a cluster. Longer ones would leave late workers nothing to do.
_MOST_BLOCKS = 10_000_000


class Division:
    def __init__(self, job: Job, traits: Traits) -> None:
        self._job, self._traits, self._framing, self._tiling = job, traits, job.framing, job.tiling(traits.margin)
        self._grid = job.framing.volume.shape[1:]
        self._sweep, *self._across = blending.axis_first(self._tiling.longest_axis(self._grid))
        self._ratios = [own / length for own, length in zip(self._grid, boxes.size_of(job.framing.crop), strict=True)]
        self._size = [job.framing.size[axis] for axis in job.framing.order]

    def _windows_along(self, axis: int, part: slice) -> int:
        crop, ratio = self._framing.crop[axis], self._ratios[axis]
        start, stop = max(part.start, crop.start) - crop.start, min(part.stop, crop.stop) - crop.start
        if start >= stop:
            return 0
        first, last = (min(max((each + 0.5) * ratio - 0.5, 0), self._grid[axis] - 1) for each in (start, stop - 1))
        return len(self._tiling.reaching(axis, slice(math.floor(first), math.ceil(last) + 1)))

    def windows(self, run: Sequence[Box]) -> int:
        return math.prod(itertools.starmap(self._windows_along, enumerate(self._framing.turned(boxes.around(run)))))

    def runs(self, blocks: Sequence[Box]) -> Iterator[list[Box]]:
        """Groups those that follow each other along the sweep."""
        axis, run = self._framing.order[self._sweep], list[Box]()
        for box in blocks:
            if run and (box[axis].start != run[-1][axis].stop or _without(box, axis) != _without(run[-1], axis)):
                yield run
                run = []
            run.append(box)
        if run:
            yield run

    def blocks(self, shape: Sequence[int]) -> list[Box]:
        """Column by column."""
        size, axis = self._framing.size, self._framing.order[self._sweep]
        if (count := math.prod(-(-length // side) for length, side in zip(size, shape, strict=True))) > _MOST_BLOCKS:
            raise ValueError(f"blocks of {list(shape)} would number {count:,}: make them larger")
        return sorted(boxes.pieces(boxes.whole(size), shape), key=lambda box: _without(box, axis))

    def tasks(self, blocks: Sequence[Box], workers: Workers) -> list[list[Box]]:
        """On a cluster, they cost about the same, and there are as many for each worker."""
        if not workers.is_cluster or not blocks:
            return list(self.runs(blocks))
        depth, costs = self._tiling.weights.shape[self._sweep] / self._ratios[self._sweep], []
        for turned in map(self._framing.turned, blocks):
            row = math.prod(self._windows_along(axis, turned[axis]) for axis in self._across)
            costs.append(max(row, 1) * boxes.size_of(turned)[self._sweep] / depth)
        longest = max(max(costs), _TASK_PATCHES * max(costs) * depth / self._deepest(blocks))
        total, count = sum(costs), workers.count()
        share = total / (count * math.ceil(total / (count * longest)))
        middles = (end - cost / 2 for end, cost in zip(itertools.accumulate(costs), costs, strict=True))
        groups = itertools.groupby(zip(middles, blocks, strict=True), key=lambda pair: pair[0] // share)
        return [[box for _, box in group] for _, group in groups]

    def _deepest(self, blocks: Sequence[Box]) -> int:
        return max(boxes.size_of(self._framing.turned(box))[self._sweep] for box in blocks)

    def shape(self, chunks: Sequence[int], workers: Workers) -> tuple[int, ...]:
        """Of the blocks that are done soonest, among those that fit in memory and consist of whole `chunks`."""
        growth = min(max(self._traits.weight_bytes / _SMALL_WEIGHT_BYTES, 1), _MOST_GROWTH)
        count, memory = workers.count(), workers.memory()
        growth = growth**2 if memory < math.inf else growth
        budget = min(_BYTES * growth, memory * _SHARE_OF_A_WORKER)
        steps = [boxes.rounded_up(_LEAST_SIDE, chunks[axis]) for axis in self._framing.order]
        depth = min(boxes.rounded_up(_LEAST_DEPTH, steps[self._sweep]), self._size[self._sweep])
        rows = -(-self._size[self._sweep] // depth)
        options = list(itertools.product(*(self._sides(axis, steps[axis]) for axis in self._across)))
        fitting = [pair for pair in options if self._fits([each.length for each in pair], depth, budget, growth)]
        if not fitting and not workers.is_cluster and max(chunks) > 1:  # one writer can fill a chunk in several goes
            return self.shape((1, 1, 1), workers)
        if not fitting and self._bytes([each.length for each in options[0]], depth) > _BYTES * _MOST_GROWTH:
            raise ValueError(f"workers must write whole chunks, and those of {list(chunks)} are too large for that")

        def cost(pair: Sequence[_Side]) -> tuple[float, int]:
            """The windows of the busiest worker. It starts and ends within a column, and so repeats two rows."""
            first, second = pair
            columns = first.blocks * second.blocks
            own_blocks, repeated = math.ceil(columns * rows / count), 2 if count > 1 else 0
            own_rows = own_blocks * len(self._tiling.starts[self._sweep]) / rows + repeated
            return round(own_rows * first.windows * second.windows / columns, 3), -first.length * second.length

        best = min(fitting or options[:1], key=cost)
        sides = dict(zip((self._sweep, *self._across), (depth, *(each.length for each in best)), strict=True))
        return tuple(sides[self._framing.order.index(axis)] for axis in range(3))

    def _sides(self, axis: int, step: int) -> list["_Side"]:
        length = self._size[axis]
        step = boxes.rounded_up(math.ceil(_LEAST_SIDE / self._ratios[axis]), step)
        sides = []
        for side in range(step, min(length + step, step * _MOST_SIDES), step):
            parts = boxes.cuts(slice(0, length), side)
            sides.append(_Side(min(side, length), len(parts), sum(self._windows_along(axis, each) for each in parts)))
        return sides

    def _fits(self, sides: Sequence[int], depth: int, budget: float, growth: float) -> bool:
        area = math.prod(side * self._ratios[axis] for axis, side in zip(self._across, sides, strict=True))
        return area <= _AREA * growth and self._bytes(sides, depth) <= budget

    def _bytes(self, sides: Sequence[int], depth: int) -> float:
        """Of the open slab, the rows of input, and a block with the copy that is being written."""
        job, traits, window = self._job, self._traits, self._tiling.weights.shape
        patch = [side + 2 * margin for side, margin in zip(window, traits.margin, strict=True)]
        own = {axis: side * self._ratios[axis] for axis, side in zip(self._across, sides, strict=True)}
        slab = window[self._sweep] * math.prod(own.values()) * (traits.features + 1)
        read = math.prod(min(side + 2 * patch[axis], self._grid[axis]) for axis, side in own.items())
        rows = (patch[self._sweep] + 2 * sweeping.READ_PLANES) * read * self._framing.volume.shape[0]
        block = depth * math.prod(sides) * math.prod(job.channels(traits)) * job.dtype(traits).itemsize
        return 4 * (slab + rows) + 2 * block


class _Side(NamedTuple):
    length: int
    blocks: int  # along its axis
    windows: int  # that they need along it, in all


def _without(box: Box, axis: int) -> list[int]:
    return [part.start for own, part in enumerate(box) if own != axis]
