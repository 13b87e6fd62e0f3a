"""Chooses the tile along each axis, by estimating every candidate's cycles."""

import itertools
import math
from collections.abc import Sequence

from voxboost.core.arithmetic import ceil_div
from voxboost.core.geometry import Axis, Convolution
from voxboost.cpu import microkernel
from voxboost.cpu.convolution import direct, narrow, tiling
from voxboost.cpu.convolution.algorithms import MOST_POINTS, Algorithm, Scheme, algorithm
from voxboost.jit.machine import InstructionSet

# Cycles for one vector, measured on Zen 3. Only their ratios matter.
_MULTIPLY_ADD = 0.58
_STORE_PRODUCT = 2.0
_TRANSFORM = 2.3  # for each axis
_LOCATE_ROW = 12
_LOAD_TAP = 10
_TRANSFORM_WEIGHT = 4.5
_NARROW_MULTIPLY_ADD = 0.7
_TRANSPOSE_INPUT = 4.0
_TRANSPOSE_OUTPUT = 1.0  # for each channel, beyond that
_SUMS_THAT_HIDE_LATENCY = 8
_LONGEST_NARROW_KERNEL, _LONGEST_NARROW_STRIDE = 11, 4
_MOST_TILE_POINTS = 1400
_TILES_PER_WEIGHT_PASS = 64


def best_schemes(geometry: Convolution, isa: InstructionSet, winograd: bool) -> tuple[Scheme, ...]:
    options = [_options(axis, geometry.transposed, winograd) for axis in geometry.axes]
    plain, *others = itertools.product(*options)
    small = [each for each in others if math.prod(algorithm(s).points for s in each) <= _MOST_TILE_POINTS]
    return min([plain, *small], key=lambda schemes: _cycles(geometry, schemes, isa))


def narrow_shape(geometry: Convolution, isa: InstructionSet, winograd: bool) -> narrow.Shape | None:
    """How the kernel for few channels would tile this convolution, if it would be the faster one."""
    depth, height, _ = geometry.axes
    is_small = all(
        axis.kernel <= _LONGEST_NARROW_KERNEL and axis.stride <= _LONGEST_NARROW_STRIDE for axis in geometry.axes
    )
    if geometry.groups > 1 or min(geometry.inputs, geometry.outputs) > isa.lanes // 2 or not is_small:
        return None

    def shape(rows: int, vectors: int) -> narrow.Shape:
        tiles = (*(rows if axis.kernel > axis.stride else 1 for axis in (depth, height)), vectors * isa.lanes)
        schemes = tuple(
            Scheme.of(axis, tile, geometry.transposed) for axis, tile in zip(geometry.axes, tiles, strict=True)
        )
        return narrow.Shape(schemes, geometry.inputs, geometry.outputs)

    shapes = [shape(rows, vectors) for rows in (2, 4, 8) for vectors in ((3, 4) if geometry.outputs <= 2 else (2, 3))]
    fitting = [each for each in shapes if 4 * each.floats(isa.lanes)[1] <= isa.level2_bytes // 4]
    best = min(fitting, key=lambda each: _narrow_cycles(geometry, each, isa), default=None)
    dense = _cycles(geometry, best_schemes(geometry, isa, winograd), isa)
    return best if best and _narrow_cycles(geometry, best, isa) < dense else None


def _narrow_cycles(geometry: Convolution, shape: narrow.Shape, isa: InstructionSet) -> float:
    tiles = geometry.batch * math.prod(map(tiling.tile_count, geometry.axes, shape.schemes))
    read, written = map(math.prod, direct.extents(shape.schemes))
    products = math.prod(scheme.tile * scheme.kernel for scheme in shape.schemes) * shape.inputs * shape.outputs
    sums = min(shape.outputs * shape.schemes[2].tile // isa.lanes, _SUMS_THAT_HIDE_LATENCY)
    multiply = products / isa.lanes * _NARROW_MULTIPLY_ADD * _SUMS_THAT_HIDE_LATENCY / sums
    moving = read * ceil_div(shape.inputs, isa.lanes) * _TRANSPOSE_INPUT
    moving += written * (ceil_div(shape.outputs, isa.lanes) * _TRANSPOSE_INPUT + shape.outputs * _TRANSPOSE_OUTPUT)
    return tiles * (multiply + moving)


def _options(axis: Axis, transposed: bool, winograd: bool) -> list[Scheme]:
    plain = Scheme.of(axis, 1, transposed)
    longest = ceil_div(axis.kernel, Scheme.of(axis, 2, transposed).stride)  # taps in a phase of the stride
    if not winograd or longest == 1:
        return [plain]
    # A tile of 3 is worth its compile time only where 4 would cut the kernel into more pieces.
    tiles = (2, 4) if longest + 3 <= MOST_POINTS else (2, 3, 4)
    return [plain, *(Scheme.of(axis, tile, transposed) for tile in tiles)]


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
