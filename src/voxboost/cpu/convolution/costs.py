"""Chooses a layer's kernel and its tile along each axis, by estimating every candidate's cycles."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from voxboost.core.arithmetic import ceil_div, round_up
from voxboost.core.geometry import Axis, Convolution
from voxboost.cpu import microkernel
from voxboost.cpu.convolution import direct, narrow, tiling
from voxboost.cpu.convolution.algorithms import LONG_TILE, MOST_POINTS, Algorithm, Scheme, algorithm
from voxboost.jit.machine import SHARED_CACHE_SHARES, InstructionSet

# Cycles for one vector, measured on Zen 3. Only their ratios matter.
_MULTIPLY_ADD = 0.58
_STORE_PRODUCT = 2.0
_TRANSFORM = 2.3  # for each axis
_LOCATE_ROW = 12
_LOCATE_VOXEL = 6
_WRITE_RESULT = 4.0
_UNPACKED_SLOWDOWN = 1.3  # of the products, where the tiles' points leave the cache
_LOAD_TAP = 10
_TRANSFORM_WEIGHT = 4.5
_NARROW_MULTIPLY_ADD = 0.7
_TRANSPOSE_INPUT = 4.0
_TRANSPOSE_OUTPUT = 1.0  # for each channel, beyond that
_SUMS_THAT_HIDE_LATENCY = 8
_LONGEST_NARROW_KERNEL, _LONGEST_NARROW_STRIDE = 11, 4
_MOST_TILE_POINTS = 1400
_TILES_PER_WEIGHT_PASS = 64
_LEAST_LONG_CHANNELS, _MOST_LONG_WEIGHTS, _MOST_LONG_IMAGE_WEIGHTS = 32, 128 * 64, 512 * 256

_ORDINARY_SIDE, _TYPICAL_SIDE = 16, 48
_WORTH_COMPILING = 1.3  # a speed-up


class Choice(NamedTuple):
    """All that a volume's size may change about a layer's kernel."""

    tiles: tuple[int, ...]
    is_narrow: bool = False
    has_few_tiles: bool = False  # too few to repay packing large weights
    by_taps: bool = False  # it is direct, and its results go straight from the registers to memory
    in_pairs: bool = False  # it multiplies in 16-bit integers
    on_matrix_unit: bool = False  # or in 16 bits there

    def schemes(self, geometry: Convolution) -> tuple[Scheme, ...]:
        pairs = zip(geometry.axes, self.tiles, strict=True)
        return tuple(Scheme.of(axis, tile, geometry.transposed) for axis, tile in pairs)

    def narrow_shape(self, geometry: Convolution) -> narrow.Shape:
        return narrow.Shape(self.schemes(geometry), geometry.inputs, geometry.outputs)

    def tile_count(self, geometry: Convolution) -> int:
        return geometry.batch * math.prod(map(tiling.tile_count, geometry.axes, self.schemes(geometry)))


@functools.lru_cache(1024)
def choose(geometry: Convolution, isa: InstructionSet, winograd: bool, dense_only: bool = False) -> Choice:
    """Volumes of ordinary size all get the choice for a typical one, so that a new scan compiles nothing.

    A small or thin volume gets it too, unless another is much faster.
    """
    typical = tuple(
        axis._replace(input=0, output=_TYPICAL_SIDE * axis.outputs_per_step(geometry.transposed))
        for axis in geometry.axes
    )
    usual = _cheapest(geometry._replace(batch=1, axes=typical), isa, winograd, dense_only)
    if is_ordinary(geometry):
        return usual
    best = _cheapest(geometry, isa, winograd, dense_only)
    choice = best if cycles(geometry, best, isa) * _WORTH_COMPILING < cycles(geometry, usual, isa) else usual
    return choice._replace(has_few_tiles=choice.tile_count(geometry) <= 8 * isa.tile_rows)


@functools.lru_cache(1024)
def has_tiles(geometry: Convolution) -> bool:
    """Whether its windows overlap, so that Winograd's method could save work."""
    return not geometry.is_depthwise and any(len(_tiles(axis, winograd=True)) > 1 for axis in geometry.axes)


