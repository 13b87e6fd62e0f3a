"""The weight gradient of a layer whose sums at every point fit the cache, a box of patches at a time.

Inputs and output gradients share their transforms as in `planewise`. The sums wait at their points over many boxes.
"""

from typing import NamedTuple

import torch

from voxboost.cpu.convolution import boxes, dense_gradient, planes, weights
from voxboost.cpu.convolution.algorithms import identity, transposed
from voxboost.cpu.convolution.blocking import Blocking
from voxboost.cpu.convolution.patches import Box, Patches
from voxboost.cpu.convolution.rows import Spectra, TileRows, transform
from voxboost.cpu.microkernel import Matrix
from voxboost.cpu.sources import Reader, SourceSpec
from voxboost.jit.builder import Builder, unravel
from voxboost.jit.machine import InstructionSet
from voxboost.jit.values import Index, Pointer, Table, Value
from voxboost.plan.kernel import Kernel

BOX_TILES = 36
KEPT_BOXES = 16  # summed at the points before they are transformed; longer sums would lose accuracy


class Spec(NamedTuple):
    blocking: Blocking
    sources: tuple[SourceSpec, ...]
    gradient_dtype: torch.dtype


def sum_floats(blocking: Blocking, isa: InstructionSet) -> int:
    return blocking.input_blocks * blocking.output_blocks * blocking.points * blocking.block(isa).size


def _spectra(blocking: Blocking, isa: InstructionSet) -> list[Spectra]:
    return [Spectra(blocking.methods[2].points, BOX_TILES, pitch) for pitch in boxes.pitches(blocking, isa)]


def scratch_sizes(blocking: Blocking, layout: boxes.Layout, isa: InstructionSet) -> dict[str, Index]:
    depth, height, _ = methods = blocking.methods
    sizes: dict[str, Index] = {
        "sums": sum_floats(blocking, isa),
        "plane of taps": weights.Transform.plane_floats(methods, blocking.block(isa)),
    }
    for side, spectra in enumerate(_spectra(blocking, isa)):
        sizes[f"spectra {side}"], sizes[f"places {side}"] = spectra.floats, layout.places
        sizes[f"rows {side}"], sizes[f"planes {side}"] = height.points * layout.rows, depth.points * layout.plane
    return sizes


@Kernel
def accumulate(
    k: Builder,
    spec: Spec,
    sources: Table,
    gradient: Pointer,
    partials: Pointer,
    writes: Table,
    sizes: Table,
    slices: Value,
    groups: Value,
) -> None:
    """A task sums one slice of a group's boxes, in order, into its own part of `partials`."""
    k.flush_denormals()
    blocking, methods, block = spec.blocking, spec.blocking.methods, spec.blocking.block(k.isa)
    layout, spectra = boxes.Layout.passed(sizes), _spectra(blocking, k.isa)
    scratch = k.scratch_parts(scratch_sizes(blocking, layout, k.isa))
    readers = [Reader(k, source, sources, index) for index, source in enumerate(spec.sources)]
    maps = [method.to_points for method in methods], [transposed(method.to_outputs) for method in methods]
    is_flat = maps[0][1] == maps[1][1] == identity(1)
    ends = zip(
        (readers[0].table, writes), (layout.read_row, layout.written_row), boxes.pitches(blocking, k.isa), strict=True
    )
    sides = [
        planes.Planes(k, Patches(k, table), Matrix(scratch[f"planes {side}"], layout.plane), row, pitch)
        for side, (table, row, pitch) in enumerate(ends)
    ]

    def sums_of(input: Value, output: Value) -> weights.Rows:
        start = blocking.block_number(k.integer(0), input, output) * (blocking.points * block.size)
        return weights.Rows.stored(scratch["sums"] + start, methods, block)

    def multiply(d: Value, h: Value, w: Value, tiles: Value, add: Value) -> None:
        left, right = (own.at_point(scratch[f"spectra {side}"], w) for side, own in enumerate(spectra))
        for output, outputs in k.blocks(blocking.outputs, blocking.output_block):
            for input, inputs in k.blocks(blocking.inputs, blocking.input_block):
                factors, sums = (left.after(0, input), right.after(0, output)), sums_of(input, output).at(d, h)
                shape, ahead = (inputs, outputs, tiles), dense_gradient.Ahead(sums=methods[2].points * block.size)
                dense_gradient.sum_over_tiles(k, block, *factors, sums + w * block.size, shape, add, ahead)

    def add_box(box: Box, add: Value) -> None:
        rows = [
            TileRows(
                own,
                box,
                None if is_flat else maps[side][1],
                Matrix(scratch[f"rows {side}"], layout.rows),
                scratch[f"places {side}"],
            )
            for side, own in enumerate(sides)
        ]
        for d in k.range(methods[0].points):
            for each in rows:
                each.from_plane(d)
            for h in k.range(methods[1].points):
                for side, own in enumerate(rows):
                    for i in k.range(own.tiles):
                        points = spectra[side].of_tile(scratch[f"spectra {side}"], i)
                        transform(k, maps[side][2], own.line(d, h, i), points, sides[side].pitch)
                for w in k.range(methods[2].points):
                    multiply(d, h, w, rows[0].tiles, add)

    def to_taps(task: Value, add: Value) -> None:
        for output, outputs in k.blocks(blocking.outputs, blocking.output_block):
            for input, inputs in k.blocks(blocking.inputs, blocking.input_block):
                taps = partials + blocking.block_number(task, input, output) * (blocking.taps * block.size)
                back = weights.Transform(k, methods, block, inputs, outputs)
                for _ in back.from_points(sums_of(input, output), scratch["plane of taps"], taps, add):
                    pass

    for task in k.tasks():
        number, group = unravel(task, groups)
        start, stop = layout.boxes * number // slices, layout.boxes * (number + 1) // slices
        volume = gradient.cast(spec.gradient_dtype) + group * blocking.outputs
        for done in k.range(stop - start):
            box = Box.numbered(start + done, layout.boxes, layout.patches)
            sides[0].read(box, planes.parts_of(k, readers, group, blocking.inputs), maps[0][0])
            sides[1].read(box, [planes.Part(volume, sides[1].patches, range(blocking.outputs))], maps[1][0])
            add_box(box, done % KEPT_BOXES > 0)
            with k.when((start + done + 1).equals(stop) | ((done + 1) % KEPT_BOXES).equals(0)):
                to_taps(task, done >= KEPT_BOXES)
