"""The weight gradient of a dense convolution.

Inputs and output gradients go to the same points as in the forward pass. There the gradient is a
matrix product summed over tiles, and the weights' transform, transposed, brings it back to taps.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch

from voxboost.core.arithmetic import round_up
from voxboost.cpu import microkernel
from voxboost.cpu.convolution import transforms, weights
from voxboost.cpu.convolution.algorithms import identity, transposed
from voxboost.cpu.convolution.blocking import Blocking
from voxboost.cpu.convolution.tiling import Grid
from voxboost.cpu.convolution.transforms import Slots
from voxboost.cpu.microkernel import LINE_FLOATS, Accumulator, Matrix
from voxboost.cpu.sources import Reader, SourceSpec
from voxboost.jit.builder import Builder, unravel
from voxboost.jit.machine import InstructionSet
from voxboost.jit.values import Pointer, Table, Value
from voxboost.plan.kernel import Kernel

_Shape = tuple[int, int, Value]  # of a product: input channels, output channels and tiles


class Spec(NamedTuple):
    blocking: Blocking
    sources: tuple[SourceSpec, ...]
    gradient_dtype: torch.dtype
    splits_inputs: bool = False  # a task takes one block of input channels, which lies within one source


class Workspace:
    """The layout of a thread's scratch, in floats."""

    def __init__(self, blocking: Blocking, isa: InstructionSet) -> None:
        methods, block = blocking.methods, blocking.block(isa)
        self.spectra = Slots.of(methods, transforms.pitch_for(blocking.inputs, isa.lanes))
        self.gradients = Slots.of(methods, block.outputs, single=blocking.is_direct)
        self.per_tile = self.spectra.tile_stride + self.gradients.tile_stride
        self.margins = transforms.margin_floats(max(blocking.inputs, block.outputs), 0)
        self.plane = weights.Transform.plane_floats(methods, block)
        self.sums = methods[2].points * block.size

    def floats(self, tiles: int) -> int:
        return self.margins + self.plane + self.sums + tiles * self.per_tile + 2 * LINE_FLOATS


class Ahead(NamedTuple):
    """How far on a later product's data lie, where they are worth prefetching."""

    factors: tuple[int, ...] = ()
    sums: int = 0


def sum_over_tiles(
    k: Builder,
    block: weights.Block,
    inputs: Matrix,
    gradients: Matrix,
    sums: Pointer,
    shape: _Shape,
    add: Value | None,
    ahead: Ahead,
) -> None:
    """sums = inputsᵀ @ gradients, where each has a row for each tile."""
    rows, columns, tiles = shape

    def prefetch(starts: Sequence[Matrix], first: Value, length: int) -> None:
        for tile in range(length):
            for start, distance in zip(starts, ahead.factors, strict=False):
                start.at(first + tile, distance).prefetch()

    for column, width in k.blocks(round_up(columns, k.lanes), block.panel):
        for first, height in k.blocks(rows, microkernel.tile_heights(k.isa, width)[0]):
            left, right = inputs.after(0, first), gradients.after(0, column)
            target = Matrix(sums + block.offset(first, column), block.panel)
            for line in range(0, height * block.panel if ahead.sums else 0, LINE_FLOATS):
                (target.start + (ahead.sums + line)).prefetch(level=2)
            accumulator = Accumulator(k, height, width)
            turned = Matrix(left.start, 1, left.row_stride)
            accumulator.add_product(turned, right, tiles, functools.partial(prefetch, (left, right)))
            accumulator.store(target, add)


