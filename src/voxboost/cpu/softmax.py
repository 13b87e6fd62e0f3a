"""Softmax over the channels of a channels-last volume."""

import math

from voxboost.core.arithmetic import ceil_div
from voxboost.core.fusion import Source
from voxboost.cpu import layout
from voxboost.cpu.activation import exp_of_negative
from voxboost.cpu.sources import Reader, SourceSpec, addresses
from voxboost.jit.builder import Builder, unravel
from voxboost.jit.values import Pointer, Table, Value
from voxboost.plan import buffers, draft
from voxboost.plan.buffers import Buffer
from voxboost.plan.kernel import Kernel

_TASK_VOXELS = 2048


@Kernel
def _softmax(k: Builder, spec: SourceSpec, sources: Table, y: Pointer, voxels: Value) -> None:
    reader, row = Reader(k, spec, sources, 0), k.scratch()
    for task in k.tasks():
        sample, part = unravel(task, (voxels + _TASK_VOXELS - 1) // _TASK_VOXELS)
        for voxel in k.range(part * _TASK_VOXELS, ((part + 1) * _TASK_VOXELS).minimum(voxels)):
            start = (sample * voxels + voxel) * spec.channels
            peak, total = k.variable(k.vector(-math.inf)), k.variable(k.vector(0.0))
            for channel, lanes in k.vectors(spec.channels):
                x = (reader.volume + start + channel).load(lanes)
                x = reader.pending(sample, channel, lanes)(x) if reader.pending else x
                x = x.shuffle(k.vector(-math.inf), [lane if lane < lanes else k.lanes for lane in range(k.lanes)])
                (row + channel).store(x)
                peak.value = peak.value.maximum(x)
            largest = k.vector(peak.value.total(Value.maximum))
            for channel in k.range(0, spec.channels, k.lanes):
                (row + channel).store(weights := exp_of_negative((row + channel).load() - largest))
                total.value += weights
            factor = k.vector(1 / total.value.total())
            for channel, lanes in k.vectors(spec.channels):
                (y + start + channel).store((row + channel).load() * factor, lanes)


def softmax(source: Source) -> Buffer:
    """In float32."""
    x = layout.dense_as(source.volume, channels_first=False)
    y, voxels, source = buffers.volume(x.shape, x.dtype), math.prod(x.shape[2:]), source._replace(volume=x)
    header = SourceSpec.of(source), len(x) * ceil_div(voxels, _TASK_VOXELS), x.numel(), x.shape[1] + 16
    with draft.noting(overwritable=(y, [x])):
        _softmax(*header, sources=addresses([source]), y=y, voxels=voxels)
    return y
