"""Winograd's method for a deep layer, whose transformed weights would not fit the cache.

All threads first transform a run of tiles, and then each multiplies the whole run by its own share of the weights. So a
run transforms each voxel and each weight once. Channel counts are not compiled in, and a network's deep layers share
these kernels.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from voxboost.cpu import microkernel
from voxboost.cpu.activation import EpilogueSpec
from voxboost.cpu.convolution import rows, transforms, weights
from voxboost.cpu.convolution.algorithms import Algorithm, Scheme, algorithm, identity
from voxboost.cpu.convolution.blocking import Blocking
from voxboost.cpu.convolution.finishing import Finisher, Results
from voxboost.cpu.convolution.tiling import Grid
from voxboost.cpu.convolution.transforms import Slots
from voxboost.cpu.microkernel import LINE_FLOATS, STRETCH, Accumulator, Matrix
from voxboost.cpu.sources import Reader, SourceSpec
from voxboost.jit.builder import Builder, unravel
from voxboost.jit.machine import InstructionSet
from voxboost.jit.values import Index, Pointer, Real, Table, Value
from voxboost.plan.kernel import Kernel

CHUNK = 32  # channels of a tile that are transformed together. Inputs and outputs come in whole chunks.


class Sizes(NamedTuple):
    """Of one launch, which takes one run of tiles or several side by side."""

    first: Index  # tile
    tiles: Index
    run_tiles: Index
    run_rows: Index  # a multiplication may go past a run's last tile
    inputs: Index
    outputs: Index
    input_block: Index

    @classmethod
    def passed(cls, table: Table) -> "Sizes":
        return cls(*(table[i] for i in range(len(cls._fields))))

    def point_floats(self, columns: Index) -> Index:
        """From a point's matrix of tiles by channels to the next. An odd line keeps them in different sets."""
        return self.run_rows * columns + LINE_FLOATS

    def cell(self, points: int, columns: Index, channels: Index, run: Index, channel: Index) -> Index:
        """Where a channel's first tile lies. Spectra and products go by runs, then blocks of channels, then points."""
        block = run * (channels // columns) + channel // columns
        return block * points * self.point_floats(columns) + channel % columns


def _methods(schemes: Sequence[Scheme]) -> tuple[list[Algorithm], Slots, int]:
    methods = [algorithm(scheme) for scheme in schemes]
    return methods, Slots.of(methods, CHUNK), math.prod(method.points for method in methods)


def _prefetch(matrix: Matrix, rows: int, columns: int) -> None:
    for row in range(rows):
        for column in range(0, columns, LINE_FLOATS):
            matrix.at(row, column).prefetch(level=2)


def tile_floats(schemes: Sequence[Scheme]) -> int:
    """The scratch that gathering or scattering needs."""
    return transforms.margin_floats(CHUNK, Results.floats(CHUNK)) + _methods(schemes)[1].tile_stride


@Kernel
def gather(
    k: Builder,
    spec: tuple[tuple[Scheme, ...], SourceSpec],
    source: Table,
    channels: Value,
    first_channel: Value,
    spectra: Pointer,
    sizes: Table,
) -> None:
    """A task takes one tile of one source, whose `channels` follow those of the sources before it."""
    k.flush_denormals()
    (methods, slots, points), own = _methods(spec[0]), Sizes.passed(sizes)
    (depth, height, width), reader = methods, Reader(k, spec[1], source, 0, channels)
    zeros, stage = transforms.margins(k, CHUNK)
    grid, step = Grid(k, reader.table, [method.inputs for method in methods], zeros), own.point_floats(own.input_block)
    maps = identity(depth.inputs), height.to_points, width.to_points
    for task in k.tasks():
        tile, (run, row) = grid.tile(reader.volume, own.first + task), unravel(task, own.run_tiles)
        for channel in k.range(0, channels, CHUNK):
            part = tile._replace(origin=tile.origin + channel)
            transforms.gather(k, part, maps, CHUNK, slots, stage, 0, reader.pending_from(channel))
            start = spectra + own.cell(points, own.input_block, own.inputs, run, first_channel + channel)
            by_point = Matrix(start + row * own.input_block, step)
            for h in k.range(height.points):
                for w in k.range(width.points):
                    line = Matrix(by_point.at(h * width.points + w, 0), step * (height.points * width.points))
                    _prefetch(line.after(0, CHUNK), depth.points, CHUNK)
                    rows.transform(k, depth.to_points, Matrix(stage + slots.offset(0, h, w), slots.plane), line, CHUNK)


class Ending(NamedTuple):
    """How results are written."""

    schemes: tuple[Scheme, ...]
    dtype: torch.dtype
    epilogue: EpilogueSpec


@Kernel
def scatter(
    k: Builder,
    spec: Ending,
    products: Pointer,
    y: Pointer,
    writes: Table,
    sizes: Table,
    scale: Pointer,
    shift: Pointer,
    slopes: Pointer,
    alpha: Real,
    residual: Pointer,
    moments: Pointer,
    flags: Table,
) -> None:
    """A task takes one tile. `moments` has an array for each, at the sum of its number and its sample's."""
    k.flush_denormals()
    (methods, slots, points), own = _methods(spec.schemes), Sizes.passed(sizes)
    (depth, height, width), panel = methods, microkernel.panel_width(k.isa)
    zeros, written = transforms.margins(k, CHUNK)
    stage, step = written + Results.floats(CHUNK), own.point_floats(panel)
    grid, maps = Grid(k, writes, [method.outputs for method in methods], zeros), [m.to_outputs for m in methods]
    epilogue = spec.epilogue.bind(scale, shift, slopes, alpha)
    finisher = Finisher(k, spec.epilogue, epilogue, own.outputs, residual, moments, k.integer(0), False)
    for task in k.tasks():
        tile, (run, row) = grid.tile(y, own.first + task), unravel(task, own.run_tiles)
        for channel in k.range(0, own.outputs, CHUNK):
            for column in k.range(0, CHUNK, panel):
                start = products + own.cell(points, panel, own.outputs, run, channel + column)
                by_point = Matrix(start + row * panel, step)
                for h in k.range(height.points):
                    for w in k.range(width.points):
                        line = Matrix(by_point.at(h * width.points + w, 0), step * (height.points * width.points))
                        target = Matrix(stage + slots.offset(0, h, w) + column, slots.plane)
                        _prefetch(line.after(0, points * step), depth.points, panel)
                        rows.transform(k, depth.to_outputs, line, target, panel)
            results = Results(finisher, y.cast(spec.dtype), channel, CHUNK, written)
            with results.row(own.first + task + tile.sample):
                transforms.scatter(k, tile, [identity(depth.outputs), *maps[1:]], slots, stage, results)
    finisher.report(flags)


def weight_parts(blocking: Blocking, isa: InstructionSet) -> dict[str, int]:
    """The scratch of a multiplication."""
    block, methods = blocking.block(isa), blocking.methods
    plane = weights.Transform.plane_floats(methods, block)
    return {"taps": blocking.taps * block.size, "plane": plane, "row": methods[2].points * block.size}


@Kernel
def multiply(
    k: Builder,
    blocking: Blocking,
    weight: Pointer,
    spectra: Pointer,
    products: Pointer,
    sizes: Table,
    shares: Value,
) -> None:
    """A task takes a run, a panel of outputs and one of `shares` of the depth's points. `blocking` is of one block."""
    k.flush_denormals()
    own, block, methods = Sizes.passed(sizes), blocking.block(k.isa), blocking.methods
    scratch, (depth, height, width) = k.scratch_parts(weight_parts(blocking, k.isa)), methods
    taps, weight = blocking.taps, weight.cast(blocking.weight_dtype)
    is_transposed = blocking.schemes[0].transposed
    strides = (own.outputs * taps, taps) if is_transposed else (taps, own.inputs * taps)
    filters, length = (block.inputs, block.panel * taps) if is_transposed else (block.panel, block.inputs * taps)
    line = 4 * LINE_FLOATS // weight.itemsize
    transform = weights.Transform(k, methods, block, block.inputs, block.panel)

    def prefetch_weights(start: Pointer, point: Value) -> None:
        """A share of them at each point, so that they come from memory while the processor multiplies."""
        share = -(-length // (line * blocking.points)) * line
        for i in k.range(filters):
            for offset in range(0, share, line):
                (start + i * strides[not is_transposed] + point * share + offset).prefetch(level=2)

    def multiply_point(left: Matrix, right: Matrix, target: Matrix, tiles: Value, add: Value) -> None:
        for row, count in microkernel.row_groups(k, tiles, block.panel):

            def prefetch(step: Value, _: int, row: Value = row, count: int = count) -> None:
                for offset in range(0, count * STRETCH, LINE_FLOATS):
                    left.at(row + 2 * count, step * count + offset).prefetch()

            for offset in range(0, count * block.panel, LINE_FLOATS):
                target.at(row, offset).prefetch()
            sums = Accumulator(k, count, block.panel)
            sums.add_product(left.after(row, 0), right, block.inputs, prefetch)
            sums.store(target.after(row, 0), add)

    for task in k.tasks():
        run, column, share = unravel(task, own.outputs // block.panel, shares)
        output, tiles = column * block.panel, (own.tiles - run * own.run_tiles).minimum(own.run_tiles)
        depths = depth.points * share // shares, depth.points * (share + 1) // shares
        sums = products + own.cell(blocking.points, block.panel, own.outputs, run, output)
        for input in k.range(0, own.inputs, block.inputs):
            start = weight + input * strides[0] + output * strides[1]
            weights.load_taps(k, weights.Part(start, block.inputs, block.panel, taps, *strides), block, scratch["taps"])
            factors = spectra + own.cell(blocking.points, block.inputs, own.inputs, run, input)
            row = weights.Rows(scratch["row"], 0, 0, block)
            for d, h in transform.to_points(scratch["taps"], scratch["plane"], row, depths):
                for w in k.range(width.points):
                    point = (d * height.points + h) * width.points + w
                    prefetch_weights(start + block.inputs * strides[0], point)
                    left = Matrix(factors + point * own.point_floats(block.inputs), block.inputs)
                    target = Matrix(sums + point * own.point_floats(block.panel), block.panel)
                    multiply_point(left, Matrix(row.start + w * block.size, block.panel), target, tiles, input > 0)
