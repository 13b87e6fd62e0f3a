"""Groups tiles into patches, whose tiles overlap and so share the first steps of their transforms.

A patch is one tile deep, and a run of neighbouring tiles along each of the other axes. As in `tiling`, tables of
offsets carry all of the geometry.
"""

import math
from array import array
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from voxboost.core.arithmetic import even_block
from voxboost.core.geometry import Convolution
from voxboost.cpu.convolution import tiling
from voxboost.cpu.convolution.algorithms import Scheme
from voxboost.jit.builder import Builder, unravel
from voxboost.jit.values import Pointer, Value

READ, WRITTEN = range(2)  # the sides of a convolution
_VOXELS_PER_START = 6  # starting a row costs about as much as reading these


class _Axis(NamedTuple):
    """What a table says of each axis."""

    runs: Value
    most_tiles: Value  # in a run
    most_voxels: Value
    step: Value  # from a tile's first voxel to the next tile's
    start: Value  # of its runs in the table. Each has its tile count, and then an offset for each voxel.


class Division:
    """A convolution's tiles, in patches of at most `most_tiles`. Where it can, a run is a multiple of `width_unit`."""

    def __init__(self, geometry: Convolution, schemes: Sequence[Scheme], most_tiles: int, width_unit: int = 1) -> None:
        pairs = zip(geometry.axes, schemes, strict=True)
        self._lines = [tiling.lines(axis, scheme, geometry.padding_mode) for axis, scheme in pairs]
        _, height, width = (max(map(len, each.grids)) for each in self._lines)
        limits = {min(most_tiles // rows, width) for rows in range(1, min(most_tiles, height) + 1)}
        widths = sorted({min(even_block(width, limit, width_unit), width) for limit in limits})
        self.shape = min(((1, even_block(height, most_tiles // each), each) for each in widths), key=self._cost)
        self.patches = geometry.batch * math.prod(len(self._runs(axis, self.shape[axis])) for axis in range(3))
        self.tiles = geometry.batch * math.prod(sum(map(len, each.grids)) for each in self._lines)

    def step(self, side: int, axis: int) -> int:
        return self._lines[axis].step if side == READ else self.voxels(side, axis, 1)

    def voxels(self, side: int, axis: int, tiles: int | None = None) -> int:
        """In a run of these tiles, or else in the longest."""
        first, tiles = len(self._lines[axis].grids[0][0][side]), tiles or self.shape[axis]
        return first + (tiles - 1) * (self._lines[axis].step if side == READ else first)

    def table(self, side: int, strides: Sequence[int]) -> array:
        header, records = array("q", [strides[0]]), array("q")
        for axis, stride in enumerate(strides[2:]):
            runs, step, most_voxels = self._runs(axis, self.shape[axis]), self.step(side, axis), self.voxels(side, axis)
            header.extend([len(runs), self.shape[axis], most_voxels, step, 1 + 3 * len(_Axis._fields) + len(records)])
            for first, *others in runs:
                voxels = [*first[side], *(voxel for tile in others for voxel in tile[side][-step:])]
                voxels += [None] * (most_voxels - len(voxels))
                records.extend([1 + len(others), *tiling.offsets([voxels], stride)])
        return header + records

    def _runs(self, axis: int, length: int) -> list[list[tiling.Span]]:
        return [grid[i : i + length] for grid in self._lines[axis].grids for i in range(0, len(grid), length)]

    def _cost(self, shape: Sequence[int]) -> int:
        """The voxels that are read."""
        rows, columns = (
            [self.voxels(READ, axis, len(run)) for run in self._runs(axis, shape[axis])] for axis in (1, 2)
        )
        return sum(rows) * (sum(columns) + _VOXELS_PER_START * len(columns))


class Run(NamedTuple):
    tiles: Value
    voxels: Value
    offsets: Pointer  # of each voxel; negative outside the volume


class Patch(NamedTuple):
    number: Value
    sample: Value
    origin: Value  # the offset of the sample
    depth: Run
    height: Run
    width: Run


class Box(NamedTuple):
    """Consecutive patches, which a task takes together."""

    first: Value
    size: Value

    @classmethod
    def numbered(cls, number: Value, boxes: Value, patches: Value) -> "Box":
        first = patches * number // boxes
        return cls(first, patches * (number + 1) // boxes - first)


class Patches:
    """Walks one side's table inside a kernel."""

    def __init__(self, k: Builder, table: Pointer) -> None:
        self._k, self._table, fields = k, table, len(_Axis._fields)
        self._axes = [_Axis(*(table[1 + axis * fields + i] for i in range(fields))) for axis in range(3)]
        _, self.height, self.width = self._axes

    def of(self, box: Box) -> Iterator[tuple[Value, Patch]]:
        for i in self._k.range(box.size):
            yield i, self.patch(box.first + i)

    def patch(self, number: Value) -> Patch:
        sample, *corner = unravel(number, *(axis.runs for axis in self._axes))
        runs = []
        for axis, index in zip(self._axes, corner, strict=True):
            record = self._table + axis.start + index * (1 + axis.most_voxels)
            runs.append(Run(record[0], axis.most_voxels - (axis.most_tiles - record[0]) * axis.step, record + 1))
        return Patch(number, sample, sample * self._table[0], *runs)
