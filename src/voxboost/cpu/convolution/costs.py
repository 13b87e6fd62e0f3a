"""Chooses the tile along each axis, by estimating every candidate's cycles."""

import itertools
import math
from collections.abc import Sequence

from voxboost.core.arithmetic import ceil_div
from voxboost.core.geometry import Axis, Convolution
from voxboost.cpu import microkernel
from voxboost.cpu.convolution import tiling
from voxboost.cpu.convolution.algorithms import MOST_POINTS, Algorithm, Scheme, algorithm
from voxboost.jit.machine import InstructionSet

# Cycles for one vector, measured on Zen 3. Only their ratios matter.
_MULTIPLY_ADD = 0.58
_STORE_PRODUCT = 2.0
_TRANSFORM = 2.3  # for each axis
_LOCATE_ROW = 12
_LOAD_TAP = 10
_TRANSFORM_WEIGHT = 4.5
_MOST_TILE_POINTS = 1400
_TILES_PER_WEIGHT_PASS = 64


def best_schemes(geometry: Convolution, isa: InstructionSet, winograd: bool) -> tuple[Scheme, ...]:
    options = [_options(axis, geometry.transposed, winograd) for axis in geometry.axes]
    direct, *others = itertools.product(*options)
    small = [each for each in others if math.prod(algorithm(s).points for s in each) <= _MOST_TILE_POINTS]
    return min([direct, *small], key=lambda schemes: _cycles(geometry, schemes, isa))


def _options(axis: Axis, transposed: bool, winograd: bool) -> list[Scheme]:
    direct = Scheme.of(axis, 1, transposed)
    longest = ceil_div(axis.kernel, Scheme.of(axis, 2, transposed).stride)  # taps in a phase of the stride
    if not winograd or longest == 1:
        return [direct]
    # A tile of 3 is worth its compile time only where 4 would cut the kernel into more pieces.
    tiles = (2, 4) if longest + 3 <= MOST_POINTS else (2, 3, 4)
    return [direct, *(Scheme.of(axis, tile, transposed) for tile in tiles)]


def _cycles(geometry: Convolution, schemes: Sequence[Scheme], isa: InstructionSet) -> float:
    methods = [algorithm(scheme) for scheme in schemes]
    tiles = geometry.batch * math.prod(map(tiling.tile_count, geometry.axes, schemes))
    points, taps = math.prod(m.points for m in methods), math.prod(m.taps for m in methods)
    input_vectors, output_vectors = (ceil_div(count, isa.lanes) for count in (geometry.inputs, geometry.outputs))
    weight_vectors = geometry.inputs * output_vectors

    multiply = microkernel.covered_rows(isa, geometry.outputs, tiles) * points * weight_vectors * _MULTIPLY_ADD
    moving = _transform_cycles(methods, [m.inputs for m in methods], input_vectors)
    if any(m.outputs > 1 for m in methods):
        moving += _transform_cycles(methods, [m.outputs for m in methods], output_vectors)
        moving += points * output_vectors * _STORE_PRODUCT
    else:
        moving += _LOCATE_ROW + output_vectors * (_STORE_PRODUCT + _TRANSFORM)
    per_weight = taps * _LOAD_TAP + (points * _TRANSFORM_WEIGHT if any(s.tile > 1 for s in schemes) else 0)
    return multiply + tiles * moving + weight_vectors * per_weight * ceil_div(tiles, _TILES_PER_WEIGHT_PASS) ** 0.5


def _transform_cycles(methods: Sequence[Algorithm], voxels: Sequence[int], vectors: int) -> float:
    """Between a tile's voxels and its points: along the width, then the height, then the depth."""
    depth, height, width = methods
    slots = voxels[0] * voxels[1] * width.points
    slots += voxels[0] * height.points * width.points * (height.points > height.taps)
    slots += depth.points * height.points * width.points * (depth.points > depth.taps)
    return slots * vectors * _TRANSFORM + voxels[0] * voxels[1] * _LOCATE_ROW
