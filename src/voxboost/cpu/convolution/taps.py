"""Direct convolution, for layers that do little work for each output, such as a first layer or an upsampling.

A patch of the input is laid out once, with its padding and its norm. Results go straight from the registers to memory,
so they are written while the next ones are summed.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from voxboost.cpu import microkernel
from voxboost.cpu.activation import EpilogueSpec
from voxboost.cpu.convolution import boxes, direct, planes
from voxboost.cpu.convolution.algorithms import identity
from voxboost.cpu.convolution.blocking import Blocking
from voxboost.cpu.convolution.finishing import Finisher, Results
from voxboost.cpu.convolution.patches import Box, Patch, Patches
from voxboost.cpu.microkernel import STRETCH, Accumulator, Matrix
from voxboost.cpu.sources import Reader, SourceSpec
from voxboost.jit.builder import Builder, unravel
from voxboost.jit.machine import InstructionSet
from voxboost.jit.values import Index, Pointer, Real, Table, Value
from voxboost.plan.kernel import Kernel


class Spec(NamedTuple):
    blocking: Blocking  # with one block of inputs and one of outputs
    step: int  # voxels of a patch from one tile to the next, along the width
    sources: tuple[SourceSpec, ...]
    output_dtype: torch.dtype
    epilogue: EpilogueSpec


def segment_tiles(blocking: Blocking, isa: InstructionSet) -> int:
    """Those of a row that are summed together. A last segment runs past its row."""
    return microkernel.tile_heights(isa, blocking.block(isa).panel)[0]


def scratch_sizes(blocking: Blocking, layout: boxes.Layout) -> dict[str, Index]:
    return {"results": Results.floats(blocking.outputs), "planes": blocking.methods[0].inputs * layout.plane}


@Kernel
def convolve(
    k: Builder,
    spec: Spec,
    sources: Table,
    weight: Pointer,
    group_floats: Value,
    y: Pointer,
    writes: Table,
    sizes: Table,
    groups: Value,
    streams: Value,
    scale: Pointer,
    shift: Pointer,
    slopes: Pointer,
    alpha: Real,
    residual: Pointer,
    moments: Pointer,
    flags: Table,
) -> None:
    """A task takes one box and one group. `moments` has a [2, channels] array for each patch."""
    k.flush_denormals()
    blocking, block, layout = spec.blocking, spec.blocking.block(k.isa), boxes.Layout.passed(sizes)
    (depth, height, width), (along_depth, along_height, along_width) = blocking.methods, blocking.schemes
    scratch, tall = k.scratch_parts(scratch_sizes(blocking, layout)), segment_tiles(blocking, k.isa)
    readers = [Reader(k, source, sources, index) for index, source in enumerate(spec.sources)]
    points, pitch = Matrix(scratch["planes"], layout.plane), boxes.pitches(blocking, k.isa)[0]
    inputs, outputs = planes.Planes(k, Patches(k, readers[0].table), points, layout.read_row, pitch), Patches(k, writes)
    epilogue = spec.epilogue.bind(scale, shift, slopes, alpha)
    finisher = Finisher(k, spec.epilogue, epilogue, groups * blocking.outputs, residual, moments, streams, True)
    ahead = 2 * tall * width.outputs * blocking.outputs

    def width_taps(w: Value) -> Iterator[tuple[Index, Index]]:
        if along_width.transposed:
            yield from ((tap, voxel) for _, tap, voxel in direct.matches(k, along_width, direct.OUTPUT, w))
        else:
            yield from ((tap, tap) for tap in k.unrolled(along_width.kernel, 2 * STRETCH // blocking.inputs))

    def summed(first: Value, panel: Pointer, columns: int, d: Value, h: Value, w: Value) -> Accumulator:
        """One segment, at one of a tile's outputs."""
        sums = Accumulator(k, tall, columns)
        for _, tap_d, plane in direct.matches(k, along_depth, direct.OUTPUT, d):
            for _, tap_h, row in direct.matches(k, along_height, direct.OUTPUT, h):
                left = Matrix(points.at(plane, first + row * inputs.row), spec.step * pitch)
                right = Matrix(panel + (tap_d * height.points + tap_h) * (width.points * block.size), block.panel)
                for tap, voxel in width_taps(w):
                    sums.add_product(left.after(0, voxel * pitch), right.after(0, tap * block.size), blocking.inputs)
        return sums

    def write_row(i: Value, patch: Patch, d: Value, row: Value, weights: Pointer, results: Results) -> None:
        start, (tile_row, h) = patch.depth.offsets[d] + patch.height.offsets[row], unravel(row, height.outputs)
        with k.when(start >= 0):
            for tile in k.range(0, patch.width.tiles, tall):
                first = inputs.place(i, tile_row * inputs.patches.height.step, tile * spec.step)
                for w in k.range(width.outputs):
                    voxels = [(tile + j) * width.outputs + w for j in range(tall)]
                    offsets = [
                        (voxel < patch.width.voxels).choose(
                            patch.width.offsets[voxel.minimum(patch.width.voxels - 1)], -1
                        )
                        for voxel in voxels
                    ]
                    write = results.writer(patch.origin + start, offsets, patch.number, ahead)
                    for column, columns in k.blocks(blocking.outputs, block.panel):
                        sums = summed(first, weights + block.offset(0, column), columns, d, h, w)
                        for lane in sums.columns:
                            values = [sums.sums[j, lane].value for j in range(tall)]
                            write(values, column + lane, min(k.lanes, columns - lane))

    for task in k.tasks():
        number, group = unravel(task, groups)
        box = Box.numbered(number, layout.boxes, layout.patches)
        inputs.read(box, planes.parts_of(k, readers, group, blocking.inputs), identity(depth.inputs))
        results = Results(
            finisher, y.cast(spec.output_dtype), group * blocking.outputs, blocking.outputs, scratch["results"]
        )
        for i, patch in outputs.of(box):
            for d in k.range(depth.outputs):
                for row in k.range(patch.height.voxels):
                    write_row(i, patch, d, row, weight + group * group_floats, results)
    finisher.report(flags)
