"""Direct convolution for a network's ends, whose few channels would leave most of a vector empty.

Here vectors run along the width. A tile is copied into one small plane for each channel, with the
phases of a stride apart, so that every tap reads and writes consecutive floats.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from voxboost.core.arithmetic import even_block, round_up
from voxboost.cpu import layout
from voxboost.cpu.activation import EpilogueSpec
from voxboost.cpu.convolution import direct, transforms
from voxboost.cpu.convolution.algorithms import Scheme, direct_products, footprint
from voxboost.cpu.convolution.direct import INPUT, OUTPUT, TAP
from voxboost.cpu.convolution.finishing import Finisher, Results
from voxboost.cpu.convolution.tiling import Grid, Tile
from voxboost.cpu.sources import Reader, SourceSpec
from voxboost.jit.builder import Builder
from voxboost.jit.values import Index, Pointer, Real, Table, Value
from voxboost.plan.kernel import Kernel

_REGISTERS = 16


class Shape(NamedTuple):
    schemes: tuple[Scheme, ...]  # the width's tile is a whole number of vectors
    inputs: int
    outputs: int

    @property
    def phases(self) -> int:
        """Outputs along the width for each step of its tile."""
        return footprint(self.schemes[2])[1] // self.schemes[2].tile

    def reading_order(self) -> list[int]:
        """A row's inputs, as the patch holds them."""
        width, positions = self.schemes[2], footprint(self.schemes[2])[0]
        period = 1 if width.transposed else width.stride
        return sorted(range(len(positions)), key=lambda i: (positions[i] % period, positions[i]))

    def taps_of(self, phase: int) -> Iterator[tuple[int, int]]:
        """Each tap of a phase's first output, and where in the patch's row it reads."""
        order = self.reading_order()
        return ((tap, order.index(input)) for output, tap, input in direct_products(self.schemes[2]) if output == phase)

    def floats(self, lanes: int) -> tuple[int, int, int]:
        """Of scratch: the margins, the patch, and one row of results."""
        (depth, height, width), written = direct.extents(self.schemes)
        patch = depth * height * self.inputs * round_up(width, lanes)
        return (
            transforms.margin_floats(self.inputs, Results.floats(self.outputs)),
            patch,
            written[2] * round_up(self.outputs, lanes),
        )


class Spec(NamedTuple):
    shape: Shape
    sources: tuple[SourceSpec, ...]
    output_dtype: torch.dtype
    epilogue: EpilogueSpec