def is_ordinary(geometry: Convolution) -> bool:
    """An axis that the kernel does not span may be as thin as an image's depth."""
    spanned = [axis for axis in geometry.axes if axis.kernel > 1 or axis.stride > 1]
    is_long = all(axis.output >= _ORDINARY_SIDE * axis.outputs_per_step(geometry.transposed) for axis in spanned)
    return is_long and math.prod(axis.output for axis in geometry.axes) >= _ORDINARY_SIDE**2


def cycles(geometry: Convolution, choice: Choice, isa: InstructionSet) -> float:
    """For one group, on one core."""
    if choice.is_narrow:
        return choice.tile_count(geometry) * _narrow_cycles(choice.narrow_shape(geometry), isa)
    if choice.by_taps:
        return _taps_cycles(geometry, choice.schemes(geometry), isa)
    return _dense_cycles(geometry, choice.schemes(geometry), choice.tile_count(geometry), isa)


@functools.lru_cache(1024)
def _cheapest(geometry: Convolution, isa: InstructionSet, winograd: bool, dense_only: bool) -> Choice:
    choices = list(_dense_choices(geometry, winograd))
    if not dense_only:
        choices += *_narrow_choices(geometry, isa), *_taps_choices(geometry, isa)
    return min(choices, key=lambda choice: cycles(geometry, choice, isa))


def _dense_choices(geometry: Convolution, winograd: bool) -> Iterator[Choice]:
    by_axis = [_tiles(axis, winograd) for axis in geometry.axes]
    spanned = [i for i, axis in enumerate(geometry.axes) if axis.kernel > 1]
    # Narrower layers are bound by their transforms, and wider ones see volumes that long tiles would overhang.
    channels, is_flat = (geometry.inputs, geometry.outputs), len(spanned) < 3
    most_weights = _MOST_LONG_IMAGE_WEIGHTS if is_flat else _MOST_LONG_WEIGHTS
    if winograd and min(channels) >= _LEAST_LONG_CHANNELS and math.prod(channels) <= most_weights:
        for i in spanned if is_flat else [0]:
            by_axis[i] += (LONG_TILE,) if (geometry.axes[i].kernel, geometry.axes[i].stride) == (3, 1) else ()
    plain, *others = map(Choice, itertools.product(*by_axis))
    yield plain
    for choice in others:
        if math.prod(algorithm(scheme).points for scheme in choice.schemes(geometry)) <= _MOST_TILE_POINTS:
            yield choice


def longest_tile(axis: Axis, limit: int) -> int:
    return max(tile for tile in _tiles(axis, winograd=True) if tile <= limit)


def _tiles(axis: Axis, winograd: bool) -> tuple[int, ...]:
    longest = ceil_div(axis.kernel, Scheme.of(axis, 2, False).stride)  # taps in a phase of the stride
    if not winograd or longest == 1:
        return (1,)
    # A tile of 3 is worth its compile time only where 4 would cut the kernel into more pieces.
    return (1, 2, 4) if longest + 3 <= MOST_POINTS else (1, 2, 3, 4)


def _narrow_choices(geometry: Convolution, isa: InstructionSet) -> Iterator[Choice]:
    is_small = all(
        axis.kernel <= _LONGEST_NARROW_KERNEL and axis.stride <= _LONGEST_NARROW_STRIDE for axis in geometry.axes
    )
    if geometry.groups > 1 or min(geometry.inputs, geometry.outputs) > isa.lanes // 2 or not is_small:
        return
    for rows, vectors in itertools.product((2, 4, 8), (3, 4) if geometry.outputs <= 2 else (2, 3)):
        tiles = (*(rows if axis.kernel > axis.stride else 1 for axis in geometry.axes[:2]), vectors * isa.lanes)
        choice = Choice(tiles, is_narrow=True)
        if 4 * choice.narrow_shape(geometry).floats(isa.lanes)[1] <= isa.level2_bytes // 4:
            yield choice


