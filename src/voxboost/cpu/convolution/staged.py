"""Winograd's method for a deep layer, whose transformed weights would not fit the cache.

All threads first transform a run of tiles, and then each multiplies the whole run by its own share of the weights. So a
run transforms each voxel and each weight once. Channel counts are not compiled in, and a network's deep layers share
these kernels.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from voxboost.core.arithmetic import ceil_div
from voxboost.cpu import microkernel
from voxboost.cpu.activation import EpilogueSpec
from voxboost.cpu.convolution import pairs, rows, transforms, weights
from voxboost.cpu.convolution.algorithms import Algorithm, Scheme, algorithm, identity
from voxboost.cpu.convolution.blocking import Blocking
from voxboost.cpu.convolution.finishing import Finisher, Results
from voxboost.cpu.convolution.tiling import Grid
from voxboost.cpu.convolution.transforms import Slots
from voxboost.cpu.microkernel import LINE_FLOATS, STRETCH, Accumulator, Matrix
from voxboost.cpu.sources import Reader, SourceSpec
from voxboost.jit.builder import Builder, unravel
from voxboost.jit.machine import InstructionSet
from voxboost.jit.values import Pointer, Real, Size, Table, Value
from voxboost.plan.kernel import Kernel

CHUNK = 32  # channels of a tile that are transformed together. Inputs and outputs come in whole chunks.
PAIRED_BLOCK = 64  # the inputs that share a scale in 16 bits, which are therefore gathered together
PAIRED_PITCH = 40  # their words, and then that scale


class Sizes(NamedTuple):
    """Of one launch, which takes one run of tiles or several side by side."""

    first: Size  # tile
    tiles: Size
    run_tiles: Size
    run_rows: Size  # a multiplication may go past a run's last tile
    inputs: Size
    outputs: Size
    input_block: Size
    pitch: Size  # from a tile to the next, in a block of the spectra

    @classmethod
    def passed(cls, table: Table) -> "Sizes":
        return cls(*(table[i] for i in range(len(cls._fields))))

    def point_floats(self, columns: Size) -> Size:
        """From a point's matrix of tiles by channels to the next. An odd line keeps them in different sets."""
        return self.run_rows * columns + LINE_FLOATS

    def spectra(self, points: int, run: Size, input: Size) -> Size:
        """Where an input's first tile lies. They go by runs, then blocks of inputs, then points."""
        block = run * (self.inputs // self.input_block) + input // self.input_block
        return block * points * self.point_floats(self.pitch) + input % self.input_block

    def products(self, points: int, panel: int, run: Size, output: Size) -> Size:
        return (run * self.outputs + output) // panel * points * self.point_floats(panel)


def _methods(schemes: Sequence[Scheme], chunk: int) -> tuple[list[Algorithm], Slots, int]:
    methods = [algorithm(scheme) for scheme in schemes]
    return methods, Slots.of(methods, chunk), math.prod(method.points for method in methods)


def _prefetch(matrix: Matrix, rows: int, columns: int) -> None:
    for row in range(rows):
        for column in range(0, columns, LINE_FLOATS):
            matrix.at(row, column).prefetch(level=2)


def tile_floats(schemes: Sequence[Scheme], chunk: int) -> int:
    """The scratch that gathering or scattering needs."""
    return transforms.margin_floats(chunk, Results.floats(chunk)) + _methods(schemes, chunk)[1].tile_stride


class Beginning(NamedTuple):
    """How a source is read."""

    schemes: tuple[Scheme, ...]
    source: SourceSpec  # of one chunk
    in_pairs: bool


@Kernel
def gather(
    k: Builder, spec: Beginning, source: Table, channels: Value, first_channel: Value, spectra: Pointer, sizes: Table
) -> None:
    """A task takes one tile of one source, whose `channels` follow those of the sources before it."""
    k.flush_denormals()
    own, chunk, reader = Sizes.passed(sizes), spec.source.channels, Reader(k, spec.source, source, 0, channels)
    methods, slots, points = _methods(spec.schemes, chunk)
    (depth, height, width), (zeros, stage) = methods, transforms.margins(k, chunk)
    grid, step = Grid(k, reader.table, [method.inputs for method in methods], zeros), own.point_floats(own.pitch)
    maps = identity(depth.inputs), height.to_points, width.to_points

    def along_depth(voxels: Matrix, line: Matrix) -> None:
        _prefetch(line.after(0, PAIRED_PITCH if spec.in_pairs else chunk), depth.points, CHUNK)
        if not spec.in_pairs:
            rows.transform(k, depth.to_points, voxels, line, chunk)
            return
        blocking = Blocking(spec.schemes, chunk, chunk, chunk, chunk, torch.float32)
        scale = pairs.transform_line(k, blocking, depth.to_points, voxels, voxels)
        pairs.narrow_line(k, blocking, depth.to_points, voxels, line, scale)
        for d in range(depth.points):
            line.at(d, chunk // 2)[0] = scale

    for task in k.tasks():
        tile, (run, row) = grid.tile(reader.volume, own.first + task), unravel(task, own.run_tiles)
        for channel in k.range(0, channels, chunk):
            part = tile._replace(origin=tile.origin + channel)
            transforms.gather(k, part, maps, chunk, slots, stage, 0, reader.pending_from(channel))
            by_point = Matrix(spectra + own.spectra(points, run, first_channel + channel) + row * own.pitch, step)
            for h in k.range(height.points):
                for w in k.range(width.points):
                    line = Matrix(by_point.at(h * width.points + w, 0), step * (height.points * width.points))
                    along_depth(Matrix(stage + slots.offset(0, h, w), slots.plane), line)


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
    (methods, slots, points), own = _methods(spec.schemes, CHUNK), Sizes.passed(sizes)
    (depth, height, width), panel = methods, microkernel.panel_width(k.isa)
    zeros, written = transforms.margins(k, CHUNK)
    stage, step = written + Results.floats(CHUNK), own.point_floats(panel)
    grid = Grid(k, writes, [method.outputs for method in methods], zeros)
    maps = identity(depth.outputs), height.to_outputs, width.to_outputs
    epilogue = spec.epilogue.bind(scale, shift, slopes, alpha)
    finisher = Finisher(k, spec.epilogue, epilogue, own.outputs, residual, moments, k.integer(0), False)
    for task in k.tasks():
        tile, (run, row) = grid.tile(y, own.first + task), unravel(task, own.run_tiles)
        for channel in k.range(0, own.outputs, CHUNK):
            for column in k.range(0, CHUNK, panel):
                start = products + own.products(points, panel, run, channel + column)
                by_point = Matrix(start + row * panel, step)
                for h in k.range(height.points):
                    for w in k.range(width.points):
                        line = Matrix(by_point.at(h * width.points + w, 0), step * (height.points * width.points))
                        target = Matrix(stage + slots.offset(0, h, w) + column, slots.plane)
                        _prefetch(line.after(0, points * step), depth.points, panel)
                        rows.transform(k, depth.to_outputs, line, target, panel)
            results = Results(finisher, y.cast(spec.dtype), channel, CHUNK, written)
            transforms.scatter(k, tile, maps, slots, stage, results, own.first + task + tile.sample)
    finisher.report(flags)


def weight_parts(blocking: Blocking, isa: InstructionSet) -> dict[str, int]:
    """The scratch of a multiplication."""
    block, methods = blocking.block(isa), blocking.methods
    plane = weights.Transform.plane_floats(methods, block)
    row, words = methods[2].points * block.size, pairs.block_of(blocking, isa).size
    return {"taps": blocking.taps * block.size, "plane": plane, "row": row, "words": words}


@Kernel
def multiply(
    k: Builder,
    spec: tuple[Blocking, bool],
    weight: Pointer,
    spectra: Pointer,
    products: Pointer,
    sizes: Table,
    shares: Value,
) -> None:
    """A task takes a run, a panel of outputs and one of `shares` of the depth's points.

    `spec` gives one block of weights, and whether it multiplies in pairs.
    """
    k.flush_denormals()
    blocking, in_pairs = spec
    own, block, methods = Sizes.passed(sizes), blocking.block(k.isa), blocking.methods
    scratch, (depth, height, width) = k.scratch_parts(weight_parts(blocking, k.isa)), methods
    taps, weight = blocking.taps, weight.cast(blocking.weight_dtype)
    is_transposed = blocking.schemes[0].transposed
    strides = blocking.weight_strides(own.inputs, own.outputs)
    filters, length = (block.inputs, block.panel * taps) if is_transposed else (block.panel, block.inputs * taps)
    line = 4 * LINE_FLOATS // weight.itemsize
    transform = weights.Transform(k, methods, block, block.inputs, block.panel)
    steps, pitch = (block.inputs // 2, PAIRED_PITCH) if in_pairs else (block.inputs, block.inputs)
    gains = pairs.weight_gains(k, blocking, 0)

    def narrowed(matrix: Pointer, d: Value) -> Pointer:
        for lane in k.range(0, block.panel, k.lanes):
            pairs.narrow_vector(k, blocking, matrix + lane, scratch["words"] + lane, block.inputs, gains[d])
        return scratch["words"]

    def prefetch_weights(start: Pointer, point: Value) -> None:
        """A share of them at each point, so that they come from memory while the processor multiplies."""
        share = ceil_div(length, line * blocking.points) * line
        with k.when(point * share < length):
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
            sums = Accumulator(k, count, block.panel, in_pairs)
            sums.add_product(left.after(row, 0), right, steps, prefetch)
            if in_pairs:
                sums.scale(right.at(steps, 0), left.after(row, steps))
            sums.store(target.after(row, 0), add)

    for task in k.tasks():
        run, column, share = unravel(task, own.outputs // block.panel, shares)
        output, tiles = column * block.panel, (own.tiles - run * own.run_tiles).minimum(own.run_tiles)
        depths = depth.points * share // shares, depth.points * (share + 1) // shares
        sums = products + own.products(blocking.points, block.panel, run, output)
        for input in k.range(0, own.inputs, block.inputs):
            start = weight + input * strides[0] + output * strides[1]
            weights.load_taps(k, weights.Part(start, block.inputs, block.panel, taps, *strides), block, scratch["taps"])
            factors = spectra + own.spectra(blocking.points, run, input)
            row = weights.Rows(scratch["row"], 0, 0, block)
            for d, h in transform.to_points(scratch["taps"], scratch["plane"], row, depths):
                for w in k.range(width.points):
                    point = (d * height.points + h) * width.points + w
                    prefetch_weights(start + block.inputs * strides[0], point)
                    left = Matrix(factors + point * own.point_floats(pitch), pitch)
                    target = Matrix(sums + point * own.point_floats(block.panel), block.panel)
                    matrix = narrowed(row.start + w * block.size, d) if in_pairs else row.start + w * block.size
                    multiply_point(left, Matrix(matrix, block.panel), target, tiles, input > 0)