@Kernel
def accumulate(
    k: Builder,
    spec: Spec,
    sources: Table,
    gradient: Pointer,
    partials: Pointer,
    writes: Table,
    tiles: Value,
    block_tiles: Value,
    slices: Value,
    groups: Value,
    shares: Value,
) -> None:
    """A task sums one slice of the tiles, in order, into its own part of `partials`."""
    k.flush_denormals()
    blocking, methods, block = spec.blocking, spec.blocking.methods, spec.blocking.block(k.isa)
    space = Workspace(blocking, k.isa)
    zeros, _ = transforms.margins(k, max(blocking.inputs, block.outputs))
    readers = [Reader(k, source, sources, index) for index, source in enumerate(spec.sources)]
    inputs = [Grid(k, reader.table, [method.inputs for method in methods], zeros) for reader in readers]
    gradient = gradient.cast(spec.gradient_dtype)
    outputs = Grid(k, writes, [method.outputs for method in methods], zeros)
    to_points = [method.to_points for method in methods]
    from_outputs = [identity(1) if blocking.is_direct else transposed(method.to_outputs) for method in methods]
    plane = k.scratch() + space.margins
    point_sums = plane + space.plane
    gradients = Matrix(point_sums + space.sums, space.gradients.tile_stride)
    spectra = Matrix(gradients.at(block_tiles, 0), space.spectra.tile_stride)

    def multiply(left: Pointer, right: Pointer, sums: Pointer, shape: _Shape, add: Value | None) -> None:
        factors = Matrix(left, spectra.row_stride), Matrix(right, gradients.row_stride)
        sum_over_tiles(k, block, *factors, sums, shape, add, Ahead((space.spectra.pitch, space.gradients.pitch)))

    def add_block(taps: Pointer, input: Value, shape: _Shape, add: Value) -> None:
        if blocking.is_direct:
            for tap in k.range(blocking.taps):
                left = spectra.start + tap * space.spectra.pitch + input
                multiply(left, gradients.start, taps + tap * block.size, shape, add)
            return
        transform, sums = weights.Transform(k, methods, block, *shape[:2]), weights.Rows(point_sums, 0, 0, block)
        for d, h in transform.from_points(sums, plane, taps, add):
            for w in k.range(methods[2].points):
                left = spectra.start + space.spectra.offset(d, h, w) + input
                right = gradients.start + space.gradients.offset(d, h, w)
                multiply(left, right, point_sums + w * block.size, shape, None)

    def gather_inputs(first: Value, count: Value, group: Value, own_input: Value) -> None:
        gathered = 0
        for reader, grid in zip(readers, inputs, strict=True):
            channels = min(reader.spec.channels, blocking.inputs)
            if spec.splits_inputs:
                with k.when((own_input >= gathered) & (own_input < gathered + channels)):
                    skipped = own_input - gathered
                    for i, tile in grid.tiles(reader.volume + skipped, first, count):
                        points, pending = spectra.at(i, own_input), reader.pending_from(skipped)
                        transforms.gather(k, tile, to_points, blocking.input_block, space.spectra, points, 0, pending)
            else:
                for i, tile in grid.tiles(reader.volume + group * blocking.inputs, first, count):
                    points = spectra.at(i, 0)
                    transforms.gather(k, tile, to_points, channels, space.spectra, points, gathered, reader.pending)
            gathered += channels

    for task in k.tasks():
        number, group, share, row = unravel(task, groups, shares, blocking.input_blocks if spec.splits_inputs else 1)
        own_input = row * blocking.input_block
        start, stop = tiles * number // slices, tiles * (number + 1) // slices
        for first in k.range(start, stop, block_tiles):
            count = (stop - first).minimum(block_tiles)
            gather_inputs(first, count, group, own_input)
            for output, columns in blocking.output_share(k, share, shares):
                volume = gradient + group * blocking.outputs + output
                for i, tile in outputs.tiles(volume, first, count):
                    transforms.gather(k, tile, from_outputs, columns, space.gradients, gradients.at(i, 0))
                own = [(own_input, blocking.input_block)]
                for input, rows in own if spec.splits_inputs else k.blocks(blocking.inputs, blocking.input_block):
                    place = blocking.block_number(number * groups + group, input, output)
                    add_block(
                        partials + place * (blocking.taps * block.size), input, (rows, columns, count), first > start
                    )


@Kernel
def collect(
    k: Builder,
    blocking: Blocking,
    partials: Pointer,
    slices: Value,
    slice_floats: Value,
    weight: Pointer,
    non_finite: Table,
) -> None:
    """Adds the slices in order, and writes the sum in the layout of a weight tensor."""
    block = blocking.block(k.isa)
    poison = k.variable(k.vector(0.0))
    for task in k.tasks():
        group, column, row = unravel(task, blocking.output_blocks, blocking.input_blocks)
        input, output = row * blocking.input_block, column * blocking.output_block
        taps = partials + task * (blocking.taps * block.size)
        for outputs in k.block_at(output, blocking.outputs, blocking.output_block):
            for inputs in k.block_at(input, blocking.inputs, blocking.input_block):
                for tap in k.range(blocking.taps):
                    for element in weights.elements(k, block, inputs, outputs):
                        cell = taps + tap * block.size + block.offset(*element)
                        total = k.variable(cell.load())
                        for number in k.range(1, slices):
                            total.value += (cell + number * slice_floats).load()
                        cell.store(total.value)
                        poison.value += total.value * 0.0
                weights.store_taps(k, blocking.part(weight, group, input, inputs, output, outputs), block, taps)
    with k.when(poison.value.either_nan(0.0).any()):
        non_finite[0] = 1
