"""Runs a large convolution slab by slab, and gives back its input's memory as it goes.

An output's pages exist only once they are written, so the two together never take much more than one.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from voxboost.core.arithmetic import ceil_div
from voxboost.core.fusion import Epilogue, Source
from voxboost.core.geometry import Convolution, is_dense
from voxboost.jit import buffers, threads

SLAB_BYTES = 16 << 20
_LEAST_SLABS = 4
_THREADS_PER_SLAB = 4  # more get a thicker one, so that each has many tasks between barriers


class Job(NamedTuple):
    sources: Sequence[Source]
    y: torch.Tensor
    geometry: Convolution
    epilogue: Epilogue


Cut = Callable[[Job], Job]  # gives one slab of a job


def uncut(job: Job) -> Job:
    return job


def consuming(job: Job, tile: int) -> Iterator[Cut]:
    """Each slab must have been run before the next is asked for. It holds whole tiles of this depth."""
    geometry, volumes = job.geometry, [source.volume for source in job.sources]
    axis, sample_bytes = geometry.axes[0], 4 * job.y[0].numel()
    is_worth_it = min(sample_bytes, sum(4 * volume[0].numel() for volume in volumes)) >= _LEAST_SLABS * SLAB_BYTES
    is_dense_input = all(is_dense(volume, channels_first=False) for volume in volumes)
    if not (is_worth_it and is_dense_input and geometry.padding_mode == "zeros"):
        yield uncut
        return
    period = tile * axis.outputs_per_step(geometry.transposed)
    slab_bytes = SLAB_BYTES * ceil_div(threads.count(), _THREADS_PER_SLAB)
    planes = max(axis.output * slab_bytes // sample_bytes // period, 1) * period
    slabs = [range(start, min(start + planes, axis.output)) for start in range(0, axis.output, planes)]
    next_reads = [axis.reads(slab, geometry.transposed).start for slab in slabs[1:]]
    released = 0  # in planes of the whole batch
    for sample in range(geometry.batch):
        for slab, next_read in zip(slabs, [*next_reads, axis.input], strict=True):
            yield functools.partial(_slab, sample=sample, outputs=slab)
            finished = sample * axis.input + next_read
            for volume in volumes:
                plane_bytes = volume[0].nbytes // axis.input
                buffers.release(volume, released * plane_bytes, finished * plane_bytes)
            released = finished


def _slab(job: Job, sample: int, outputs: range) -> Job:
    (axis, *others), transposed = job.geometry.axes, job.geometry.transposed
    samples, inputs = slice(sample, sample + 1), axis.reads(outputs, transposed)
    read, written = ((samples, slice(None), slice(each.start, each.stop)) for each in (inputs, outputs))
    sources = [
        Source(volume[read], None if affine is None else affine[samples], activation)
        for volume, affine, activation in job.sources
    ]
    residual, moments = job.epilogue.residual, job.epilogue.moments
    epilogue = job.epilogue._replace(
        residual=None if residual is None else residual[written],
        moments=None if moments is None else moments[samples],
    )
    geometry = job.geometry._replace(batch=1, axes=(axis.part(inputs, outputs, transposed), *others))
    return Job(sources, job.y[written], geometry, epilogue)
