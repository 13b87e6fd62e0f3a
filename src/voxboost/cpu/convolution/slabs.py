"""Runs a large convolution slab by slab.

The memory planner then lays the result over the planes of the input that are spent, so the two together never take
much more than one.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from voxboost.core.arithmetic import ceil_div, round_up
from voxboost.core.fusion import Epilogue, Source
from voxboost.core.geometry import Convolution
from voxboost.plan import threads
from voxboost.plan.buffers import Buffer

SLAB_BYTES = 16 << 20
_LEAST_SLABS = 4
_THICKEST = 2  # each slab ends with threads that wait, so a larger volume gets slabs of up to twice the size
_THREADS_PER_SLAB = 4  # more get a thicker one, so that each has many tasks between barriers


Unwritten = Callable[[int, range], Source]  # computes these planes of one sample


class Job(NamedTuple):
    sources: Sequence[Source]
    y: Buffer
    geometry: Convolution
    epilogue: Epilogue


def suits(geometry: Convolution) -> bool:
    read = geometry.groups * geometry.inputs * math.prod(axis.input for axis in geometry.axes)
    is_large = 4 * min(read, math.prod(geometry.output_shape[1:])) >= _LEAST_SLABS * SLAB_BYTES
    return is_large and geometry.padding_mode == "zeros"


def are_wanted(sources: Sequence[Source | Unwritten], geometry: Convolution) -> bool:
    return suits(geometry) and any(not isinstance(each, Source) or each.volume.slot.is_spent for each in sources)


def jobs(
    sources: Sequence[Source | Unwritten], y: Buffer, geometry: Convolution, epilogue: Epilogue, tile: int
) -> Iterator[Job]:
    """One for all, or one for each slab, which holds whole tiles of this depth."""
    if not are_wanted(sources, geometry):
        yield Job([each for each in sources if isinstance(each, Source)], y, geometry, epilogue)
        return
    (axis, *others), transposed = geometry.axes, geometry.transposed
    sample_bytes = 4 * math.prod(geometry.output_shape[1:])
    slab_bytes = min(max(sample_bytes // _LEAST_SLABS, SLAB_BYTES), _THICKEST * SLAB_BYTES)
    slab_bytes = max(slab_bytes, SLAB_BYTES * ceil_div(threads.count(), _THREADS_PER_SLAB))
    planes = round_up(
        ceil_div(axis.output, ceil_div(sample_bytes, slab_bytes)), tile * axis.outputs_per_step(transposed)
    )
    for sample, start in itertools.product(range(geometry.batch), range(0, axis.output, planes)):
        outputs, samples = range(start, min(start + planes, axis.output)), slice(sample, sample + 1)
        inputs, written = axis.reads(outputs, transposed), (samples, slice(None), slice(outputs.start, outputs.stop))
        residual, moments = epilogue.residual, epilogue.moments
        yield Job(
            [planes_of(each, sample, inputs) if isinstance(each, Source) else each(sample, inputs) for each in sources],
            y[written],
            geometry._replace(batch=1, axes=(axis.part(inputs, outputs, transposed), *others)),
            epilogue._replace(residual=residual and residual[written], moments=moments and moments[samples]),
        )


def planes_of(source: Source, sample: int, planes: range) -> Source:
    (volume, affine, activation), samples = source, slice(sample, sample + 1)
    return Source(volume[samples, :, planes.start : planes.stop], affine and affine[samples], activation)
