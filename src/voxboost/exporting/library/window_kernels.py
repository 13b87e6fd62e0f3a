"""The kernels of the sliding window. All of their volumes are channels-first.

The *slab* holds the weighted sums of the planes that windows may still add to, with the weights as a last channel.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from voxboost.jit.builder import Builder, unravel
from voxboost.jit.routine import Routine
from voxboost.jit.values import Pointer, Table, Value

# A table of three numbers for each of these says where the window and the slab lie in the volume.
SIZE, CORNER, SLAB_CORNER, SLAB_SIZE = range(0, 12, 3)
PLACE_WORDS = 12
MEAN_TASK = 1 << 16  # values
_CLASSES_AT_ONCE = 8


class Patch(NamedTuple):
    """A network's input or its result. The depth of a 2D network's is its batch."""

    channels: int
    size: tuple[int, int, int]
    is_of_slices: bool

    @property
    def values(self) -> int:
        return self.channels * math.prod(self.size)

    def row(self, start: Pointer, channel: Value, depth: Value, height: Value, flips: Value) -> Pointer:
        """`flips` has a bit for each axis that is reflected."""
        depth, height = (self.reflected(axis, each, flips) for axis, each in enumerate((depth, height)))
        plane = depth * self.channels + channel if self.is_of_slices else channel * self.size[0] + depth
        return start + (plane * self.size[1] + height) * self.size[2]

    def reflected(self, axis: int, position: Value, flips: Value) -> Value:
        return (flips & (1 << axis)).equals(0).choose(position, self.size[axis] - 1 - position)


class Labelling(NamedTuple):
    features: int  # in the slab
    classes: int
    has_head: bool  # which makes the classes from the features
    threshold: float | None  # that a region's score must pass. With None, the largest class wins.


def _three(place: Pointer, first: int) -> list[Value]:
    return [place[first + axis] for axis in range(3)]


def _row_offset(size: Sequence[Value], channel: Value | int, depth: Value, height: Value) -> Value:
    return ((channel * size[0] + depth) * size[1] + height) * size[2]


def _inside(patch: Patch, place: Pointer) -> list[tuple[Value, Value]]:
    """Along each axis, the start and the stop of the window's voxels that lie in the volume."""
    axes = zip(patch.size, _three(place, CORNER), _three(place, SIZE), strict=True)
    return [((-corner).maximum(0), (size - corner).minimum(side)) for side, corner, size in axes]


@Routine
def gather(k: Builder, patch: Patch, volume: Pointer, x: Pointer, place: Table, flips: Value, is_bad: Table) -> None:
    """A task takes a plane of one channel. It sets the flag for a voxel that is not finite."""
    size, corner, (depths, heights, widths) = _three(place, SIZE), _three(place, CORNER), _inside(patch, place)
    poison = k.variable(k.integer(0).to("float"))
    for task in k.tasks():
        channel, depth = unravel(task, patch.size[0])
        for height in k.range(patch.size[1]):
            row = patch.row(x, channel, depth, height, flips)
            for width, lanes in k.vectors(patch.size[2]):
                (row + width).store(0.0, lanes)
            with k.when((depth >= depths[0]) & (depth < depths[1]) & (height >= heights[0]) & (height < heights[1])):
                source = volume + _row_offset(size, channel, corner[0] + depth, corner[1] + height) + corner[2]
                for width in k.range(*widths):
                    row[patch.reflected(2, width, flips)] = value = source[width]
                    poison.value += value * 0.0
    with k.when(poison.value.either_nan(0.0)):
        is_bad[0] = 1


@Routine
def blend(
    k: Builder, patch: Patch, y: Pointer, sums: Pointer, weights: Pointer, bells: Pointer, place: Table, flips: Value
) -> None:
    """Adds a result to the slab's `sums`. A task takes a plane of one channel, or else of the `weights`."""
    slab, (depths, heights, (first, stop)) = _three(place, SLAB_SIZE), _inside(patch, place)
    shift = [own - slabs for own, slabs in zip(_three(place, CORNER), _three(place, SLAB_CORNER), strict=True)]
    along_height, along_width = bells + patch.size[0], bells + sum(patch.size[:2])
    is_reflected = ~(flips & 4).equals(0)

    def backwards(row: Pointer, width: Value, lanes: int) -> Value:
        vector = (row + (patch.size[2] - lanes - width)).load(lanes)
        return vector.shuffle(vector, [*reversed(range(lanes)), *range(lanes, k.lanes)])

    for task in k.tasks():
        channel, depth = unravel(task, patch.size[0])
        is_weight, is_inside = channel.equals(patch.channels), (depth >= depths[0]) & (depth < depths[1])
        start = weights.where(is_weight, sums + _row_offset(slab, channel, k.integer(0), k.integer(0)))
        for height in k.range(heights[0], is_inside.choose(heights[1], 0)):
            target = start + _row_offset(slab, 0, depth + shift[0], height + shift[1]) + shift[2]
            row, factor = patch.row(y, channel, depth, height, flips), bells[depth] * along_height[height]
            for applies, read in (
                (is_weight, lambda *_: 1.0),
                (~is_weight & is_reflected, backwards),
                (~is_weight & ~is_reflected, lambda row, width, lanes: (row + width).load(lanes)),
            ):
                with k.when(applies):
                    for offset, lanes in k.vectors(stop - first):
                        width = first + offset
                        weighted = (along_width + width).load(lanes) * factor * read(row, width, lanes)
                        (target + width).store((target + width).load(lanes) + weighted, lanes)


