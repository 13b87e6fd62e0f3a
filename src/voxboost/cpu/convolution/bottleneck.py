"""Two 1×1×1 convolutions with an activation between them. The wide volume exists a strip at a time, in cache."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

from voxboost.core.arithmetic import ceil_div
from voxboost.core.fusion import Activation, Epilogue, Source
from voxboost.core.geometry import Convolution
from voxboost.cpu import layout, microkernel, strided
from voxboost.cpu.activation import EpilogueSpec, activate, epilogue_arguments, per_channel
from voxboost.cpu.microkernel import Accumulator, Matrix
from voxboost.cpu.sources import Reader, SourceSpec, addresses
from voxboost.jit import machine
from voxboost.jit.builder import Builder, unravel
from voxboost.jit.values import Pointer, Real, Table, Value
from voxboost.plan import buffers, draft
from voxboost.plan.buffers import Buffer
from voxboost.plan.kernel import Kernel

_STRIP = 48  # voxels, which is a whole number of register tiles
_TASK_STRIPS = 16
_MOST_WEIGHTS = 1 << 18  # each strip reads them all
_LEAST_CHANNELS = 16


class _Spec(NamedTuple):
    source: SourceSpec
    hidden: int
    outputs: int
    activation: str
    epilogue: EpilogueSpec

    @property
    def pitches(self) -> tuple[int, int]:
        """Of a strip's inputs and of its hidden values, each an odd number of cache lines."""
        inputs, hidden = (microkernel.staggered(count) for count in (self.source.channels, self.hidden))
        return inputs, hidden


def suits(expansion: Convolution, projection: Convolution) -> bool:
    channels = expansion.inputs, expansion.outputs, projection.outputs
    is_small = expansion.outputs * (expansion.inputs + projection.outputs) <= _MOST_WEIGHTS
    is_long = math.prod(projection.output_shape[2:]) >= _STRIP
    return (
        expansion.is_pointwise and projection.is_pointwise and min(channels) >= _LEAST_CHANNELS and is_small and is_long
    )


def _products(
    k: Builder, strip: Matrix, weight: Pointer, inputs: int, outputs: int
) -> Iterator[tuple[Value, Value, int, Value]]:
    """The row, first channel, lanes and values of each vector of a strip's product."""
    panel = microkernel.panel_width(k.isa)
    for column, columns in k.blocks(outputs, panel):
        for row in k.range(0, _STRIP, k.isa.tile_rows):
            sums = Accumulator(k, k.isa.tile_rows, columns)
            sums.add_product(strip.after(row, 0), Matrix(weight + column * inputs, panel), inputs)
            for (i, lane), total in sums.sums.items():
                yield row + i, column + lane, min(k.lanes, columns - lane), total.value


@Kernel
def _convolve(
    k: Builder,
    spec: _Spec,
    sources: Table,
    expansion: Pointer,
    bias: Pointer,
    inner_slopes: Pointer,
    projection: Pointer,
    y: Pointer,
    voxels: Value,
    residual: Pointer,
    scale: Pointer,
    shift: Pointer,
    slopes: Pointer,
    alpha: Real,
) -> None:
    k.flush_denormals()
    reader, inputs = Reader(k, spec.source, sources, 0), spec.source.channels
    staged = Matrix(k.scratch(), spec.pitches[0])
    hidden, finish = Matrix(staged.at(_STRIP, 0), spec.pitches[1]), spec.epilogue.bind(scale, shift, slopes, alpha)

    def stage(sample: Value, first: Value) -> None:
        for row in k.range(_STRIP):
            for channel, lanes in k.vectors(inputs):
                cell = reader.volume + (first + row) * inputs + channel
                (cell + _STRIP * inputs).prefetch(level=2)
                vector = cell.load(lanes)
                staged.at(row, channel).store(
                    reader.pending(sample, channel, lanes)(vector) if reader.pending else vector
                )

    def expand() -> None:
        for row, channel, _, vector in _products(k, staged, expansion, inputs, spec.hidden):
            hidden.at(row, channel).store(vector)
        for channel, lanes in k.vectors(spec.hidden):
            addend, slope = ((each + channel).load(lanes) for each in (bias, inner_slopes))
            at_once = 2 if k.isa.hoists_loads else 4
            for row in k.range(0, _STRIP, at_once):
                cells = [hidden.at(row + i, channel) for i in range(at_once)]
                results = [activate(spec.activation, cell.load() + addend, slope) for cell in cells]
                for cell, result in zip(cells, results, strict=True):
                    cell.store(result)

    def project(first: Value) -> None:
        for row, channel, lanes, vector in _products(k, hidden, projection, spec.hidden, spec.outputs):
            place = (first + row) * spec.outputs + channel
            addend = residual + place if spec.epilogue.has_residual else None
            (y + place).store(finish(vector, channel, lanes, addend), lanes)
            for volume in filter(None, (addend, y + place)):
                (volume + _STRIP * spec.outputs).prefetch(level=2)

    task_voxels = _STRIP * _TASK_STRIPS
    for task in k.tasks():
        sample, part = unravel(task, (voxels + task_voxels - 1) // task_voxels)
        for start in k.range(part * task_voxels, ((part + 1) * task_voxels).minimum(voxels), _STRIP):
            first = sample * voxels + start.minimum(voxels - _STRIP)  # the last strip overlaps the one before
            stage(sample, first)
            expand()
            project(first)


class Expansion(NamedTuple):
    """The first convolution, with its activation, as the source of the second."""

    source: Source
    weight: Buffer
    bias: Buffer | None
    activation: Activation


def convolve(expansion: Expansion, projection: Buffer, epilogue: Epilogue) -> Buffer:
    """With contiguous weights, in float32, and without moments."""
    source, weight, bias, activation = expansion
    source = source._replace(volume=layout.dense_as(source.volume, channels_first=False))
    (batch, _, *size), hidden, outputs = source.volume.shape, len(weight), len(projection)
    y, voxels = buffers.volume((batch, outputs, *size), torch.float32), math.prod(size)
    spec = _Spec(SourceSpec.of(source), hidden, outputs, activation.kind, EpilogueSpec.of(epilogue))
    panel = microkernel.panel_width(machine.target().isa)
    with draft.noting(method="bottleneck"):
        _convolve(
            spec,
            batch * ceil_div(voxels, _STRIP * _TASK_STRIPS),
            batch * voxels * hidden,
            _STRIP * sum(spec.pitches),
            sources=addresses([source]),
            expansion=strided.in_panels(weight, panel),
            bias=per_channel(bias or strided.number(0), hidden),
            inner_slopes=per_channel(activation.slopes or strided.number(activation.alpha), hidden),
            projection=strided.in_panels(projection, panel),
            y=y,
            voxels=voxels,
            residual=epilogue.residual and layout.dense_as(epilogue.residual, channels_first=False),
            **epilogue_arguments(epilogue, outputs),
        )
    return y
