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
from voxboost.cpu.strided import PerElement
from voxboost.jit.builder import Builder
from voxboost.jit.values import Pointer, Value
from voxboost.plan import buffers
from voxboost.plan.buffers import Buffer
from voxboost.plan.kernel import Kernel

_LEAST_FACTOR = 2.0**-24


class _Spec(NamedTuple):
    taps: int
    dtype: torch.dtype
    transposed: bool


def _filters(k: Builder, spec: _Spec, input: Value, inputs: Value, outputs: Value) -> Iterator[tuple[Value, int]]:
    """The offset and the lanes of each vector of one input channel's weights."""
    for output in k.range(outputs):
        start = (input * outputs + output if spec.transposed else output * inputs + input) * spec.taps
        yield from ((start + tap, lanes) for tap, lanes in k.vectors(spec.taps))


@Kernel
def _measure(k: Builder, spec: _Spec, weight: Pointer, sizes: Pointer, inputs: Value, outputs: Value) -> None:
    for input in k.tasks():
        total = k.variable(k.vector(0.0))
        for offset, lanes in _filters(k, spec, input, inputs, outputs):
            total.value += abs((weight.cast(spec.dtype) + offset).load(lanes))
        sizes[input] = total.value.total()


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
    largest = k.variable(sizes[0])
    for input in k.range(inputs):
        largest.value = largest.value.maximum(sizes[input])
    for input in k.tasks():
        share = sizes[input] / largest.value
        factors[input] = factor = share.either_nan(share).choose(1.0, share).maximum(_LEAST_FACTOR)
        for offset, lanes in _filters(k, spec, input, inputs, outputs):
            (scaled + offset).store((weight.cast(spec.dtype) + offset).load(lanes) / factor, lanes)


@PerElement
def _product(left: Value, right: Value) -> Sequence[Value]:
    return [left * right]


class Balance:
    def __init__(self, weight: Buffer, transposed: bool) -> None:
        inputs, outputs = weight.shape[:2] if transposed else weight.shape[1::-1]
        header = _Spec(math.prod(weight.shape[2:]), weight.dtype, transposed), inputs, weight.numel()
        shared = {"weight": weight, "sizes": buffers.empty((inputs,)), "inputs": inputs, "outputs": outputs}
        self._factors, self.weight = buffers.empty((inputs,)), buffers.empty(weight.shape)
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
