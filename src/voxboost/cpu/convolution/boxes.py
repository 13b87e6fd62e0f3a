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
from voxboost.cpu.microkernel import LINE_FLOATS, staggered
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


class Boxes(NamedTuple):
    reads: list[array]  # a table for each source
    writes: array
    layout: Layout
    tiles: int
    width_step: int  # voxels that are read, from a tile to the next


def cut(
    geometry: Convolution,
    blocking: Blocking,
    strides: Sequence[Sequence[int]],
    most_tiles: int,
    width_unit: int = 1,
    is_written: bool = True,
) -> Boxes:
    """`strides` are those of each source, and then the output's.

    A kernel that takes `width_unit` tiles at a time may run that far past a row, on either side.
    Unless the results are written to planes, they need no room.
    """
    division, floats = (
        Division(geometry, blocking.schemes, most_tiles, width_unit),
        pitches(blocking, machine.target().isa),
    )
    count = ceil_div(division.patches, max(most_tiles // math.prod(division.shape), 1))
    size, steps = ceil_div(division.patches, count), [division.step(side, 2) * floats[side] for side in (READ, WRITTEN)]
    read_row = round_up(division.voxels(READ, 2) * floats[READ], LINE_FLOATS)
    written_row = round_up(round_up(division.shape[2], width_unit) * steps[WRITTEN], LINE_FLOATS) if is_written else 0
    read = size * division.voxels(READ, 1) * read_row + (width_unit - 1) * steps[READ]
    layout = Layout(
        division.patches,
        count,
        read_row,
        written_row,
        staggered(max(read, size * division.voxels(WRITTEN, 1) * written_row)),
        staggered(size * division.shape[1] * max(read_row, written_row)),
        round_up(2 * size * math.prod(division.shape), LINE_FLOATS),
    )
    reads = [division.table(READ, each) for each in strides[:-1]]
    return Boxes(reads, division.table(WRITTEN, strides[-1]), layout, division.tiles, division.step(READ, 2))


def total(sizes: Mapping[str, Any]) -> int:
    """The floats in the parts of a scratch, while a plan is being made."""
    return sum(sizes.values())
