"""Runs a large convolution slab by slab, and gives back its input's memory as it goes.

An output's pages exist only once they are written, so the two together never take much more than one.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from voxboost.core.arithmetic import even_block
from voxboost.core.fusion import Epilogue, Source
from voxboost.core.geometry import Convolution, is_dense
from voxboost.jit import buffers

SLAB_BYTES = 16 << 20
_LEAST_SLABS = 4
_TILE = 4  # slabs hold whole tiles


class Job(NamedTuple):
    sources: Sequence[Source]
    y: torch.Tensor
    geometry: Convolution
    epilogue: Epilogue


def consuming(job: Job) -> Iterator[Job]:
    """Each slab must have been run before the next is asked for."""
    geometry, volumes = job.geometry, [source.volume for source in job.sources]
    axis, sample_bytes = geometry.axes[0], job.y[0].nbytes
    always_reads = axis.padding <= (axis.kernel - 1) * axis.dilation
    is_simple = always_reads and not geometry.transposed and geometry.padding_mode == "zeros"
    is_worth_it = min(sample_bytes, sum(volume[0].nbytes for volume in volumes)) > _LEAST_SLABS * SLAB_BYTES
    if not (is_simple and is_worth_it and all(is_dense(volume, channels_first=False) for volume in volumes)):
        yield job
        return
    planes = even_block(axis.output, axis.output * SLAB_BYTES // sample_bytes, _TILE * axis.dilation)
    released = 0  # in planes of the whole batch
    for sample in range(geometry.batch):
        for start in range(0, axis.output, planes):
            yield _slab(job, sample, start, min(start + planes, axis.output))
            next_read = (start + planes) * axis.stride - axis.padding
            finished = sample * axis.input + min(max(next_read, 0), axis.input)
            for volume in volumes:
                plane_bytes = volume[0].nbytes // axis.input
                buffers.release(volume, released * plane_bytes, finished * plane_bytes)
            released = finished


def _slab(job: Job, sample: int, start: int, stop: int) -> Job:
    axis, *others = job.geometry.axes
    samples, first_read = slice(sample, sample + 1), start * axis.stride - axis.padding
    last_read = (stop - 1) * axis.stride - axis.padding + (axis.kernel - 1) * axis.dilation
    planes = range(max(first_read, 0), min(last_read + 1, axis.input))
    depth = axis._replace(input=len(planes), output=stop - start, padding=planes.start - first_read)
    sources = [
        Source(volume[samples, :, planes.start : planes.stop], None if affine is None else affine[samples], activation)
        for volume, affine, activation in job.sources
    ]
    residual, moments = job.epilogue.residual, job.epilogue.moments
    epilogue = job.epilogue._replace(
        residual=None if residual is None else residual[samples, :, start:stop],
        moments=None if moments is None else moments[samples],
    )
    return Job(sources, job.y[samples, :, start:stop], job.geometry._replace(batch=1, axes=(depth, *others)), epilogue)