@Routine
def label(
    k: Builder,
    spec: Labelling,
    slab: Pointer,
    head: Pointer,
    numbers: Table,
    labels: Pointer,
    place: Table,
    done: Table,
    is_bad: Table,
) -> None:
    """Of the part of the slab whose size is `done`, a row to a task. `numbers` has each class's label.

    `head` has each class's bias, and then its weight for each feature.
    """
    size, extent, corner = (_three(place, each) for each in (SIZE, SLAB_SIZE, SLAB_CORNER))
    channel_stride, features, poison = extent[0] * extent[1] * extent[2], k.scratch(), k.variable(k.vector(0.0))

    def choose(scores: Sequence[Value], first_class: Value) -> None:
        for i, score in enumerate(scores):
            wins = score > (best.value if spec.threshold is None else spec.threshold)
            best.value, poison.value = best.value.maximum(score), poison.value + score * 0.0
            chosen.value = wins.choose(numbers[first_class + i].to("i32"), chosen.value)

    def through_head(first_class: Value, count: int) -> list[Value]:
        rows = [head + (first_class + i) * (1 + spec.features) for i in range(count)]
        totals = [k.variable(k.vector(row[0])) for row in rows]
        for feature in k.range(spec.features):
            vector = (features + feature * k.lanes).load()
            for total, row in zip(totals, rows, strict=True):
                total.value += vector * row[1 + feature]
        return [total.value for total in totals]

    for task in k.tasks():
        depth, height = unravel(task, done[1])
        row = slab + _row_offset(extent, 0, depth, height)
        target = labels.cast("int16") + _row_offset(size, 0, corner[0] + depth, corner[1] + height) + corner[2]
        for width, lanes in k.vectors(done[2]):
            weight = (row + spec.features * channel_stride + width).load(lanes)
            # Ones past the row's end. With AVX-512, LLVM 22 gets those lanes wrong if a comparison picks them.
            weight = weight.shuffle(k.vector(1.0), [lane if lane < lanes else k.lanes for lane in range(k.lanes)])
            for feature in k.range(spec.features):
                (features + feature * k.lanes).store((row + feature * channel_stride + width).load(lanes) / weight)
            best, chosen = k.variable(k.vector(-math.inf)), k.variable(k.vector(0, "i32"))
            for first_class, count in k.blocks(spec.classes, _CLASSES_AT_ONCE if spec.has_head else 1):
                scores = (
                    through_head(first_class, count) if spec.has_head else [(features + first_class * k.lanes).load()]
                )
                choose(scores, first_class)
            (target + width).store(chosen.value.to("i16"), lanes)
    with k.when(poison.value.either_nan(0.0).any()):
        is_bad[0] = 1


@Routine
def advance(k: Builder, spec: None, slab: Pointer, blocks: Value, length: Value, dropped: Value) -> None:
    """In each block of values, moves the rest over the first that are `dropped`, and puts zeros after them.

    A task takes the blocks of one channel.
    """
    for channel in k.tasks():
        for block in k.range(channel * blocks, (channel + 1) * blocks):
            start, kept = slab + block * length, length - dropped
            for i, lanes in k.vectors(kept):
                (start + i).store((start + dropped + i).load(lanes), lanes)
            for i, lanes in k.vectors(dropped):
                (start + kept + i).store(0.0, lanes)


@Routine
def average(k: Builder, spec: tuple[int, int], mean: Pointer, y: Pointer, member: Value) -> None:
    """Adds one member's share to an ensemble's result. `spec` is the number of values, and that of the members."""
    values, members = spec
    for task in k.tasks():
        for offset, lanes in k.vectors((values - task * MEAN_TASK).minimum(MEAN_TASK)):
            at = task * MEAN_TASK + offset
            share = (y + at).load(lanes) / members
            with k.when(member.equals(0)):
                (mean + at).store(share, lanes)
            with k.when(member > 0):
                (mean + at).store((mean + at).load(lanes) + share, lanes)
