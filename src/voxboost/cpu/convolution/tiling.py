"""Where each tile reads and writes.

Tables of offsets carry all of a convolution's geometry, so that its kernel knows nothing of sizes,
padding, dilation or strides, and serves every scan.
"""

import itertools
import math
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from voxboost.core.arithmetic import ceil_div
from voxboost.core.geometry import Axis, Convolution, padded_position
from voxboost.cpu.convolution.algorithms import Scheme, footprint
from voxboost.jit.builder import Builder, unravel
from voxboost.jit.machine import CACHE_LINE
from voxboost.jit.values import Index, Pointer, Value

ABSENT = -(1 << 60)  # any sum of offsets that includes it is negative
_HEADER = 6  # the tile count of each axis, then `Grid`'s batch_stride, ahead and run
_PREFETCHED_VOXELS = 4

Positions = list[int | None]  # of voxels along one axis; None is outside the volume
Span = tuple[Positions, Positions]  # a tile's inputs and outputs
Prefetcher = Callable[[Value, Value, Value], None]  # takes a point


def tile_count(axis: Axis, scheme: Scheme) -> int:
    """Tiles along an axis; an estimate for convolutions that are transposed, strided and dilated at once."""
    interleaved = axis.dilation // math.gcd(axis.stride, axis.dilation)
    whole, rest = divmod(axis.output, footprint(scheme)[1] * interleaved)
    return whole * interleaved + min(rest, interleaved)


class Lines(NamedTuple):
    """The tiles along one axis. A dilated convolution's lie on interleaved grids."""

    grids: list[list[Span]]  # the neighbouring tiles of each
    step: int  # of a tile's inputs, this many are not the next tile's too


def lines(axis: Axis, scheme: Scheme, padding_mode: str) -> Lines:
    window, written_count = footprint(scheme)
    interleaved = axis.dilation // math.gcd(axis.stride, axis.dilation)
    period = scheme.tile * interleaved
    if scheme.transposed:
        start = axis.padding // axis.stride
        periods = range(-2, ceil_div(axis.output, period * axis.stride) + 1)
        reads = [position * interleaved for position in window]
        steps = (divmod(i, scheme.gaps + 1) for i in range(written_count))
        writes = [(scheme.first_output + step) * axis.dilation + gap - axis.padding for step, gap in steps]
        read_stride, write_stride = 1, axis.stride
    else:
        start, periods = 0, range(ceil_div(axis.output, period))
        reads = [position * axis.dilation - axis.padding for position in window]
        writes = [i * interleaved for i in range(written_count)]
        read_stride, write_stride = axis.stride, 1
    grids: list[list[Span]] = [[] for _ in range(interleaved)]
    for grid, index in itertools.product(range(interleaved), periods):
        origin = start + index * period + grid
        written = [padded_position(origin * write_stride + i, axis.output, "zeros") for i in writes]
        if any(position is not None for position in written):
            read = [padded_position(origin * read_stride + i, axis.input, padding_mode) for i in reads]
            grids[grid].append((read, written))
    following = [position + period * read_stride for position in reads]
    step = next(step for step in range(1, len(reads) + 1) if reads[step:] == following[: len(reads) - step])
    return Lines(list(filter(None, grids)), step)


def _in_memory_order(grids: list[list[Span]]) -> list[Span]:
    return [tile for tiles in itertools.zip_longest(*grids) for tile in tiles if tile]


def offsets(tiles: Iterable[Positions], stride: int) -> Iterator[int]:
    return (ABSENT if position is None else position * stride for tile in tiles for position in tile)


class Tables(NamedTuple):
    tiles: int
    reads: list[array]  # for each source
    writes: array


def tables(
    geometry: Convolution, schemes: Sequence[Scheme], sources: Sequence[Sequence[int]], output: Sequence[int]
) -> Tables:
    """From the strides of each source, and of the output."""
    pairs = zip(geometry.axes, schemes, strict=True)
    by_axis = [_in_memory_order(lines(*pair, geometry.padding_mode).grids) for pair in pairs]
    counts = list(map(len, by_axis))

    def table(side: int, strides: Sequence[int]) -> array:
        axis, tile = geometry.axes[2], schemes[2].tile
        step = tile * axis.stride if bool(side) == geometry.transposed else tile
        ahead = max(step if axis.dilation == 1 else 1, _PREFETCHED_VOXELS) * strides[4]
        run = step * strides[4] if axis.dilation == geometry.groups == 1 else 0
        words = array("q", [*counts, strides[0], ahead, run])
        for spans, stride in zip(by_axis, strides[2:], strict=True):
            words.extend(offsets((span[side] for span in spans), stride))
        return words

    return Tables(geometry.batch * math.prod(counts), [table(0, each) for each in sources], table(1, output))


