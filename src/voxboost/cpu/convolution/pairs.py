"""Sixteen-bit multiplication: two channels share each 32-bit word, and one instruction multiplies both.

Transforms stay in float32. Each line of points that the last one gives is scaled by its largest value and rounded.
Weights are scaled by their sum of magnitudes over a block of inputs, so no sum can leave 32 bits, whatever the data.
A NaN or an infinity goes into a scale, and so into the results, where the kernel notices it.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from voxboost.core.arithmetic import round_up
from voxboost.cpu.convolution import linear_maps, weights
from voxboost.cpu.convolution.algorithms import Rows, transposed
from voxboost.cpu.convolution.blocking import Blocking
from voxboost.cpu.convolution.transforms import Slots
from voxboost.cpu.microkernel import Matrix
from voxboost.jit.builder import Builder, unravel
from voxboost.jit.machine import InstructionSet
from voxboost.jit.values import Index, Pointer, Value
from voxboost.plan.kernel import Kernel

MOST_INPUTS = 128  # in a block. Each doubling costs both factors half a bit.
LONGEST_ROW = 46200  # with what rounding adds to it, under the root of 2³¹
_LARGEST_INT16 = 32767
_ROUNDER = 1.5 * 2**23  # adding this leaves the nearest integer in the low bits
_LEAST_SCALED = 1e-30  # keeps the reciprocal of a scale finite

Stored = tuple[Slots, Pointer]  # a tile


class _Chunk(NamedTuple):
    """Word `i` of it holds channels `first + i` and `first + words + i`, so that packing moves no lane."""

    first: Index
    channels: int
    words: int


def _chunks(k: Builder, channels: int) -> Iterator[_Chunk]:
    for first, count in k.blocks(channels, 2 * k.lanes):
        yield _Chunk(first, count, k.lanes if count > k.lanes else k.lanes // 2)


def words(channels: int, isa: InstructionSet) -> int:
    return round_up(channels, isa.lanes) // 2


def in_words(blocking: Blocking, isa: InstructionSet) -> Blocking:
    """As the multiplication sees it. With several input blocks, each must be of whole chunks."""
    return blocking._replace(inputs=words(blocking.inputs, isa), input_block=words(blocking.input_block, isa))


def block_of(blocking: Blocking, isa: InstructionSet) -> weights.Block:
    """Each panel of weights ends with a row of float32 scales."""
    block = in_words(blocking, isa).block(isa)
    return block._replace(inputs=block.inputs + 1)


def _largest_value(blocking: Blocking) -> int:
    """Values and weights share 31 bits, in the parts that gave the least error on trained networks."""
    return min(_LARGEST_INT16, int(2**16.5 / math.sqrt(blocking.input_block)))


def _gains(rows: Rows) -> list[float]:
    """By how much each point of a transform outgrows its inputs, as a share of the most that any does."""
    norms = [math.hypot(*row) for row in rows]
    return [norm / max(norms) for norm in norms]


def _magnitude(x: Value) -> Value:
    """As an integer, in whose order NaN is the largest."""
    return x.reinterpret("i32") & 0x7FFFFFFF


def _rounded(x: Value, factor: Value) -> Value:
    return (x * factor + _ROUNDER).reinterpret("i32")


def _packed(low: Value, high: Value) -> Value:
    return ((low & 0xFFFF) | (high << 16)).reinterpret("float")


def narrow_row(k: Builder, row: Pointer, channels: int, target: Pointer) -> Value:
    """Writes a whole number of vectors of words, and gives their scale. That is zero only for a row of zeros."""
    peak, squares = k.variable(k.vector(0, "i32")), k.variable(k.vector(0.0))
    for channel, lanes in k.vectors(channels):
        peak.value = peak.value.maximum(_magnitude((row + channel).load(lanes)))
    top = k.vector(peak.value.total(Value.maximum).reinterpret("float"))
    shrinking = 1 / top.maximum(_LEAST_SCALED)  # so that squares neither overflow nor vanish
    for channel, lanes in k.vectors(channels):
        shrunk = (row + channel).load(lanes) * shrinking
        squares.value += shrunk * shrunk
    growth = (LONGEST_ROW / k.vector(squares.value.total()).sqrt()).minimum(_LARGEST_INT16 - 1)
    factor = shrinking * growth
    for first, count in k.blocks(channels, 2 * k.lanes):
        low = _rounded((row + first).load(min(count, k.lanes)), factor)
        high = _rounded((row + first + k.lanes).load(count - k.lanes), factor) if count > k.lanes else low & 0
        (target + first // 2).store(_packed(low, high))
    return top.equals(0.0).choose(0.0, 1 / factor).total(lambda first, _: first)


def transform_line(k: Builder, blocking: Blocking, rows: Rows, voxels: Matrix, points: Matrix) -> Value:
    """Both have a column for each channel, and may be the same. Gives the line's scale."""
    gains = _gains(rows)
    peaks = [k.variable(k.vector(0, "i32")) for _ in gains]
    for channel, lanes in k.vectors(blocking.inputs):
        vectors = [voxels.at(i, channel).load(lanes) for i in range(len(rows[0]))]
        for i, vector in enumerate(linear_maps.apply(k, rows, vectors)):
            points.at(i, channel).store(vector)
            peaks[i].value = peaks[i].value.maximum(_magnitude(vector))
    peak = k.vector(_LEAST_SCALED).reinterpret("i32")
    for each, gain in zip(peaks, gains, strict=True):
        peak = peak.maximum(_magnitude(each.value.reinterpret("float") * (1 / gain)))
    return peak.total(Value.maximum).reinterpret("float") * (1 / _largest_value(blocking))


