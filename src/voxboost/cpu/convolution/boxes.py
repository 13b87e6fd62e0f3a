"""Cuts a convolution into boxes of patches, and lays out a box in a thread's scratch."""

import math
from array import array
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from voxboost.core.arithmetic import ceil_div, round_up
from voxboost.core.geometry import Convolution
from voxboost.cpu.convolution import transforms
from voxboost.cpu.convolution.blocking import Blocking
from voxboost.cpu.convolution.patches import READ, WRITTEN, Division
from voxboost.cpu.convolution.planes import staggered
from voxboost.cpu.microkernel import LINE_FLOATS
from voxboost.jit import machine
from voxboost.jit.machine import InstructionSet
from voxboost.jit.values import Size, Table

TILES = 48  # of Winograd's method in a box. More read the weights less often, and fewer stay in a nearer cache.


def pitches(blocking: Blocking, isa: InstructionSet) -> tuple[int, int]:
    """The floats that a voxel takes in the planes of each side."""
    return transforms.pitch_for(blocking.inputs, isa.lanes), round_up(blocking.outputs, isa.lanes)


class Layout(NamedTuple):
    """Sizes that follow the volume's, and so are not compiled in. All but the first two are in floats."""

    patches: Size
    boxes: Size
    read_row: Size
    written_row: Size
    plane: Size
    rows: Size  # those of one point along the height
    places: Size  # an int64 for each tile

    @classmethod
    def passed(cls, table: Table) -> "Layout":
        return cls(*(table[i] for i in range(len(cls._fields))))

    def as_table(self) -> array:
        return array("q", self)


class Boxes:
    def __init__(
        self,
        geometry: Convolution,
        blocking: Blocking,
        strides: Sequence[Sequence[int]],
        most_tiles: int,
        width_unit: int = 1,
    ) -> None:
        """`strides` are those of each source, and then the output's.

        A kernel that takes `width_unit` tiles at a time may run that far past a row, on either side.
        """
        self.division = division = Division(geometry, blocking.schemes, most_tiles, width_unit)
        self.reads = [division.table(READ, each) for each in strides[:-1]]
        self.writes, self.patches = division.table(WRITTEN, strides[-1]), division.patches
        self.count = ceil_div(self.patches, max(most_tiles // math.prod(division.shape), 1))
        self._size, self._width_unit = ceil_div(self.patches, self.count), width_unit
        self._pitches = pitches(blocking, machine.host().isa)

    def layout(self, is_written: bool = True) -> Layout:
        """Unless the results are written to planes, they need no room."""
        division, size, unit = self.division, self._size, self._width_unit
        steps = [division.step(side, 2) * pitch for side, pitch in enumerate(self._pitches)]
        read_row = round_up(division.voxels(READ, 2) * self._pitches[READ], LINE_FLOATS)
        written_row = round_up(round_up(division.shape[2], unit) * steps[WRITTEN], LINE_FLOATS) if is_written else 0
        read = size * division.voxels(READ, 1) * read_row + (unit - 1) * steps[READ]
        return Layout(
            self.patches,
            self.count,
            read_row,
            written_row,
            staggered(max(read, size * division.voxels(WRITTEN, 1) * written_row)),
            staggered(size * division.shape[1] * max(read_row, written_row)),
            round_up(2 * size * math.prod(division.shape), LINE_FLOATS),
        )


def total(sizes: Mapping[str, Any]) -> int:
    """The floats in the parts of a scratch, while a plan is being made."""
    return sum(sizes.values())
