"""softmax(query @ keyᵀ · scale + addends) @ values, with the scores of one strip of queries at a time, in cache."""

import functools
import math
from array import array
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from voxboost.core.arithmetic import ceil_div, round_up
from voxboost.cpu import layout, microkernel
from voxboost.cpu.activation import exp_of_negative
from voxboost.cpu.microkernel import LINE_FLOATS, Accumulator, Matrix
from voxboost.jit import machine
from voxboost.jit.builder import Builder, unravel
from voxboost.jit.values import Index, Pointer, Real, Table, Value
from voxboost.plan import allocation
from voxboost.plan.kernel import Kernel

LEAST_KEYS = 16  # a whole vector
_STRIP = 24  # queries, which is a whole number of register tiles
_TASK_STRIPS = 4
_QUERY, _KEY, _VALUES, _FIRST_ADDEND = range(4)


class _Spec(NamedTuple):
    features: int
    value_features: int
    addends: int


def _floats(spec: _Spec, keys: Index, width: int) -> list[Index]:
    """Of a row of scores, then of the scratch's parts: keys, values, and a strip's queries, sums and scores."""
    padded, features = (keys + 2 * LINE_FLOATS - 1) // (2 * LINE_FLOATS) * 2 * LINE_FLOATS, spec.features
    pitch, row = padded + LINE_FLOATS, round_up(features, LINE_FLOATS)
    return [pitch, padded * row, padded * round_up(spec.value_features, width), _STRIP * row, 32, pitch * _STRIP]


