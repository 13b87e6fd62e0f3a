"""Multiplies a plane by Winograd's method: along the height and the width to the points, the products, and back."""

import functools
from collections.abc import Callable

from voxboost.core.arithmetic import ceil_div, round_up
from voxboost.cpu import microkernel
from voxboost.cpu.convolution import boxes, pairs
from voxboost.cpu.convolution.algorithms import identity
from voxboost.cpu.convolution.blocking import Blocking
from voxboost.cpu.convolution.patches import READ, WRITTEN, Box
from voxboost.cpu.convolution.planes import Planes
from voxboost.cpu.convolution.rows import Spectra, TileRows, transform
from voxboost.cpu.microkernel import LINE_FLOATS, STRETCH, Accumulator, Matrix
from voxboost.jit.builder import Builder, Scratch
from voxboost.jit.machine import InstructionSet
from voxboost.jit.values import Index, Pointer, Value

_GROUP, _WIDE_GROUP = 12, 48  # tiles whose points exist at once. More read a row of weights less often.
_STAGED_TILES = 4  # are measured before any is rounded, so that none waits for its own maximum and its own division

_Lines = Callable[[Value], Matrix]  # from the number of a tile


class LineProducts:
    """The width comes last, a group of tiles at a time, so that their points stay in the first cache."""

    encoding = None
    width_unit = 1  # tiles of a row that it takes at a time
    remark = ""  # for reports
    _in_pairs = False

    def __init__(self, blocking: Blocking, isa: InstructionSet) -> None:
        self._blocking, (_, self._height, self._width), self._block = blocking, blocking.methods, blocking.block(isa)
        self._blocks = blocking  # as the multiplication sees them
        row_bytes = 4 * self._width.points * blocking.inputs * blocking.outputs
        self._group = _GROUP if row_bytes <= isa.level2_bytes // 2 else _WIDE_GROUP
        self._pitches = boxes.pitches(blocking, isa)
        self._spectra, self._products = (Spectra(self._width.points, self._group, pitch) for pitch in self._pitches)
        self.is_in_place = self._height.to_points != identity(1) or self._height.to_outputs != identity(1)

    def sizes(self, layout: boxes.Layout) -> dict[str, Index]:
        return {
            "spectra": self._spectra.floats,
            "products": self._products.floats,
            "read places": layout.places,
            "written places": layout.places,
            "rows": (self._height.points + 1) * layout.rows if self.is_in_place else 0,
        }

    def __call__(
        self, inputs: Planes, outputs: Planes, box: Box, weights: Pointer, layout: boxes.Layout, scratch: Scratch
    ) -> None:
        """`weights` are one group's."""
        k, height, width = inputs.k, self._height, self._width
        points = Matrix(scratch["rows"], layout.rows)  # products take the place of the row before, which is in cache
        is_flat = not self.is_in_place
        read = TileRows(inputs, box, None if is_flat else height.to_points, points.after(1, 0), scratch["read places"])
        written = TileRows(outputs, box, None if is_flat else height.to_outputs, points, scratch["written places"])
        for d in k.range(self._blocking.methods[0].points):
            read.from_plane(d)
            for h in k.range(height.points):
                matrices = weights + (d * height.points + h) * (width.points * self._block.size)
                for first in k.range(0, read.tiles, self._group):
                    count = (read.tiles - first).minimum(self._group)
                    self._to_points(k, functools.partial(read.line, d, h), first, count, scratch)
                    for w in k.range(width.points):
                        spectra = self._spectra.at_point(scratch["spectra"], w)
                        products = self._products.at_point(scratch["products"], w)
                        self._multiply(k, spectra, matrices + w * self._block.size, products, first, count)
                    for i in k.range(count):
                        self._from_points(k, i, written.line(d, h, first + i), scratch)
            written.to_plane(d)

    def _to_points(self, k: Builder, line: _Lines, first: Value, count: Value, scratch: Scratch) -> None:
        for i in k.range(count):
            spectra = self._spectra.of_tile(scratch["spectra"], i)
            transform(k, self._width.to_points, line(first + i), spectra, self._pitches[READ])

    def _from_points(self, k: Builder, i: Value, line: Matrix, scratch: Scratch) -> None:
        products = self._products.of_tile(scratch["products"], i)
        transform(k, self._width.to_outputs, products, line, self._pitches[WRITTEN])

    def _multiply(
        self, k: Builder, spectra: Matrix, matrix: Pointer, products: Matrix, first: Value, count: Value
    ) -> None:
        blocking, block = self._blocks, self._block
        for output, outputs in k.blocks(blocking.outputs, blocking.output_block):
            for input, inputs in k.blocks(blocking.inputs, blocking.input_block):
                own = matrix + blocking.block_number(k.integer(0), input, output) * (blocking.points * block.size)
                add = input > 0 if blocking.input_blocks > 1 else None
                for column, columns in k.blocks(round_up(outputs, k.lanes), block.panel):
                    panel = Matrix(own + block.offset(0, column), block.panel)
                    for row, rows in microkernel.row_groups(k, count, columns):
                        sums = Accumulator(k, rows, columns, self._in_pairs)
                        sums.add_product(
                            spectra.after(row, input), panel, inputs, self._prefetcher(panel, first + row, rows)
                        )
                        if self._in_pairs:
                            sums.scale(panel.at(block.inputs - 1, 0))
                        sums.store(products.after(row, output + column), add)

    def _prefetcher(self, panel: Matrix, row: Value, rows: int) -> Callable[[Value, int], None]:
        """For these rows' share of the same panel in the next row of points."""
        lines = STRETCH * self._block.panel // LINE_FLOATS
        share = ceil_div(lines * rows, boxes.TILES)
        following = panel.after(0, self._width.points * self._block.size + row // rows * share % lines * LINE_FLOATS)

        def prefetch(depth: Value, length: int) -> None:
            for line in range(share):
                following.at(depth, line * LINE_FLOATS).prefetch(level=2)

        return prefetch


class PairProducts(LineProducts):
    """In 16-bit integers, as `pairs` explains. A tile's points along the width share a scale."""

    remark = ", 16-bit"
    _in_pairs = True

    def __init__(self, blocking: Blocking, isa: InstructionSet) -> None:
        super().__init__(blocking, isa)
        self._blocks, self._block = pairs.in_words(blocking, isa), pairs.block_of(blocking, isa)
        self._spectra = Spectra(self._width.points, self._group, self._blocks.inputs)
        self._stage = Spectra(self._width.points, _STAGED_TILES, round_up(blocking.inputs, isa.lanes))

    def sizes(self, layout: boxes.Layout) -> dict[str, Index]:
        return super().sizes(layout) | {"stage": self._stage.floats, "scales": round_up(self._group, LINE_FLOATS)}

    def _to_points(self, k: Builder, line: _Lines, first: Value, count: Value, scratch: Scratch) -> None:
        blocking, rows, scales = self._blocking, self._width.to_points, scratch["scales"]
        for start in k.range(0, count, _STAGED_TILES):
            staged = (count - start).minimum(_STAGED_TILES)
            for i in k.range(staged):
                points = self._stage.of_tile(scratch["stage"], i)
                scales[start + i] = pairs.transform_line(k, blocking, rows, line(first + start + i), points)
            for i in k.range(staged):
                points, words = (
                    self._stage.of_tile(scratch["stage"], i),
                    self._spectra.of_tile(scratch["spectra"], start + i),
                )
                pairs.narrow_line(k, blocking, rows, points, words, scales[start + i])

    def _from_points(self, k: Builder, i: Value, line: Matrix, scratch: Scratch) -> None:
        products = self._products.of_tile(scratch["products"], i)
        pairs.widen_line(k, self._width.to_outputs, products, line, self._pitches[WRITTEN], scratch["scales"][i])
