"""Chooses how a layer multiplies in half precision."""

from collections.abc import Sequence

from voxboost.core.geometry import Convolution
from voxboost.cpu.convolution import costs, forward_plan, staged_plan
from voxboost.cpu.convolution.algorithms import algorithm
from voxboost.cpu.convolution.costs import Choice
from voxboost.jit import machine, matrix_unit

_LEAST_INPUTS = 16  # with fewer, or one vector of outputs, rounding costs more than multiplying saves
_LONGEST_TILE = 4  # six would double the error
_LEAST_FILLED_SEGMENT = 0.6


def choose(geometry: Convolution, choice: Choice, channels: Sequence[int]) -> Choice:
    """`choice` is that for float32, which stays unless 16 bits are faster. `channels` are those of each source."""
    isa = machine.target().isa
    if choice.is_narrow or geometry.inputs < _LEAST_INPUTS:
        return choice
    if isa.uses_matrix_unit and _fills_segments(geometry):
        return Choice((costs.longest_tile(geometry.axes[0], _LONGEST_TILE), 1, 1), on_matrix_unit=True)
    has_tiles = any(algorithm(scheme).outputs > 1 for scheme in choice.schemes(geometry))
    if not (isa.pair_multiplier and has_tiles and geometry.outputs > isa.lanes):
        return choice
    paired = choice._replace(
        tiles=tuple(min(tile, _LONGEST_TILE) for tile in choice.tiles), by_taps=False, in_pairs=True
    )
    # A stride multiplies the points, and so the weights to narrow, but not the tiles that repay that.
    is_strided = any(axis.stride > 1 for axis in geometry.axes)
    is_staged = staged_plan.suits(geometry, paired, channels) and not (is_strided or choice.has_few_tiles)
    return paired if is_staged or forward_plan.is_packed(geometry, choice if is_strided else paired) else choice


def _fills_segments(geometry: Convolution) -> bool:
    """The matrix unit takes 16 neighbouring outputs at a time."""
    width = geometry.axes[2]
    return width.output >= _LEAST_FILLED_SEGMENT * matrix_unit.ROWS * width.outputs_per_step(geometry.transposed)