class _Attention:
    """The steps of a task. `operands` are one matrix of each."""

    def __init__(self, k: Builder, spec: _Spec, operands: Sequence[Matrix], keys: Value) -> None:
        self.k, self.spec, self.operands, self.keys = k, spec, operands, keys
        self.width, self.row = microkernel.panel_width(k.isa), round_up(spec.features, LINE_FLOATS)
        pitch, *sizes = _floats(spec, keys, self.width)
        self.packed_keys, self.packed_values, queries, self.sums, scores = (
            k.scratch() + sum(sizes[:i]) for i in range(len(sizes))
        )
        self.queries, self.scores = Matrix(queries, self.row), Matrix(scores, pitch)

    def _value_panels(self) -> Iterator[tuple[Value, int, Matrix]]:
        for column, columns in self.k.blocks(self.spec.value_features, self.width):
            yield column, columns, Matrix(self.packed_values + column * self.keys, round_up(columns, self.k.lanes))

    def pack(self, scale: Value) -> None:
        """Keys past the last repeat it."""
        k, width = self.k, self.width
        for first in k.range(0, (self.keys + width - 1) // width * width, k.lanes):
            rows = [self.operands[_KEY].at((first + i).minimum(self.keys - 1), 0) for i in range(k.lanes)]
            panel = Matrix(self.packed_keys + first // width * width * self.row + first % width, width)
            for feature, lanes in k.vectors(self.spec.features):
                vectors = layout.transposed(k, [(row + feature).load(lanes) * scale for row in rows])
                for i in range(lanes):
                    panel.at(feature + i, 0).store(vectors[i])
        for column, columns, panel in self._value_panels():
            for key in k.range(self.keys):
                for lane, lanes in k.vectors(columns):
                    panel.at(key, lane).store(self.operands[_VALUES].at(key, column + lane).load(lanes))

    def score(self, first: Value, last: Value) -> None:
        k = self.k
        for row in k.range(_STRIP):
            for feature, lanes in k.vectors(self.spec.features):
                query = self.operands[_QUERY].at((first + row).minimum(last), feature)
                self.queries.at(row, feature).store(query.load(lanes))
        for key in k.range(0, self.keys, self.width):
            for row in k.range(0, _STRIP, k.isa.tile_rows):
                sums, panel = Accumulator(k, k.isa.tile_rows, self.width), self.packed_keys + key * self.row
                sums.add_product(self.queries.after(row, 0), Matrix(panel, self.width), self.spec.features)
                sums.store(self.scores.after(row, key))

    def exponentiate(self, first: Value, last: Value) -> None:
        """Each loop takes all the rows, so that none waits for its own maximum."""
        k, tail = self.k, self.keys - self.k.lanes
        for row in k.range(_STRIP):
            scores = self.scores.at(row, 0)
            addends = [each.after((first + row).minimum(last), 0) for each in self.operands[_FIRST_ADDEND:]]
            ending = sum((each.at(0, tail).load() for each in addends), (scores + tail).load())
            peak = k.variable(ending)
            for key in k.range(0, tail, k.lanes):
                vector = sum((each.at(0, key).load() for each in addends), (scores + key).load())
                for each in addends:
                    each.at(_STRIP, key).prefetch(level=2)
                (scores + key).store(vector)
                peak.value = peak.value.maximum(vector)
            (scores + tail).store(ending)
            (scores + self.keys).store(-math.inf)
            self.sums[row] = peak.value.total(Value.maximum)
        for pair in k.range(0, _STRIP, 2):
            peaks, totals = [self.sums[pair + i] for i in range(2)], [k.variable(k.vector(0.0)) for _ in range(2)]
            for key in k.range(0, self.keys, k.lanes):
                cells = [self.scores.at(pair + i, key) for i in range(2)]
                weights = [exp_of_negative(cell.load() - top) for cell, top in zip(cells, peaks, strict=True)]
                for cell, weight, total in zip(cells, weights, totals, strict=True):
                    cell.store(weight)
                    total.value += weight
            for i, total in enumerate(totals):
                self.sums[pair + i] = 1 / total.value.total()

    def results(self) -> Iterator[tuple[Value, Value, int, Value]]:
        """The row, first feature, lanes and values of each vector."""
        k = self.k
        for column, columns, panel in self._value_panels():
            tall, _ = microkernel.tile_heights(k.isa, columns)
            for row in k.range(0, _STRIP, tall):
                sums = Accumulator(k, tall, columns)
                sums.add_product(self.scores.after(row, 0), panel, self.keys)
                for (i, lane), total in sums.sums.items():
                    yield row + i, column + lane, min(k.lanes, columns - lane), total.value * self.sums[row + i]


@Kernel
def _attend(
    k: Builder, spec: _Spec, tables: Table, y: Pointer, queries: Value, keys: Value, scale: Real, not_finite: Table
) -> None:
    """For each operand, `tables` has its address, its rows' stride and the address of its matrices' offsets."""
    k.flush_denormals()
    packed, poison, task_rows = k.variable(-1), k.variable(k.vector(0.0)), _STRIP * _TASK_STRIPS
    for task in k.tasks():
        matrix, part = unravel(task, (queries + task_rows - 1) // task_rows)
        operands = [
            Matrix(k.address(tables[i], torch.float32) + k.address(tables[i + 2], torch.int64)[matrix], tables[i + 1])
            for i in range(0, 3 * (_FIRST_ADDEND + spec.addends), 3)
        ]
        own = _Attention(k, spec, operands, keys)
        with k.when(~packed.value.equals(matrix)):
            own.pack(scale)
        packed.value = matrix
        for first in k.range(part * task_rows, ((part + 1) * task_rows).minimum(queries), _STRIP):
            own.score(first, queries - 1)
            own.exponentiate(first, queries - 1)
            for row, feature, lanes, vector in own.results():
                query = matrix * queries + (first + row).minimum(queries - 1)
                (y + query * spec.value_features + feature).store(vector, lanes)
                poison.value += vector * 0.0
    with k.when(poison.value.either_nan(0.0).any()):
        not_finite[0] = 1


@functools.lru_cache(64)
def _offsets(shape: Sequence[int], strides: Sequence[int]) -> torch.Tensor:
    offsets = torch.zeros((), dtype=torch.int64, device="cpu")
    for size, stride in zip(shape, strides, strict=True):
        offsets = offsets[..., None] + torch.arange(size, device="cpu") * stride
    return offsets.flatten()


def attend(
    query: torch.Tensor, key: torch.Tensor, values: torch.Tensor, addends: Sequence[torch.Tensor], scale: float
) -> torch.Tensor | None:
    """Each operand is a stack of as many float32 matrices, in any shape. None if a result is not finite."""
    operands = [x if x.stride(-1) == 1 else x.contiguous() for x in (query, key, values)] + list(addends)
    offsets = [_offsets(x.shape[:-2], x.stride()[:-2]) for x in operands]
    tables = array("q")
    for x, own in zip(operands, offsets, strict=True):
        tables.extend((x.data_ptr(), x.stride(-2), own.data_ptr()))
    spec, (queries, keys) = _Spec(query.shape[-1], values.shape[-1], len(addends)), (query.shape[-2], key.shape[-2])
    y, not_finite = allocation.beside(query, (*query.shape[:-1], spec.value_features)), array("q", [0])
    scratch = sum(_floats(spec, keys, microkernel.panel_width(machine.target().isa))[1:])
    tasks = len(offsets[0]) * ceil_div(queries, _STRIP * _TASK_STRIPS)
    arguments = {"tables": tables, "y": y, "queries": queries, "keys": keys, "scale": scale, "not_finite": not_finite}
    _attend(spec, tasks, len(offsets[0]) * queries * keys, scratch, **arguments)  # type: ignore[arg-type]
    return None if not_finite[0] else y
