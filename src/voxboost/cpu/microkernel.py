"""The register-tiled matrix product that every dense kernel is built on."""

from collections.abc import Callable, Iterator
from itertools import product
from typing import NamedTuple

from voxboost.core.arithmetic import ceil_div, round_up
from voxboost.jit.builder import Builder
from voxboost.jit.machine import CACHE_LINE, InstructionSet
from voxboost.jit.values import Index, Pointer, Value

LINE_FLOATS = CACHE_LINE // 4
STRETCH = 8  # steps of depth that are unrolled together


class Matrix(NamedTuple):
    start: Pointer
    row_stride: Index
    column_stride: Index = 1

    def at(self, row: Index, column: Index) -> Pointer:
        return self.start + row * self.row_stride + column * self.column_stride

    def after(self, row: Index, column: Index) -> "Matrix":
        return self._replace(start=self.at(row, column))


class Accumulator:
    """A few rows and columns of a product, held in registers."""

    def __init__(self, k: Builder, rows: int, columns: int, in_pairs: bool = False) -> None:
        """`in_pairs` reads each element of the factors as two 16-bit integers. `scale` must then end the sums."""
        self.k, self.rows, self.columns = k, rows, range(0, columns, k.lanes)
        self._in_pairs = in_pairs
        zero = k.vector(0, "i32" if in_pairs else "float")
        self.sums = {cell: k.variable(zero) for cell in product(range(rows), self.columns)}

    def add_product(
        self, left: Matrix, right: Matrix, depth: Index, prefetch: Callable[[Value, int], None] | None = None
    ) -> None:
        """Adds left[rows, :depth] @ right[:depth, columns]. `prefetch` runs before each stretch of depth."""
        unknown_stretch = 2 if self.k.isa.hoists_loads else STRETCH // 2  # each step there takes its own addresses
        stretches = self.k.blocks(depth, STRETCH) if isinstance(depth, int) else self.k.pieces(depth, unknown_stretch)
        for start, length in stretches:
            if prefetch:
                prefetch(start, length)
            self._steps(left.after(0, start), right.after(start, 0), length)

    def _steps(self, left: Matrix, right: Matrix, count: int) -> None:
        sums = {cell: variable.value for cell, variable in self.sums.items()}
        for step in range(count):
            factors = {column: right.at(step, column).load() for column in self.columns}
            for row in range(self.rows):
                broadcast = self.k.vector(left.at(row, step)[0])
                for column, factor in factors.items():
                    sums[row, column] = self._added(sums[row, column], broadcast, factor)
            if self.k.isa.hoists_loads:
                sums = dict(zip(sums, self.k.settle(list(sums.values())), strict=True))
        for cell, total in sums.items():
            self.sums[cell].value = total

    def _added(self, total: Value, left: Value, right: Value) -> Value:
        return self.k.add_pair_products(total, left, right) if self._in_pairs else total + left * right

    def scale(self, scales: Pointer, row_scales: Matrix | None = None) -> None:
        """Turns integer sums into float32, with a factor for each column, and perhaps one for each row."""
        factors = {column: (scales + column).load() for column in self.columns}
        for (row, column), total in self.sums.items():
            scaled = total.value.to("float") * factors[column]
            self.sums[row, column] = self.k.variable(scaled * row_scales.at(row, 0)[0] if row_scales else scaled)

    def store(self, target: Matrix, add: Value | None = None) -> None:
        """Writes the sums to `target`, or adds them to it when `add` is true."""
        if add is not None:
            with self.k.when(add):
                for cell, variable in self.sums.items():
                    variable.value = variable.value + target.at(*cell).load()
        for cell, variable in self.sums.items():
            target.at(*cell).store(variable.value)


def staggered(floats: int) -> int:
    """An odd count of cache lines, so that blocks this far apart fall in different sets."""
    return round_up(floats, 2 * LINE_FLOATS) + LINE_FLOATS


def panel_width(isa: InstructionSet) -> int:
    return isa.tile_vectors * isa.lanes


def tile_heights(isa: InstructionSet, columns: int) -> tuple[int, int]:
    """The usual rows of a register tile, and a shorter height for what they leave over."""
    if columns <= isa.lanes:
        return 12, 8  # a single vector needs more rows to hide the latency of an addition
    return isa.tile_rows, isa.tile_rows * 2 // 3


def covered_rows(isa: InstructionSet, columns: int, rows: int) -> int:
    """How many rows `row_groups` really computes."""
    tall, short = tile_heights(isa, columns)
    step = tall - short
    return max(ceil_div(rows, step) * step, short)


def row_groups(k: Builder, rows: Index, columns: int) -> Iterator[tuple[Value, int]]:
    """First row and height of each register tile. The last may run past `rows`: see `covered_rows`."""
    tall, short = tile_heights(k.isa, columns)
    step = tall - short
    steps = k.integer(rows + step - 1) // step  # a tall tile is three steps and a short one is two
    short_tiles = (steps < 2).choose(1, steps * 2 % 3)
    tall_rows = (steps - short_tiles * 2).maximum(0) * step
    for row in k.range(0, tall_rows, tall):
        yield row, tall
    for row in k.range(tall_rows, rows, short):
        yield row, short
