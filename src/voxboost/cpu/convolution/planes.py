"""Moves a box of patches between a volume and its *planes*, one for each point along the depth.

Each voxel of a patch is loaded, normalised, activated and transformed once, however many tiles share it.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from voxboost.core.arithmetic import round_up
from voxboost.cpu.convolution import linear_maps
from voxboost.cpu.convolution.algorithms import Rows
from voxboost.cpu.convolution.finishing import Results
from voxboost.cpu.convolution.patches import Box, Patch, Patches
from voxboost.cpu.microkernel import Matrix
from voxboost.cpu.sources import Reader
from voxboost.jit.builder import Builder
from voxboost.jit.values import Index, Pointer, Value

Encoding = Callable[[Value], Value]


class Part(NamedTuple):
    """A volume that gives some of the planes' channels."""

    volume: Pointer
    patches: Patches
    channels: range
    pending: Callable[[Value, Index, int], Callable[[Value], Value]] | None = None


def parts_of(k: Builder, readers: Sequence[Reader], group: Value, inputs: int) -> list[Part]:
    """Sources side by side, or else one group of a single source."""
    parts, first = [], 0
    for reader in readers:
        channels = range(first, first := first + min(reader.spec.channels, inputs))
        parts.append(
            Part(
                reader.volume + group * inputs, Patches(k, reader.table), channels, reader.pending_from(group * inputs)
            )
        )
    return parts


class Planes(NamedTuple):
    """One side of a box. Within a plane, the patches' rows of voxels follow each other."""

    k: Builder
    patches: Patches
    points: Matrix  # a row for each plane
    row: Value  # floats from one row of voxels to the next
    pitch: int  # and from voxel to voxel

    def place(self, patch: Value, row: Index, voxel: Index = 0) -> Value:
        """In any plane, for a patch's number in the box."""
        return (patch * self.patches.height.most_voxels + row) * self.row + voxel * self.pitch

    def read(self, box: Box, parts: Sequence[Part], along_depth: Rows, encoding: Encoding | None = None) -> None:
        """Voxels outside the volume are zero, and so are the lanes after the last channel."""
        for part in parts:
            for i, patch in part.patches.of(box):
                self._read(i, patch, part, along_depth, encoding or (lambda value: value))

    def _read(self, i: Value, patch: Patch, part: Part, along_depth: Rows, encoding: Encoding) -> None:
        k, channels = self.k, part.channels
        depths = [patch.depth.offsets[d] for d in range(len(along_depth[0]))]
        starts = [part.volume + (patch.origin + depth.maximum(0)) for depth in depths]
        is_whole = functools.reduce(Value.__or__, depths) >= 0
        padded = min(round_up(channels.stop, k.lanes), self.pitch) - channels.start
        written = min(round_up(len(channels), k.lanes), padded)

        def read_column(offset: Value, inside: Sequence[Value], target: Matrix) -> None:
            for channel, lanes in k.vectors(len(channels)):
                values = [(start + offset + channel).load(lanes) for start in starts]
                if part.pending:
                    values = list(map(part.pending(patch.sample, channel, lanes), values))
                if inside:  # padding stays zero
                    values = [exists.choose(value, 0.0) for exists, value in zip(inside, values, strict=True)]
                stored = lanes if lanes == k.lanes else lanes + written - len(channels)
                for point, value in enumerate(linear_maps.apply(k, along_depth, values)):
                    target.at(point, channel).store(encoding(value), stored)
            for plane in k.range(len(along_depth) if padded > written else 0):
                target.at(plane, written).store(0.0, padded - written)

        for h in k.range(patch.height.voxels):
            for offset, place in self._row(i, patch, h):
                target = place.after(0, channels.start)
                with k.when((offset >= 0) & is_whole):
                    read_column(offset, (), target)
                if len(depths) > 1:
                    with k.when((offset >= 0) & ~is_whole):
                        read_column(offset, [depth >= 0 for depth in depths], target)
                with k.when((offset < 0) | (functools.reduce(Value.__and__, depths) < 0)):
                    for plane in k.range(len(along_depth)):
                        for channel, lanes in k.vectors(padded):
                            target.at(plane, channel).store(0.0, lanes)

    def write(self, box: Box, along_depth: Rows, results: Results) -> None:
        k = self.k
        for i, patch in self.patches.of(box):
            depths = [patch.depth.offsets[d] for d in range(len(along_depth))]
            for h in k.range(patch.height.voxels):
                for offset, place in self._row(i, patch, h):
                    with k.when(offset >= 0):
                        write = results.writer(patch.origin + offset, depths, patch.number)
                        for channel, lanes in k.vectors(results.channels):
                            values = [place.at(point, channel).load() for point in range(len(along_depth[0]))]
                            write(linear_maps.apply(k, along_depth, values), channel, lanes)

    def _row(self, i: Value, patch: Patch, h: Value) -> Iterator[tuple[Value, Matrix]]:
        """Each voxel's offset within a plane of its volume, and its points by channels."""
        offset, points = patch.height.offsets[h], self.points.after(0, self.place(i, h))
        for w in self.k.range(patch.width.voxels):
            yield offset + patch.width.offsets[w], points.after(0, w * self.pitch)