class Tile(NamedTuple):
    """One tile's voxels, inside a kernel."""

    sample: Value
    start: Value  # the sample's offset
    origin: Pointer  # and its address
    depth: Pointer  # this tile's offsets along each axis
    height: Pointer
    width: Pointer
    outside: Pointer  # stands in for voxels that do not exist
    ahead: Value  # from a voxel to its counterpart in a later tile, for prefetching

    def offsets(self, depth: Index, height: Index, length: int) -> list[Value]:
        """Of a row's voxels from the origin. They are negative outside the volume."""
        start = self.depth[depth] + self.height[height]
        return [start + self.width[i] for i in range(length)]

    def at(self, offsets: Sequence[Value]) -> list[Pointer]:
        return [(self.origin + offset).where(offset >= 0, self.outside) for offset in offsets]

    def row(self, depth: Index, height: Index, length: int) -> list[Pointer]:
        return self.at(self.offsets(depth, height, length))


class Grid:
    """Walks one side's table inside a kernel. `lengths` gives a tile's voxels along each axis."""

    def __init__(self, k: Builder, table: Pointer, lengths: Sequence[int], outside: Pointer) -> None:
        self.k, self.lengths, self.outside = k, lengths, outside
        self.counts = [table[axis] for axis in range(3)]
        self.batch_stride, self.ahead = table[3], table[4]
        self.run = table[5]  # elements that each tile adds to a row, or 0 if its rows have gaps
        self.starts = [table + _HEADER]
        for count, length in zip(self.counts[:2], lengths, strict=False):
            self.starts.append(self.starts[-1] + count * length)

    def tile(self, volume: Pointer, number: Value) -> Tile:
        sample, *corner = unravel(number, *self.counts)
        depth, height, width = (
            table + index * length for table, index, length in zip(self.starts, corner, self.lengths, strict=True)
        )
        start = sample * self.batch_stride
        return Tile(sample, start, volume + start, depth, height, width, self.outside.cast(volume.dtype), self.ahead)

    def tiles(self, volume: Pointer, first: Value, count: Value) -> Iterator[tuple[Value, Tile]]:
        for i, (tile,) in tiles_side_by_side([self], [volume], first, count):
            yield i, tile

    def prefetcher(self, volume: Pointer, first: Value, count: Value, parts: int) -> Prefetcher:
        """Fetches the rows of a later block of tiles, a part at each point, while the processor only multiplies."""
        k, tile, pair = self.k, self.tile(volume, first), 2 * CACHE_LINE // volume.itemsize
        length = (count * self.run + parts * pair - 1) // (parts * pair) * pair

        def prefetch(d: Value, h: Value, part: Value) -> None:
            with k.when((d < self.lengths[0]) & (h < self.lengths[1])):
                start = tile.origin + tile.depth[d] + tile.height[h] + tile.width[0].maximum(0) + part * length
                for offset in k.range(0, length, pair):
                    (start + offset).prefetch(level=2)
                    (start + offset + pair // 2).prefetch(level=2)

        return prefetch


def tiles_side_by_side(
    grids: Sequence[Grid], volumes: Sequence[Pointer], first: Value, count: Value
) -> Iterator[tuple[Value, list[Tile]]]:
    """Numbers `count` consecutive tiles from 0, each with its part of every volume. It divides only once for a row."""
    k, row, length = grids[0].k, grids[0].counts[2], grids[0].lengths[2]
    done = k.variable(0)
    for start in k.until(done, count):
        leftmost = [grid.tile(volume, first + start) for grid, volume in zip(grids, volumes, strict=True)]
        run = (row - (first + start) % row).minimum(count - start)
        for i in k.range(run):
            yield start + i, [tile._replace(width=tile.width + i * length) for tile in leftmost]
        done.value = start + run