class _Planes:
    """A tile's inputs as [depth][height][channel][width], and one row of its results as [channel][phase][width]."""

    def __init__(self, k: Builder, shape: Shape) -> None:
        self.k, self.shape, (self.read, self.written) = k, shape, direct.extents(shape.schemes)
        margins, patch, _ = shape.floats(k.lanes)
        self.pitch = round_up(self.read[2], k.lanes)
        self.patch = k.scratch() + margins
        self.results = k.scratch() + margins + patch

    def row(self, depth: Value, height: Value, channel: Index) -> Pointer:
        return self.patch + ((depth * self.read[1] + height) * self.shape.inputs + channel) * self.pitch

    def result(self, channel: Value, phase: Index) -> Pointer:
        return self.results + (channel * self.shape.phases + phase) * self.shape.schemes[2].tile

    def fill(self, tile: Tile, reader: Reader, first_channel: int) -> None:
        k, order = self.k, self.k.constants(self.shape.reading_order(), torch.int64)
        for d in k.range(self.read[0]):
            for h in k.range(self.read[1]):
                start = tile.depth[d] + tile.height[h]
                for slot, count in k.vectors(self.read[2]):
                    offsets = [start + tile.width[order[slot + i]] for i in range(count)]
                    self._fill_vector(tile, reader, offsets, self.row(d, h, first_channel) + slot)

    def _fill_vector(self, tile: Tile, reader: Reader, offsets: Sequence[Value], target: Pointer) -> None:
        k, voxels = self.k, tile.at(offsets)
        for channel, lanes in k.vectors(reader.spec.channels):
            vectors = [(voxel + channel).load(lanes) for voxel in voxels]
            if reader.pending:
                pending = reader.pending(tile.sample, channel, lanes)
                vectors = [(offset >= 0).choose(pending(x), 0.0) for offset, x in zip(offsets, vectors, strict=True)]
            for i, vector in enumerate(layout.transposed(k, vectors)[:lanes]):
                (target + (channel + i) * self.pitch).store(vector)

    def multiply(self, weight: Pointer, d: Value, h: Value) -> None:
        k, shape, (depth, height, width) = self.k, self.shape, self.shape.schemes
        columns = range(0, width.tile, k.lanes)
        at_once = even_block(shape.outputs, (_REGISTERS - 1) // len(columns) - 1)  # beside the inputs and a weight
        for phase in range(shape.phases):
            for first, count in k.blocks(shape.outputs, at_once):
                sums = {(i, column): k.variable(k.vector(0.0)) for i in range(count) for column in columns}
                for in_depth in direct.matches(k, depth, OUTPUT, d):
                    for in_height in direct.matches(k, height, OUTPUT, h):
                        taps = (in_depth[TAP] * height.kernel + in_height[TAP]) * shape.inputs
                        for channel in k.range(shape.inputs):
                            row = self.row(in_depth[INPUT], in_height[INPUT], channel)
                            factors = weight + (taps + channel) * (width.kernel * shape.outputs) + first
                            totals = {cell: variable.value for cell, variable in sums.items()}
                            for tap, slot in shape.taps_of(phase):
                                values = {column: (row + slot + column).load() for column in columns}
                                for i in range(count):
                                    factor = k.vector(factors[tap * shape.outputs + i])
                                    for column in columns:
                                        totals[i, column] += values[column] * factor
                            for cell, total in totals.items():
                                sums[cell].value = total
                for (i, column), variable in sums.items():
                    (self.result(first + i, phase) + column).store(variable.value)

    def rows_of_voxels(self) -> Iterator[tuple[list[Value], list[Value], Value, int]]:
        """The results as vectors of channels: some voxels' places along the width, their vectors, channel and lanes."""
        k, shape = self.k, self.shape
        for column in k.range(0, shape.schemes[2].tile, k.lanes):
            for phase in k.range(shape.phases):
                places = [(column + i) * shape.phases + phase for i in range(k.lanes)]
                for channel, lanes in k.vectors(shape.outputs):
                    planar = [(self.result(channel + i, phase) + column).load() for i in range(lanes)]
                    yield places, layout.transposed(k, planar), channel, lanes


@Kernel
def convolve(
    k: Builder,
    spec: Spec,
    sources: Table,
    weight: Pointer,
    y: Pointer,
    writes: Table,
    tiles: Value,
    block_tiles: Value,
    scale: Pointer,
    shift: Pointer,
    slopes: Pointer,
    alpha: Real,
    residual: Pointer,
    moments: Pointer,
) -> None:
    """`weight` is [depth][height][inputs][width][outputs]."""
    k.flush_denormals()
    shape, planes = spec.shape, _Planes(k, spec.shape)
    zeros, written = transforms.margins(k, shape.inputs)
    readers = [Reader(k, source, sources, index) for index, source in enumerate(spec.sources)]
    inputs = [Grid(k, reader.table, planes.read, zeros) for reader in readers]
    outputs = Grid(k, writes, planes.written, zeros)
    epilogue = spec.epilogue.bind(scale, shift, slopes, alpha)
    finisher = Finisher(k, spec.epilogue, epilogue, shape.outputs, residual, moments, k.integer(0), is_direct=True)
    results = Results(finisher, y.cast(spec.output_dtype), 0, shape.outputs, written)

    for block in k.tasks():
        for number in k.range(block * block_tiles, ((block + 1) * block_tiles).minimum(tiles)):
            gathered = 0
            for reader, grid in zip(readers, inputs, strict=True):
                planes.fill(grid.tile(reader.volume, number), reader, gathered)
                gathered += reader.spec.channels
            tile = outputs.tile(y, number)
            for d in k.range(planes.written[0]):
                for h in k.range(planes.written[1]):
                    start = tile.depth[d] + tile.height[h]
                    with k.when(start >= 0):
                        planes.multiply(weight, d, h)
                        for places, vectors, channel, lanes in planes.rows_of_voxels():
                            offsets = [tile.width[place] for place in places]
                            results.writer(tile.start + start, offsets, block + tile.sample)(vectors, channel, lanes)
