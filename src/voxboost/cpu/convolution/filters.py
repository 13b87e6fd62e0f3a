"""Tells filters that people write down from learned ones, by their values.

Ones, boxes, Gaussians, differences and one-hot gathers are used for their exact zeros, signs and counts. Winograd's
method and 16-bit products keep none of those.
"""

from collections.abc import Iterator

import torch

from voxboost.core.arithmetic import ceil_div
from voxboost.jit.builder import Builder
from voxboost.jit.flow import Variable
from voxboost.jit.values import Pointer, Table, Value
from voxboost.plan.buffers import Buffer
from voxboost.plan.kernel import Kernel

_LEAST_SAMPLED_FILTERS = 16
_PREFETCHED_OUTPUTS = 4  # each filter that is read misses the cache
_FEW_MAGNITUDES, _COUNTED_VALUES = 16, 256
_LEAST_LIVE = 1e-6  # smaller weights of a float16 checkpoint repeat by chance
_LEAST_WHOLE = 2.0**23  # a float32 this large has no fraction


def _count(counter: Variable, condition: Value) -> None:
    counter.value += condition.choose(1, 0)


@Kernel
def _examine(
    k: Builder,
    dtype: torch.dtype,
    weight: Pointer,
    outputs: Value,
    inputs: Value,
    taps: Value,
    each: Value,
    found: Table,
) -> None:
    """It reads `each` filters of every output channel."""

    def sampled(output: Value) -> Iterator[Pointer]:
        """Each output channel starts at another input, so that no one dead input decides."""
        for i in k.range(each):
            yield weight.cast(dtype) + (output * inputs + (output + i * inputs // each) % inputs) * taps

    def is_live(values: Pointer) -> Value:
        tap = k.variable(0)
        for current in k.until(tap, taps):
            tap.value = values[current].equals(0.0).choose(current + 1, taps + 1)
        return tap.value > taps

    def is_symmetric(output: Value) -> Value:
        """As in a bank of Gabor filters, or where a box shares a layer with learned filters."""
        unequal, large = k.variable(0), k.variable(0)
        for values in sampled(output):
            for tap in k.range(unequal.value.equals(0).choose(taps, 0)):
                _count(unequal, ~abs(values[tap]).equals(abs(values[taps - 1 - tap])))
                _count(large, abs(values[tap]) > _LEAST_LIVE)
        return unequal.value.equals(0) & (large.value > 0) & (taps > 1)

    def has_few_values(size: Value) -> Value:
        """Whether a spread of the live filters' values has few magnitudes, or only whole numbers."""
        magnitudes, step = k.scratch(), ((size + _COUNTED_VALUES - 1) // _COUNTED_VALUES) | 1
        tap, counted, distinct, fractions = (k.variable(0) for _ in range(4))
        for output in k.range(outputs):
            is_open = (distinct.value <= _FEW_MAGNITUDES) | fractions.value.equals(0)
            for values in sampled(output):
                with k.when(is_open), k.when(is_live(values)):
                    for current in k.until(tap, taps):
                        magnitude, repeats = abs(values[current]), k.variable(0)
                        bounded = (magnitude < _LEAST_WHOLE).choose(magnitude, 0.0)
                        _count(fractions, ~bounded.equals(bounded.to("i32").to("float")))
                        with k.when(distinct.value <= _FEW_MAGNITUDES):
                            for earlier in k.range(distinct.value):
                                _count(repeats, magnitudes[earlier].equals(magnitude))
                            magnitudes[distinct.value] = magnitude
                            _count(distinct, repeats.value.equals(0))
                        counted.value, tap.value = counted.value + 1, current + step
                    tap.value -= taps
        return (distinct.value <= (counted.value // 2).minimum(_FEW_MAGNITUDES)) | fractions.value.equals(0)

    for _ in k.tasks():
        live, positive, negative, symmetric = (k.variable(0) for _ in range(4))
        for output in k.range(outputs):
            for values in sampled((output + _PREFETCHED_OUTPUTS).minimum(outputs - 1)):
                for cell in values, values + taps // 2, values + (taps - 1):
                    cell.prefetch()
            _count(symmetric, is_symmetric(output))
            for values in sampled(output):
                _count(live, is_live(values))
                for tap in k.range(taps):
                    _count(positive, values[tap] > 0.0)
                    _count(negative, values[tap] < 0.0)
        size = live.value * taps
        is_mostly_blank = 4 * live.value <= outputs * each  # a trained layer may have some dead channels
        has_many_zeros = 3 * (positive.value + negative.value) <= 2 * size  # a causal mask leaves a little over half
        has_one_sign = positive.value.equals(0) | negative.value.equals(0)
        with k.when(is_mostly_blank | has_many_zeros | has_one_sign | (symmetric.value > 0) | has_few_values(size)):
            found[0] = 1


def find_written_down(weight: Buffer, found: Buffer) -> None:
    """Sets the flag for such contiguous weights. It reads a few filters of each channel, so it costs little."""
    outputs, inputs = weight.shape[:2]
    each, taps = min(inputs, max(2, ceil_div(_LEAST_SAMPLED_FILTERS, outputs))), weight.numel() // (outputs * inputs)
    sizes = {"outputs": outputs, "inputs": inputs, "taps": taps, "each": each}
    _examine(weight.dtype, 1, 0, _FEW_MAGNITUDES + 1, weight=weight, found=found, **sizes)
