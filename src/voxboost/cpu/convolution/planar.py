"""A 1×1×1 convolution that writes channels-first, so that a network's logits need no conversion.

Vectors run along the voxels. A strip of them is transposed once, in cache, and then serves every output channel.
"""

import math
from typing import NamedTuple

import torch

from voxboost.core.arithmetic import ceil_div
from voxboost.core.fusion import Epilogue
from voxboost.core.geometry import Convolution
from voxboost.cpu import layout, microkernel, strided
from voxboost.cpu.activation import per_channel
from voxboost.cpu.convolution.slabs import Job
from voxboost.cpu.microkernel import LINE_FLOATS, Accumulator, Matrix
from voxboost.cpu.sources import Reader, SourceSpec, addresses
from voxboost.jit.builder import Builder, unravel
from voxboost.jit.values import Pointer, Table, Value
from voxboost.plan import draft
from voxboost.plan.buffers import Buffer
from voxboost.plan.kernel import Kernel

_STRIP = 128  # voxels
_PITCH = _STRIP + LINE_FLOATS  # keeps the channels of a strip out of each other's cache sets
_TASK_STRIPS = 32
_MOST_INPUTS = 128  # with more, a strip would leave the cache


class _Spec(NamedTuple):
    source: SourceSpec
    outputs: int


def suits(geometry: Convolution, epilogue: Epilogue) -> bool:
    scale, _, activation, residual, moments, _ = epilogue
    is_plain = scale is None and residual is None and moments is None and activation.kind == "identity"
    has_strip = math.prod(geometry.output_shape[3:]) >= _STRIP  # in a plane, which is the thinnest slab
    return geometry.is_pointwise and geometry.inputs <= _MOST_INPUTS and is_plain and has_strip


@Kernel
def _convolve(
    k: Builder,
    spec: _Spec,
    sources: Table,
    weight: Pointer,
    bias: Pointer,
    y: Pointer,
    voxels: Value,
    channel_stride: Value,
) -> None:
    k.flush_denormals()
    reader, inputs, stage = Reader(k, spec.source, sources, 0), spec.source.channels, Matrix(k.scratch(), _PITCH)

    def transpose(sample: Value, strip: Matrix) -> None:
        for voxel in k.range(0, _STRIP, k.lanes):
            for channel, lanes in k.vectors(inputs):
                vectors = [strip.at(voxel + i, channel).load(lanes) for i in range(k.lanes)]
                if reader.pending:
                    vectors = list(map(reader.pending(sample, channel, lanes), vectors))
                for i, vector in enumerate(layout.transposed(k, vectors)[:lanes]):
                    stage.at(channel + i, voxel).store(vector)

    def multiply(results: Matrix, following: Pointer) -> None:
        width, line = microkernel.panel_width(k.isa), LINE_FLOATS * 4 // spec.source.dtype.itemsize
        steps = ceil_div(spec.outputs, k.isa.tile_rows) * (_STRIP // width)
        fetched = k.variable(0)
        for output, rows in k.blocks(spec.outputs, k.isa.tile_rows):
            for column in k.range(0, _STRIP, width):
                for _ in k.range(ceil_div(_STRIP * inputs, line * steps)):
                    (following + fetched.value).prefetch(level=2)
                    fetched.value += line
                sums = Accumulator(k, rows, width)
                sums.add_product(Matrix(weight + output * inputs, inputs), stage.after(0, column), inputs)
                for (row, lane), total in sums.sums.items():
                    cell = results.at(output + row, column + lane)
                    cell.store(total.value + bias[output + row])
                    (cell + _STRIP).prefetch(level=2)

    task_voxels = _STRIP * _TASK_STRIPS
    for task in k.tasks():
        sample, part = unravel(task, (voxels + task_voxels - 1) // task_voxels)
        for start in k.range(part * task_voxels, ((part + 1) * task_voxels).minimum(voxels), _STRIP):
            first = start.minimum(voxels - _STRIP)  # the last strip overlaps the one before, with the same results
            strip = Matrix(reader.volume + (sample * voxels + first) * inputs, inputs)
            transpose(sample, strip)
            multiply(Matrix(y + sample * spec.outputs * channel_stride + first, channel_stride), strip.at(_STRIP, 0))


def convolve(job: Job, weight: Buffer) -> None:
    """From one dense source, into a float32 channels-first volume or a slab of one."""
    (source,), y = job.sources, job.y
    (batch, outputs), voxels = y.shape[:2], math.prod(y.shape[2:])
    with draft.noting(method="direct, to channels-first"):
        _convolve(
            _Spec(SourceSpec.of(source), outputs),
            batch * ceil_div(voxels, _STRIP * _TASK_STRIPS),
            y.numel(),
            source.volume.shape[1] * _PITCH,
            sources=addresses([source]),
            weight=strided.contiguous(weight, torch.float32),
            bias=per_channel(job.epilogue.shift or strided.number(0), outputs),
            y=y,
            voxels=voxels,
            channel_stride=y.strides[1],
        )
