"""Moves a block of weights between the user's tensor and the form that the microkernel streams.

Weights are read afresh on every call, since nothing reliable tells us that they have not changed.
A block is a matrix of input channels × output channels for each tap or point, cut into panels.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from voxboost.core.arithmetic import round_up
from voxboost.cpu.convolution import linear_maps
from voxboost.cpu.convolution.algorithms import Algorithm, transposed
from voxboost.cpu.layout import transpose_block
from voxboost.cpu.microkernel import LINE_FLOATS, Matrix
from voxboost.jit.builder import Builder
from voxboost.jit.values import Index, Pointer, Value


class Block(NamedTuple):
    inputs: int
    outputs: int  # a whole number of vectors
    panel: int
    spacing: Value | None = None  # where it is part of a larger block, that one's size

    @property
    def size(self) -> Any:
        """Floats from one matrix to the next; the odd cache lines keep them out of each other's sets.

        With only one, a load would seem to depend on the last store to the next matrix, whose low bits are the same.
        """
        if self.spacing is not None:
            return self.spacing
        floats = self.inputs * round_up(self.outputs, self.panel)
        return floats + (5 * LINE_FLOATS if floats % (16 * LINE_FLOATS) == 0 else 0)

    def offset(self, input: Index, output: Index) -> Index:
        return output // self.panel * (self.inputs * self.panel) + input * self.panel + output % self.panel


class Rows(NamedTuple):
    """Where each row of points keeps its matrices. Without steps, the rows take turns in one place."""

    start: Pointer
    depth_step: int
    height_step: int
    block: Block

    @classmethod
    def stored(cls, start: Pointer, methods: Sequence[Algorithm], block: Block) -> "Rows":
        return cls(start, methods[1].points * methods[2].points, methods[2].points, block)

    def at(self, depth: Value, height: Value) -> Pointer:
        return self.start + (depth * self.depth_step + height * self.height_step) * self.block.size


class Part(NamedTuple):
    """Some of a weight tensor's channels. Its taps are contiguous."""

    start: Pointer
    inputs: int
    outputs: int
    taps: int
    input_stride: Index
    output_stride: Index


def elements(k: Builder, block: Block, inputs: int, outputs: int) -> Iterator[tuple[Value, Value]]:
    """The input and first output of each vector in a matrix, in memory order."""
    for output, width in k.blocks(round_up(outputs, k.lanes), block.panel):
        for input in k.range(inputs):
            yield from ((input, output + lane) for lane in range(0, width, k.lanes))


def load_taps(k: Builder, part: Part, block: Block, matrices: Pointer) -> None:
    for by_output, by_tap, outputs, taps in _squares(k, part, block, matrices):
        transpose_block(k, by_output, by_tap, outputs, taps, pad=True)


def store_taps(k: Builder, part: Part, block: Block, matrices: Pointer) -> None:
    for by_output, by_tap, outputs, taps in _squares(k, part, block, matrices):
        transpose_block(k, by_tap, by_output, taps, outputs)


def _squares(k: Builder, part: Part, block: Block, matrices: Pointer) -> Iterator[tuple[Matrix, Matrix, int, int]]:
    width = min(part.taps, k.lanes)
    for output, outputs in k.vectors(part.outputs):
        for input in k.range(part.inputs):
            by_output = Matrix(part.start + input * part.input_stride, part.output_stride)
            by_tap = Matrix(matrices + block.offset(input, output), block.size)
            for start in k.range(0, part.taps, width):
                tap = start.minimum(part.taps - width)  # overlapping the last square saves compiling a tail
                yield by_output.after(output, tap), by_tap.after(tap, 0), outputs, width


class Transform:
    """Takes a block of weights from taps to points, or their gradients back, a row of points at a time.

    Descending one axis at a time keeps the work in cache, however many points there are.
    """

    def __init__(self, k: Builder, methods: Sequence[Algorithm], block: Block, inputs: int, outputs: int) -> None:
        self.k, self.methods, self.block, self.inputs, self.outputs = k, methods, block, inputs, outputs
        self.row_size = methods[2].taps * block.size
        self.plane_size = methods[1].taps * self.row_size

    @staticmethod
    def plane_floats(methods: Sequence[Algorithm], block: Block) -> int:
        return math.prod(method.taps for method in methods[1:]) * block.size

    def to_points(
        self, taps: Pointer, plane: Pointer, rows: Rows, depths: Sequence[Value] = ()
    ) -> Iterator[tuple[Value, Value]]:
        """Yields each depth and height point, or those between two `depths`, once that row's matrices are written."""
        k, size, target = self.k, self.block.size, rows.block

        def mix(factors: Sequence[Value], start: Pointer, stride: int) -> Value:
            first, *rest = (factor * (start + i * stride).load() for i, factor in enumerate(factors))
            return sum(rest, first)

        for d, depth_factors in self._points(0, depths):
            for tap in k.range(0, self.plane_size, size):
                for element in self._elements():
                    at = tap + self.block.offset(*element)
                    (plane + at).store(mix(depth_factors, taps + at, self.plane_size))
            for h, height_factors in self._points(1):
                row = rows.at(d, h)
                for element in self._elements():
                    start = plane + self.block.offset(*element)
                    line = [mix(height_factors, start + w, self.row_size) for w in range(0, self.row_size, size)]
                    for w, vector in enumerate(linear_maps.apply(k, self.methods[2].weights_to_points, line)):
                        (row + w * target.size + target.offset(*element)).store(vector)
                yield d, h

    def from_points(self, rows: Rows, plane: Pointer, taps: Pointer, add: Value) -> Iterator[tuple[Value, Value]]:
        """Yields each depth and height point for the caller to fill its row, and sums the rows into `taps`."""
        k, size = self.k, self.block.size

        def spread(vector: Value, factors: Sequence[Value], start: Pointer, stride: int, keep: Value) -> None:
            for i, factor in enumerate(factors):
                cell = start + i * stride
                cell.store(factor * vector + keep.choose(cell.load(), 0.0))

        for d, depth_factors in self._points(0):
            for h, height_factors in self._points(1):
                yield d, h
                for element in self._elements():
                    at = self.block.offset(*element)
                    line = [(rows.at(d, h) + w * size + at).load() for w in range(self.methods[2].points)]
                    along_width = transposed(self.methods[2].weights_to_points)
                    for w, vector in enumerate(linear_maps.apply(k, along_width, line)):
                        spread(vector, height_factors, plane + w * size + at, self.row_size, h > 0)
            for tap in k.range(0, self.plane_size, size):
                for element in self._elements():
                    at = tap + self.block.offset(*element)
                    spread((plane + at).load(), depth_factors, taps + at, self.plane_size, add | (d > 0))

    def _points(self, axis: int, limits: Sequence[Value] = ()) -> Iterator[tuple[Value, list[Value]]]:
        k, method = self.k, self.methods[axis]
        factors = k.constants([factor for row in method.weights_to_points for factor in row], torch.float32)
        for point in k.range(*limits) if limits else k.range(method.points):
            yield point, [k.vector(factors[point * method.taps + tap]) for tap in range(method.taps)]

    def _elements(self) -> Iterator[tuple[Value, Value]]:
        return elements(self.k, self.block, self.inputs, self.outputs)
