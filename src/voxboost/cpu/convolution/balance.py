"""The same convolution, with each input channel scaled down by as much as its weights are scaled up.

In 16 bits channels share a scale, so one of raw CT values would otherwise drown another that is small but heavily
weighted. A pending activation is positively homogeneous, so the factor can join the affine map before it.
"""

import math
from array import array
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from voxboost.core.fusion import Source
from voxboost.core.geometry import Convolution
from voxboost.cpu.strided import PerElement
from voxboost.jit.builder import Builder, unravel
from voxboost.jit.values import Pointer, Value
from voxboost.plan import buffers
from voxboost.plan.buffers import Buffer
from voxboost.plan.kernel import Kernel

_LEAST_FACTOR = 2.0**-24


class _Spec(NamedTuple):
    taps: int
    dtype: torch.dtype
    transposed: bool


def _filters(k: Builder, spec: _Spec, channel: Value, inputs: Value, outputs: Value) -> Iterator[tuple[Value, int]]:
    """The offset and the lanes of each vector of one input channel's weights. The counts are those of a group."""
    group, input = unravel(channel, inputs)
    for output in k.range(outputs):
        number = channel * outputs + output if spec.transposed else (group * outputs + output) * inputs + input
        yield from ((number * spec.taps + tap, lanes) for tap, lanes in k.vectors(spec.taps))


@Kernel
def _measure(k: Builder, spec: _Spec, weight: Pointer, sizes: Pointer, inputs: Value, outputs: Value) -> None:
    for channel in k.tasks():
        total = k.variable(k.vector(0.0))
        for offset, lanes in _filters(k, spec, channel, inputs, outputs):
            total.value += abs((weight.cast(spec.dtype) + offset).load(lanes))
        sizes[channel] = total.value.total()


@Kernel
def _scale(
    k: Builder,
    spec: _Spec,
    weight: Pointer,
    sizes: Pointer,
    factors: Pointer,
    scaled: Pointer,
    inputs: Value,
    outputs: Value,
) -> None:
    for channel in k.tasks():
        first, largest = channel - channel % inputs, k.variable(sizes[channel])
        for other in k.range(first, first + inputs):
            largest.value = largest.value.maximum(sizes[other])
        share = sizes[channel] / largest.value
        factors[channel] = factor = share.either_nan(share).choose(1.0, share).maximum(_LEAST_FACTOR)
        for offset, lanes in _filters(k, spec, channel, inputs, outputs):
            (scaled + offset).store((weight.cast(spec.dtype) + offset).load(lanes) / factor, lanes)


@PerElement
def _product(left: Value, right: Value) -> Sequence[Value]:
    return [left * right]


class Balance:
    def __init__(self, weight: Buffer, geometry: Convolution) -> None:
        channels = geometry.groups * geometry.inputs
        header = _Spec(math.prod(weight.shape[2:]), weight.dtype, geometry.transposed), channels, weight.numel()
        sizes, self._factors, self.weight = (buffers.empty(shape) for shape in ((channels,), (channels,), weight.shape))
        shared = {"weight": weight, "sizes": sizes, "inputs": geometry.inputs, "outputs": geometry.outputs}
        _measure(*header, **shared)
        _scale(*header, factors=self._factors, scaled=self.weight, **shared)

    def sources(self, sources: Sequence[Source]) -> Iterator[Source]:
        first, unchanged = 0, buffers.constant(array("f", [1, 0])).view(2, 1)
        for source in sources:
            samples, channels = source.volume.shape[:2]
            affine = buffers.empty((samples, 2, channels))
            _product([affine], source.affine or unchanged, self._factors[first : first + channels])
            first += channels
            yield source._replace(affine=affine)