def _taps_choices(geometry: Convolution, isa: InstructionSet) -> Iterator[Choice]:
    """Every few outputs read all the weights, so those must stay near."""
    choice = Choice((1, 1, 1), by_taps=True)
    if 4 * weight_floats(geometry, choice.schemes(geometry), isa) <= isa.level2_bytes // 2:
        yield choice


def _taps_cycles(geometry: Convolution, schemes: Sequence[Scheme], isa: InstructionSet) -> float:
    methods = [algorithm(scheme) for scheme in schemes]
    depth, height, width = map(tiling.tile_count, geometry.axes, schemes)
    input_vectors, output_vectors = (ceil_div(count, isa.lanes) for count in (geometry.inputs, geometry.outputs))
    tall = microkernel.tile_heights(isa, geometry.outputs)[0]
    row = round_up(ceil_div(width, geometry.axes[2].dilation), tall) * min(geometry.axes[2].dilation, width)
    products = math.prod(m.points for m in methods) * geometry.inputs * _MULTIPLY_ADD
    writing = math.prod(m.outputs for m in methods) * _WRITE_RESULT
    steps = (
        1 if scheme.transposed else min(axis.stride, axis.kernel)
        for axis, scheme in zip(geometry.axes[1:], schemes[1:], strict=True)
    )
    reading = math.prod(steps) * (_LOCATE_VOXEL + methods[0].inputs * input_vectors * _TRANSFORM)
    packing = weight_floats(geometry, schemes, isa) / geometry.groups / isa.lanes * _LOAD_TAP
    return geometry.batch * depth * height * (row * (products + writing) * output_vectors + width * reading) + packing


def weight_floats(geometry: Convolution, schemes: Sequence[Scheme], isa: InstructionSet) -> int:
    """Once they are transformed."""
    points = math.prod(algorithm(scheme).points for scheme in schemes)
    return geometry.groups * points * geometry.inputs * round_up(geometry.outputs, isa.lanes)


def fits_cache(size: int, choice: Choice, isa: InstructionSet) -> bool:
    """Whether so many bytes of weights or sums are worth keeping at their points. Few tiles repay only the nearest."""
    return size <= (2 * isa.level2_bytes if choice.has_few_tiles else SHARED_CACHE_SHARES * isa.block_bytes)


def _narrow_cycles(shape: narrow.Shape, isa: InstructionSet) -> float:
    """For one tile."""
    read, written = map(math.prod, direct.extents(shape.schemes))
    products = math.prod(scheme.tile * scheme.kernel for scheme in shape.schemes) * shape.inputs * shape.outputs
    sums = min(shape.outputs * shape.schemes[2].tile // isa.lanes, _SUMS_THAT_HIDE_LATENCY)
    multiply = products / isa.lanes * _NARROW_MULTIPLY_ADD * _SUMS_THAT_HIDE_LATENCY / sums
    moving = read * ceil_div(shape.inputs, isa.lanes) * _TRANSPOSE_INPUT
    moving += written * (ceil_div(shape.outputs, isa.lanes) * _TRANSPOSE_INPUT + shape.outputs * _TRANSPOSE_OUTPUT)
    return multiply + moving


def _dense_cycles(geometry: Convolution, schemes: Sequence[Scheme], tiles: int, isa: InstructionSet) -> float:
    methods = [algorithm(scheme) for scheme in schemes]
    points, taps = math.prod(m.points for m in methods), math.prod(m.taps for m in methods)
    input_vectors, output_vectors = (ceil_div(count, isa.lanes) for count in (geometry.inputs, geometry.outputs))
    weight_vectors = geometry.inputs * output_vectors

    multiply = microkernel.covered_rows(isa, geometry.outputs, tiles) * points * weight_vectors * _MULTIPLY_ADD
    if (
        tiles > _TILES_PER_WEIGHT_PASS
        and 4 * weight_floats(geometry, schemes, isa) > SHARED_CACHE_SHARES * isa.block_bytes
    ):
        multiply *= _UNPACKED_SLOWDOWN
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
