"""Runs a large convolution slab by slab, and gives back its input's memory as it goes.

An output's pages exist only once they are written, so the two together never take much more than one.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from voxboost.core.arithmetic import ceil_div, round_up
from voxboost.core.fusion import Epilogue, Source
from voxboost.core.geometry import Convolution, is_dense
from voxboost.jit import buffers, threads

SLAB_BYTES = 16 << 20
_LEAST_SLABS = 4
_THICKEST = 2  # a launch and its release cost a millisecond, so a larger volume gets slabs of up to twice the size
_THREADS_PER_SLAB = 4  # more get a thicker one, so that each has many tasks between barriers


Unwritten = Callable[[int, range], Source]  # computes these planes of one sample, which last until its next call


class Job(NamedTuple):
    sources: Sequence[Source]
    y: torch.Tensor
    geometry: Convolution
    epilogue: Epilogue


class Whole(NamedTuple):
    """A job that is still to be cut."""

    sources: Sequence[Source | Unwritten]
    y: torch.Tensor
    geometry: Convolution
    epilogue: Epilogue


Cut = Callable[[Whole], Job]  # gives one slab


def uncut(whole: Whole) -> Job:
    sources = [source for source in whole.sources if isinstance(source, Source)]
    assert len(sources) == len(whole.sources)
    return Job(sources, *whole[1:])


def suits(geometry: Convolution) -> bool:
    read = geometry.groups * geometry.inputs * math.prod(axis.input for axis in geometry.axes)
    is_large = 4 * min(read, math.prod(geometry.output_shape[1:])) >= _LEAST_SLABS * SLAB_BYTES
    return is_large and geometry.padding_mode == "zeros"


def consuming(job: Whole, tile: int) -> Iterator[Cut]:
    """Each slab must have been run before the next is asked for. It holds whole tiles of this depth."""
    geometry, volumes = job.geometry, [source.volume for source in job.sources if isinstance(source, Source)]
    axis, sample_bytes = geometry.axes[0], 4 * math.prod(geometry.output_shape[1:])
    has_gaps = not all(is_dense(volume, channels_first=False) for volume in volumes)
    if len(volumes) == len(job.sources) and (has_gaps or not suits(geometry)):
        yield uncut
        return
    period = tile * axis.outputs_per_step(geometry.transposed)
    slab_bytes = min(max(sample_bytes // _LEAST_SLABS, SLAB_BYTES), _THICKEST * SLAB_BYTES)
    slab_bytes = max(slab_bytes, SLAB_BYTES * ceil_div(threads.count(), _THREADS_PER_SLAB))
    planes = round_up(ceil_div(axis.output, ceil_div(sample_bytes, slab_bytes)), period)
    slabs = [range(start, min(start + planes, axis.output)) for start in range(0, axis.output, planes)]
    next_reads = [axis.reads(slab, geometry.transposed).start for slab in slabs[1:]]
    released = 0  # in planes of the whole batch
    for sample in range(geometry.batch):
        for slab, next_read in zip(slabs, [*next_reads, axis.input], strict=True):
            yield functools.partial(_slab, sample=sample, outputs=slab)
            finished = sample * axis.input + next_read
            for volume in [] if has_gaps else volumes:
                plane_bytes = volume.nbytes // (geometry.batch * axis.input)
                buffers.release(volume, released * plane_bytes, finished * plane_bytes)
            released = finished


def planes_of(source: Source, sample: int, planes: range) -> Source:
    volume, affine, activation = source
    samples = slice(sample, sample + 1)
    return Source(
        volume[samples, :, planes.start : planes.stop], None if affine is None else affine[samples], activation
    )


def _slab(job: Whole, sample: int, outputs: range) -> Job:
    (axis, *others), transposed = job.geometry.axes, job.geometry.transposed
    samples, inputs = slice(sample, sample + 1), axis.reads(outputs, transposed)
    written = samples, slice(None), slice(outputs.start, outputs.stop)
    sources = [
        planes_of(each, sample, inputs) if isinstance(each, Source) else each(sample, inputs) for each in job.sources
    ]
    residual, moments = job.epilogue.residual, job.epilogue.moments
    epilogue = job.epilogue._replace(
        residual=None if residual is None else residual[written],
        moments=None if moments is None else moments[samples],
    )
    geometry = job.geometry._replace(batch=1, axes=(axis.part(inputs, outputs, transposed), *others))
    return Job(sources, job.y[written], geometry, epilogue)
