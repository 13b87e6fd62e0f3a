"""The kernel for layers whose weights are transformed ahead. A task multiplies a box of patches, a plane at a time.

The loops over points are outermost, so a box reads each weight once, and only a few tiles' points ever exist at once.
"""

from typing import Any, NamedTuple

import torch

from voxboost.cpu.activation import EpilogueSpec
from voxboost.cpu.convolution import boxes, planes
from voxboost.cpu.convolution.blocking import Blocking
from voxboost.cpu.convolution.finishing import Finisher, Results
from voxboost.cpu.convolution.line_products import LineProducts
from voxboost.cpu.convolution.patches import Box, Patches
from voxboost.cpu.convolution.tile_products import TileProducts
from voxboost.cpu.microkernel import Matrix
from voxboost.cpu.sources import Reader, SourceSpec
from voxboost.jit.builder import Builder, unravel
from voxboost.jit.values import Index, Pointer, Real, Table, Value
from voxboost.plan.kernel import Kernel

Multiplier = LineProducts | TileProducts


class Spec(NamedTuple):
    blocking: Blocking
    multiplier: Any  # the class of a `Multiplier`
    sources: tuple[SourceSpec, ...]  # their channels count as side by side; grouped convolutions have one
    output_dtype: torch.dtype
    epilogue: EpilogueSpec


def scratch_sizes(blocking: Blocking, multiplier: Multiplier, layout: boxes.Layout) -> dict[str, Index]:
    """Unless a multiplier works in place, each plane's products take the place of the plane before."""
    count = blocking.methods[0].points + (not multiplier.is_in_place)
    return {"results": Results.floats(blocking.outputs), **multiplier.sizes(layout), "planes": count * layout.plane}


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
    blocking, depth, layout = spec.blocking, spec.blocking.methods[0], boxes.Layout.passed(sizes)
    multiply, (read_pitch, written_pitch) = (
        spec.multiplier(blocking, k.isa),
        boxes.pitches(blocking, k.isa),
    )
    scratch = k.scratch_parts(scratch_sizes(blocking, multiply, layout))
    readers = [Reader(k, source, sources, index) for index, source in enumerate(spec.sources)]
    points = Matrix(scratch["planes"], layout.plane)
    read_points = points if multiply.is_in_place else points.after(1, 0)
    inputs = planes.Planes(k, Patches(k, readers[0].table), read_points, layout.read_row, read_pitch)
    outputs = planes.Planes(k, Patches(k, writes), points, layout.written_row, written_pitch)
    epilogue = spec.epilogue.bind(scale, shift, slopes, alpha)
    finisher = Finisher(k, spec.epilogue, epilogue, groups * blocking.outputs, residual, moments, streams, False)

    for task in k.tasks():
        number, group = unravel(task, groups)
        box = Box.numbered(number, layout.boxes, layout.patches)
        inputs.read(box, planes.parts_of(k, readers, group, blocking.inputs), depth.to_points, multiply.encoding)
        multiply(inputs, outputs, box, weight + group * group_floats, layout, scratch)
        results = Results(
            finisher, y.cast(spec.output_dtype), group * blocking.outputs, blocking.outputs, scratch["results"]
        )
        outputs.write(box, depth.to_outputs, results)
    finisher.report(flags)