def narrow_line(k: Builder, blocking: Blocking, rows: Rows, points: Matrix, target: Matrix, scale: Value) -> None:
    """From what `transform_line` gave, to words."""
    factor = k.vector(1 / scale)
    factors = [factor * (1 / gain) for gain in _gains(rows)]
    for chunk in _chunks(k, blocking.inputs):
        for i, factor in enumerate(factors):
            low = _rounded(points.at(i, chunk.first).load(), factor)
            if chunk.words == k.lanes:
                high = _rounded(points.at(i, chunk.first + k.lanes).load(), factor)
            else:
                high = low.shuffle(low, range(chunk.words, chunk.words + k.lanes))
            target.at(i, chunk.first // 2).store(_packed(low, high), chunk.words)


def widen_line(k: Builder, rows: Rows, products: Matrix, target: Matrix, channels: int, scale: Value) -> None:
    """Begins the transform back, and undoes the line's scale."""
    for channel in k.range(0, channels, k.lanes):
        vectors = [products.at(i, channel).load() for i in range(len(rows[0]))]
        for i, vector in enumerate(linear_maps.apply(k, rows, vectors)):
            target.at(i, channel).store(vector * scale)


def narrow_tile(
    k: Builder, blocking: Blocking, maps: Sequence[Rows], staged: Stored, narrowed: Stored, scales: Pointer
) -> None:
    """Ends a tile's transform, along the depth, and writes its words and a scale for each line."""

    def line_of(stored: Stored, line: Value) -> Matrix:
        return Matrix(stored[1] + line * stored[0].pitch, stored[0].plane)

    # A row at a time, so that no line waits for its own maximum and its own division.
    for h in k.range(len(maps[1])):
        first = h * staged[0].extents[2]
        for w in k.range(len(maps[2])):
            points = line_of(staged, first + w)
            scales[first + w] = transform_line(k, blocking, maps[0], points, points)
        for w in k.range(len(maps[2])):
            lines = line_of(staged, first + w), line_of(narrowed, first + w)
            narrow_line(k, blocking, maps[0], *lines, scales[first + w])


def widen_tile(
    k: Builder, maps: Sequence[Rows], channels: int, products: Stored, stage: Slots, scales: Pointer
) -> None:
    (slots, start), has_one_line = products, math.prod(stage.extents) == 1
    for line in _lines(k, [transposed(rows) for rows in maps[1:]], slots):
        points = Matrix(start + line * slots.pitch, slots.plane)
        widen_line(k, maps[0], points, points, channels, scales[0 if has_one_line else line])


def _lines(k: Builder, to_points: Sequence[Rows], slots: Slots) -> Iterator[Value]:
    """The slot of each point in a plane."""
    for h in k.range(len(to_points[0])):
        for w in k.range(len(to_points[1])):
            yield h * slots.extents[2] + w


def weight_gains(k: Builder, blocking: Blocking, axis: int) -> Pointer:
    """For each point along the axis of the lines, what its values were divided by."""
    along, shares_input = blocking.methods[axis], all(method.inputs == 1 for method in blocking.methods)
    return k.constants([1.0] * along.points if shares_input else _gains(along.to_points), torch.float32)


def narrow_vector(k: Builder, blocking: Blocking, source: Pointer, target: Pointer, inputs: int, gain: Value) -> None:
    """The weights of one vector of outputs, at one point of one block."""
    block = block_of(blocking, k.isa)
    # Rounding may add a half to each weight, and float32's own error a little to their sum.
    largest_sum = (2**31 - 1) / (_largest_value(blocking) + 1) * 0.999 - blocking.input_block
    total, peak = k.variable(k.vector(0.0)), k.variable(k.vector(_LEAST_SCALED))
    for first, count in k.blocks(inputs, 4):  # in fours, so that no addition waits for the one before
        magnitudes = [abs((source + (first + i) * block.panel).load()) for i in range(count)]
        total.value += sum(magnitudes[1:], magnitudes[0])
        peak.value = peak.value.maximum(functools.reduce(Value.maximum, magnitudes))
    step = (total.value * (1 / largest_sum)).maximum(peak.value * (1 / (_LARGEST_INT16 - 1)))
    (target + (block.inputs - 1) * block.panel).store(step * gain)
    factor = 1 / step

    def weight(chunk: _Chunk, index: Value) -> Value:
        if chunk.channels == 2 * chunk.words:
            return _rounded((source + (chunk.first + index) * block.panel).load(), factor)
        values = (source + (chunk.first + index.minimum(chunk.channels - 1)) * block.panel).load()
        return _rounded((index < chunk.channels).choose(values, 0.0), factor)

    for chunk in _chunks(k, inputs):
        for word in k.range(chunk.words):
            packed = _packed(weight(chunk, word), weight(chunk, word + chunk.words))
            (target + (chunk.first // 2 + word) * block.panel).store(packed)


@Kernel
def narrow_weights(k: Builder, spec: tuple[Blocking, int], wide: Pointer, narrow: Pointer) -> None:
    """From packed float32 weights, for lines along the axis that `spec` gives. A task takes one point of one block."""
    blocking, axis = spec
    source_block, block, gains = blocking.block(k.isa), block_of(blocking, k.isa), weight_gains(k, blocking, axis)
    for task in k.tasks():
        counts = blocking.output_blocks, blocking.input_blocks, *(method.points for method in blocking.methods)
        _, column, row, *point = unravel(task, *counts)
        outputs = (blocking.outputs - column * blocking.output_block).minimum(blocking.output_block)
        for inputs in k.block_at(row * blocking.input_block, blocking.inputs, blocking.input_block):
            for output in k.range(0, outputs, k.lanes):
                source = wide + task * source_block.size + source_block.offset(0, output)
                target = narrow + task * block.size + block.offset(0, output)
                narrow_vector(k, blocking, source, target, inputs, gains[point[axis]])
