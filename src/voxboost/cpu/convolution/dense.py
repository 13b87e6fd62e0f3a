"""The dense convolution kernel. A task gathers a block of tiles, multiplies at each point and scatters."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from voxboost.core.arithmetic import round_up
from voxboost.cpu import microkernel
from voxboost.cpu.activation import EpilogueSpec
from voxboost.cpu.convolution import pairs, transforms, weights
from voxboost.cpu.convolution.algorithms import Rows, identity
from voxboost.cpu.convolution.blocking import Blocking
from voxboost.cpu.convolution.finishing import Finisher, Results
from voxboost.cpu.convolution.tiling import Grid, Prefetcher, Tile, tiles_side_by_side
from voxboost.cpu.convolution.transforms import Slots
from voxboost.cpu.microkernel import LINE_FLOATS, STRETCH, Accumulator, Matrix
from voxboost.cpu.sources import Reader, SourceSpec
from voxboost.jit.builder import Builder, unravel
from voxboost.jit.machine import InstructionSet
from voxboost.jit.values import Index, Pointer, Real, Table, Value
from voxboost.plan.kernel import Kernel

_LONGEST_SUM = 512  # products summed in registers at once, so that their weights stay in the first cache


class Spec(NamedTuple):
    blocking: Blocking
    packed: bool  # or else each task transforms the weights that it needs, as it goes
    sources: tuple[SourceSpec, ...]  # their channels count as side by side; grouped convolutions have one
    output_dtype: torch.dtype
    epilogue: EpilogueSpec
    in_pairs: bool = False  # multiplies in 16 bits, which needs packed weights and tiles of several outputs


class Workspace:
    """The layout of a thread's scratch, in floats."""

    def __init__(self, blocking: Blocking, packed: bool, isa: InstructionSet, in_pairs: bool = False) -> None:
        methods, channels = blocking.methods, blocking.inputs
        block = pairs.block_of(blocking, isa) if in_pairs else blocking.block(isa)
        blocking = pairs.in_words(blocking, isa) if in_pairs else blocking
        self.blocking, self.packed, self.block, self.in_pairs = blocking, packed, block, in_pairs
        # With one output in a tile, the microkernel sums over the points itself.
        self.sums_points = all(method.outputs == 1 for method in methods)
        # With one input in a tile, as when a transposed kernel equals its stride, all points share it.
        self.shares_input = all(method.inputs == 1 for method in methods)
        pitch = transforms.pitch_for(blocking.inputs, isa.lanes)
        # Each point's products can replace the inputs of the point before, which are still in cache.
        self.in_place = (
            blocking.input_blocks == blocking.output_blocks == 1
            and not (self.sums_points or self.shares_input)
            and max(block.outputs // 2, isa.lanes) <= transforms.pitch_for(channels, isa.lanes)
        )
        if self.in_place:
            self.spectra = self.products = Slots.of(methods, max(pitch, block.outputs))
        else:
            self.spectra = Slots.of(methods, pitch, single=self.shares_input)
            self.products = Slots.of(methods, block.outputs, single=self.sums_points)
        self.per_tile = self.spectra.tile_stride + (0 if self.in_place else self.products.tile_stride)
        # In pairs, one tile at a time is transformed in a float32 stage, and each keeps a scale for each of its lines.
        self.stage = Slots.of(methods, round_up(channels, isa.lanes), single=self.shares_input)
        self.staged = round_up(self.stage.tile_stride, LINE_FLOATS) if in_pairs else 0
        self.scales = round_up(math.prod(self.stage.extents[1:]), LINE_FLOATS) if in_pairs else 0
        self.per_tile += self.scales

        self.taps = 0 if packed else blocking.taps * block.size
        transforming = not (packed or blocking.is_direct)
        self.plane = weights.Transform.plane_floats(methods, block) if transforming else 0
        self.row = methods[2].points * block.size if transforming else 0
        self.margins = transforms.margin_floats(channels, Results.floats(block.outputs))

    def floats(self, rows: int) -> int:
        return self.margins + self.staged + self.taps + self.plane + self.row + rows * self.per_tile + 2 * LINE_FLOATS


class Multiplier:
    """Multiplies a task's tiles by the weights, point by point."""

    def __init__(self, k: Builder, space: Workspace, weight: Pointer, scratch: Pointer, rows: Value) -> None:
        self.k, self.space, self.weight = k, space, weight
        self.stage, self.scales = scratch, Matrix(scratch + space.staged, space.scales)
        self.taps = self.scales.at(rows, 0)
        self.plane = self.taps + space.taps
        self.row = self.plane + space.plane
        products = self.row + space.row
        spectra = products + (space.spectra.pitch if space.in_place else rows * space.products.tile_stride)
        self.spectra = Matrix(spectra, space.spectra.tile_stride)
        self.products = Matrix(products, space.products.tile_stride)

    def __call__(self, tiles: Value, group: Value, output: Value, outputs: int, later: Sequence[Prefetcher]) -> None:
        k, space, blocking, block = self.k, self.space, self.space.blocking, self.space.block
        for input, inputs in k.blocks(blocking.inputs, blocking.input_block):
            if space.packed:
                number = blocking.block_number(group, input, output)
                matrices = self.weight + number * (blocking.points * block.size)
            else:
                matrices = self.taps
                weights.load_taps(k, blocking.part(self.weight, group, input, inputs, output, outputs), block, matrices)
            multiply = functools.partial(self._multiply, tiles, inputs, outputs)
            if space.sums_points:
                lengths = range(1, max(_LONGEST_SUM // inputs, 1) + 1)
                run = max(length for length in lengths if blocking.points % length == 0)
                for point in k.range(0, blocking.points, run):
                    left = self.spectra.after(0, point * space.spectra.pitch + input)
                    multiply(left, matrices + point * block.size, self.products, run, point + input > 0)
                continue
            for d, h, row in self._rows_of_points(matrices, inputs, outputs):
                for w in k.range(blocking.methods[2].points):
                    for prefetch in later:
                        prefetch(d, h, w)
                    slot = 0 if space.shares_input else space.spectra.offset(d, h, w)
                    products = self.products.after(0, space.products.offset(d, h, w))
                    add = input > 0 if blocking.input_blocks > 1 else None
                    multiply(self.spectra.after(0, input + slot), row + w * block.size, products, 1, add)

    def _rows_of_points(self, matrices: Pointer, inputs: int, outputs: int) -> Iterator[tuple[Value, Value, Pointer]]:
        k, methods, block = self.k, self.space.blocking.methods, self.space.block
        if self.space.row:
            transform = weights.Transform(k, methods, block, inputs, outputs)
            for d, h in transform.to_points(matrices, self.plane, weights.Rows(self.row, 0, 0, block)):
                yield d, h, self.row
        else:
            rows = weights.Rows.stored(matrices, methods, block)
            for d in k.range(methods[0].points):
                for h in k.range(methods[1].points):
                    yield d, h, rows.at(d, h)

    def _multiply(
        self,
        tiles: Value,
        inputs: int,
        outputs: int,
        left: Matrix,
        right: Pointer,
        products: Matrix,
        points: int,
        add: Value | None,
    ) -> None:
        """products = Σ left @ right over `points` consecutive points, while prefetching the next ones."""
        k, space, block = self.k, self.space, self.space.block
        upcoming = k.variable(points * block.size)

        def prefetch(factors: Matrix, rows: int, depth: Value, length: int) -> None:
            if length < STRETCH:
                return
            half = depth // STRETCH % 2 * (rows // 2)  # a cache line lasts two stretches
            for row in range(rows // 2):
                factors.at(half + row, depth + points * space.spectra.pitch).prefetch()
            if space.packed:  # fast enough to finish within three row groups
                for _ in range(math.ceil(STRETCH * block.panel / LINE_FLOATS / 3)):
                    (right + upcoming.value).prefetch()
                    upcoming.value += LINE_FLOATS

        for column, columns in k.blocks(round_up(outputs, k.lanes), block.panel):
            for row, rows in microkernel.row_groups(k, tiles, block.panel):
                sums = Accumulator(k, rows, columns, space.in_pairs)
                for point in k.unrolled(points, limit=STRETCH // inputs):
                    factors = left.after(row, point * space.spectra.pitch)
                    panel = Matrix(right + point * block.size + block.offset(0, column), block.panel)
                    sums.add_product(factors, panel, inputs, functools.partial(prefetch, factors, rows))
                if space.in_pairs:
                    sums.scale(right + block.offset(block.inputs - 1, column))
                if not (space.in_place or space.sums_points):
                    for i in range(rows):
                        products.at(row + i, column + space.products.pitch).prefetch()
                sums.store(products.after(row, column), add)


def gather(
    k: Builder,
    readers: Sequence[Reader],
    parts: Sequence[Tile],
    maps: Sequence[Rows],
    group: Index,
    inputs: int,
    slots: Slots,
    points: Pointer,
) -> None:
    """One tile of each source, with their channels side by side. A group has `inputs` of them."""
    gathered = 0
    for reader, tile in zip(readers, parts, strict=True):
        channels = min(reader.spec.channels, inputs)
        transforms.gather(k, tile, maps, channels, slots, points, gathered, reader.pending_from(group * inputs))
        gathered += channels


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
    block_rows: Value,
    groups: Value,
    shares: Value,
    streams: Value,
    scale: Pointer,
    shift: Pointer,
    slopes: Pointer,
    alpha: Real,
    residual: Pointer,
    moments: Pointer,
    flags: Table,
) -> None:
    """A task takes one block of tiles, one group, and one of `shares` runs of that group's outputs.

    `moments` has an array for each block of tiles in each sample, at the sum of the two's numbers.
    """
    k.flush_denormals()
    blocking, methods = spec.blocking, spec.blocking.methods
    space = Workspace(blocking, spec.packed, k.isa, spec.in_pairs)
    zeros, written = transforms.margins(k, blocking.inputs)
    readers = [Reader(k, source, sources, index) for index, source in enumerate(spec.sources)]
    inputs = [Grid(k, reader.table, [method.inputs for method in methods], zeros) for reader in readers]
    outputs = Grid(k, writes, [method.outputs for method in methods], zeros)
    to_points = [identity(1) if space.shares_input else method.to_points for method in methods]
    to_outputs = [identity(1) if space.sums_points else method.to_outputs for method in methods]
    multiply = Multiplier(k, space, weight, k.scratch() + space.margins, block_rows)
    epilogue = spec.epilogue.bind(scale, shift, slopes, alpha)
    is_exact = blocking.is_direct and not spec.in_pairs
    finisher = Finisher(k, spec.epilogue, epilogue, groups * blocking.outputs, residual, moments, streams, is_exact)

    for task in k.tasks():
        block, group, share = unravel(task, groups, shares)
        first = block * block_tiles
        count = (tiles - first).minimum(block_tiles)
        volumes = [reader.volume + group * blocking.inputs for reader in readers]
        for i, parts in tiles_side_by_side(inputs, volumes, first, count):
            spectra = multiply.spectra.at(i, 0)
            if spec.in_pairs:
                gather(
                    k,
                    readers,
                    parts,
                    [identity(len(to_points[0][0])), *to_points[1:]],
                    group,
                    blocking.inputs,
                    space.stage,
                    multiply.stage,
                )
                staged, narrowed = (space.stage, multiply.stage), (space.spectra, spectra)
                pairs.narrow_tile(k, blocking, to_points, staged, narrowed, multiply.scales.at(i, 0))
            else:
                gather(k, readers, parts, to_points, group, blocking.inputs, space.spectra, spectra)
        following = (first + count).minimum(tiles - 1)
        later = [
            grid.prefetcher(reader.volume, following, count, methods[2].points)
            for reader, grid in zip(readers, inputs, strict=True)
            if k.isa.prefetches_blocks and spec.packed  # otherwise the weights outweigh the volume
        ]
        for output, channels in blocking.output_share(k, share, shares):
            multiply(count, group, output, channels, later)
            results = Results(finisher, y.cast(spec.output_dtype), group * blocking.outputs + output, channels, written)
            for i, tile in outputs.tiles(y, first, count):
                products, maps = multiply.products.at(i, 0), to_outputs
                if spec.in_pairs:
                    pairs.widen_tile(
                        k, to_outputs, channels, (space.products, products), space.stage, multiply.scales.at(i, 0)
                    )
                    maps = [identity(len(to_outputs[0])), *to_outputs[1:]]
                transforms.scatter(k, tile, maps, space.products, products, results, block + tile.sample)
    finisher.report(flags)
