"""Moves one tile between a volume and its points, one axis at a time and in place."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from voxboost.core.arithmetic import round_up
from voxboost.cpu.convolution import linear_maps
from voxboost.cpu.convolution.algorithms import Algorithm, Rows, identity
from voxboost.cpu.convolution.finishing import Results
from voxboost.cpu.convolution.tiling import Tile
from voxboost.cpu.microkernel import LINE_FLOATS, staggered
from voxboost.jit.builder import Builder
from voxboost.jit.values import Index, Pointer, Value


class Slots(NamedTuple):
    """A tile's working memory: a small volume with `pitch` floats for each of its points."""

    extents: tuple[int, ...]
    pitch: int

    @classmethod
    def of(cls, methods: Sequence[Algorithm], pitch: int, single: bool = False) -> "Slots":
        return cls(tuple(1 if single else max(method.points, method.outputs) for method in methods), pitch)

    @property
    def row(self) -> int:
        return self.extents[2] * self.pitch

    @property
    def plane(self) -> int:
        return self.extents[1] * self.row

    @property
    def tile_stride(self) -> int:
        """Leaves a spare slot, and an odd count of cache lines so that tiles fall in different sets."""
        floats = math.prod(self.extents) * self.pitch
        if floats <= 8 * LINE_FLOATS:
            return floats + self.pitch
        return staggered(floats + self.pitch)

    def offset(self, depth: Index, height: Index, width: Index) -> Index:
        return depth * self.plane + height * self.row + width * self.pitch


def pitch_for(channels: int, lanes: int) -> int:
    return round_up(channels, lanes) if channels > lanes else 1 << (channels - 1).bit_length()


def margin_floats(read: int, written: int) -> int:
    return round_up(read, LINE_FLOATS) + round_up(written, LINE_FLOATS)


def margins(k: Builder, read: int) -> tuple[Pointer, Pointer]:
    """The start of scratch: a voxel of zeros to read outside the volume, and room for what is written."""
    zeros = k.scratch()
    for offset in k.range(0, margin_floats(read, 0), k.lanes):
        (zeros + offset).store(0.0)
    return zeros, zeros + margin_floats(read, 0)


def gather(
    k: Builder,
    tile: Tile,
    maps: Sequence[Rows],
    channels: int,
    slots: Slots,
    points: Pointer,
    first_channel: int = 0,
    pending: Callable[[Value, Index, int], Callable[[Value], Value]] | None = None,
) -> None:
    """Reads a tile and transforms it into `points`, from `first_channel` of each slot on.

    `pending` gives what is to be done to the voxels first, from their sample, channel and lanes.
    """
    along_depth, along_height, along_width = maps
    depth, height, width = (len(rows[0]) for rows in maps)
    points, used = points + first_channel, min(round_up(channels, k.lanes), slots.pitch - first_channel)

    def read_row(d: Value, h: Value, voxels: Sequence[Pointer], inside: Sequence[Value] = ()) -> None:
        for channel, lanes in k.vectors(channels):
            vectors = [(voxel + channel).load(lanes) for voxel in voxels]
            for voxel in voxels[-4:]:  # the next tile shares the others with this one
                (voxel + channel + tile.ahead).prefetch(
                    level=2
                )  # in the first cache, rows would compete for a few sets
            if pending:
                vectors = list(map(pending(tile.sample, channel, lanes), vectors))
            if inside:  # padding stays zero
                vectors = [exists.choose(vector, 0.0) for exists, vector in zip(inside, vectors, strict=True)]
            stored = lanes if lanes == k.lanes else used - (channels - lanes)
            for w, vector in enumerate(linear_maps.apply(k, along_width, vectors)):
                (points + slots.offset(d, h, w) + channel).store(vector, stored)

    for d in k.range(depth):
        for h in k.range(height):
            offsets = tile.offsets(d, h, width)
            if not pending:
                read_row(d, h, tile.at(offsets))
                continue
            is_whole = functools.reduce(Value.__or__, offsets) >= 0
            with k.when(is_whole):
                read_row(d, h, [tile.origin + offset for offset in offsets])
            with k.when(~is_whole):
                read_row(d, h, tile.at(offsets), [offset >= 0 for offset in offsets])
        _transform(k, along_height, points + d * slots.plane, slots.row, len(along_width), used, slots)
    _transform_depth(k, along_depth, points, len(along_height), len(along_width), used, slots)


def scatter(
    k: Builder, tile: Tile, maps: Sequence[Rows], slots: Slots, points: Pointer, results: Results, row: Value
) -> None:
    """Transforms `points` and writes the tile, which counts in this `row` of the moments."""
    along_depth, along_height, along_width = maps
    height, width = len(along_height[0]), len(along_width[0])
    used = min(round_up(results.channels, k.lanes), slots.pitch)
    _transform_depth(k, along_depth, points, height, width, used, slots)
    for d in k.range(len(along_depth)):
        _transform(k, along_height, points + d * slots.plane, slots.row, width, used, slots)
        for h in k.range(len(along_height)):
            write = results.writer(tile.start, tile.offsets(d, h, len(along_width)), row, tile.ahead)
            for channel, lanes in k.vectors(results.channels):
                vectors = [(points + slots.offset(d, h, w) + channel).load() for w in range(width)]
                write(linear_maps.apply(k, along_width, vectors), channel, lanes)


def _transform_depth(k: Builder, rows: Rows, start: Pointer, height: int, width: int, used: int, slots: Slots) -> None:
    if width == slots.extents[2]:
        _transform(k, rows, start, slots.plane, height * width, used, slots)
    else:
        for h in k.range(height):
            _transform(k, rows, start + h * slots.row, slots.plane, width, used, slots)


def _transform(k: Builder, rows: Rows, start: Pointer, stride: int, count: int, used: int, slots: Slots) -> None:
    """Transforms `used` floats of `count` neighbouring slots, along the axis that has this stride."""
    if rows == identity(len(rows)):
        return
    runs, length = (1, count * used) if used == slots.pitch else (count, used)
    for run in k.range(runs):
        for offset, lanes in k.vectors(length):
            line = start + run * slots.pitch + offset
            vectors = [(line + i * stride).load(lanes) for i in range(len(rows[0]))]
            for i, vector in enumerate(linear_maps.apply(k, rows, vectors)):
                (line + i * stride).store(vector, lanes)
