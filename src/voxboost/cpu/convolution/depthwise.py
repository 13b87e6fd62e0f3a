"""Depthwise convolution: vectors run across channels, and a row of outputs stays in registers."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from voxboost.core.arithmetic import ceil_div, round_up
from voxboost.core.fusion import Epilogue
from voxboost.core.geometry import Convolution
from voxboost.cpu import strided
from voxboost.cpu.activation import EpilogueSpec, epilogue_arguments
from voxboost.cpu.convolution import direct, tiling, transforms
from voxboost.cpu.convolution.algorithms import Scheme, direct_products, footprint
from voxboost.cpu.convolution.direct import INPUT, OUTPUT, TAP
from voxboost.cpu.convolution.tiling import Grid, Tile
from voxboost.jit import machine
from voxboost.jit.builder import Builder, unravel
from voxboost.jit.values import Index, Pointer, Real, Table, Value
from voxboost.plan.buffers import Buffer
from voxboost.plan.kernel import Kernel

_TILE = (4, 4, 8)  # eight independent sums hide the latency of a multiply-add
_CHANNEL_BLOCK = 32
_MARGINS = transforms.margin_floats(_CHANNEL_BLOCK, _CHANNEL_BLOCK)
_TASK_TILES = 8
_COPY_CYCLES = 4  # for a vector of a patch
_GRADIENT_SLICES = 128


class _Spec(NamedTuple):
    schemes: tuple[Scheme, ...]
    channels: int
    input_dtype: torch.dtype
    output_dtype: torch.dtype
    epilogue: EpilogueSpec

    @property
    def taps(self) -> int:
        return math.prod(scheme.kernel for scheme in self.schemes)


class _Patch:
    """A float32 copy of one tile's voxels, padding included, for one block of channels.

    Each vector of channels has its own small volume, which fits the first cache while it is in use.
    """

    def __init__(self, k: Builder, extents: Sequence[int], start: Pointer) -> None:
        self.k, self.extents, self.start = k, extents, start
        self.end = start + _patch_floats(extents)

    def row(self, channel: Value, depth: Value, height: Value) -> list[Pointer]:
        _, rows, width = self.extents
        first = self.start + channel * math.prod(self.extents) + (depth * rows + height) * (width * self.k.lanes)
        return [first + w * self.k.lanes for w in range(width)]

    def rows(self) -> Iterator[tuple[Value, Value]]:
        for depth in self.k.range(self.extents[0]):
            yield from ((depth, height) for height in self.k.range(self.extents[1]))

    def fill(self, tile: Tile, channels: int) -> None:
        for d, h in self.rows():
            voxels = tile.row(d, h, self.extents[2])
            for channel, lanes in self.k.vectors(channels):
                for cell, voxel in zip(self.row(channel, d, h), voxels, strict=True):
                    cell.store((voxel + channel).load(lanes))
                    (voxel + channel + tile.ahead).prefetch(level=2)


def _patch_floats(extents: Sequence[int]) -> int:
    return math.prod(extents) * _CHANNEL_BLOCK


def _patches(k: Builder, spec: _Spec) -> tuple[_Patch, _Patch]:
    read, written = direct.extents(spec.schemes)
    inputs = _Patch(k, read, k.scratch() + _MARGINS)
    return inputs, _Patch(k, written, inputs.end)


def _row_of_taps(k: Builder, spec: _Spec, taps: Pointer, channel: Value, depth: Index, height: Index) -> list[Pointer]:
    """Taps are stored as [channels / lanes][taps][lanes]."""
    _, rows, width = (scheme.kernel for scheme in spec.schemes)
    first = taps + channel * spec.taps + (depth * rows + height) * (width * k.lanes)
    return [first + w * k.lanes for w in range(width)]


@Kernel
def _convolve(
    k: Builder,
    spec: _Spec,
    x: Pointer,
    taps: Pointer,
    y: Pointer,
    reads: Table,
    writes: Table,
    tiles: Value,
    scale: Pointer,
    shift: Pointer,
    slopes: Pointer,
    alpha: Real,
) -> None:
    k.flush_denormals()
    depth, height, width = spec.schemes
    patch, results = _patches(k, spec)
    zeros, discarded = transforms.margins(k, _CHANNEL_BLOCK)
    inputs, outputs = Grid(k, reads, patch.extents, zeros), Grid(k, writes, results.extents, discarded)
    epilogue = spec.epilogue.bind(scale, shift, slopes, alpha)

    def convolve_row(block: Value, channel: Value, d: Value, h: Value) -> None:
        sums = [k.variable(k.vector(0.0)) for _ in range(results.extents[2])]
        for in_depth in direct.matches(k, depth, OUTPUT, d):
            for in_height in direct.matches(k, height, OUTPUT, h):
                row = patch.row(channel, in_depth[INPUT], in_height[INPUT])
                factors = _row_of_taps(k, spec, taps, block + channel, in_depth[TAP], in_height[TAP])
                for output, tap, input in sorted(direct_products(width), key=lambda product: product[INPUT]):
                    sums[output].value += row[input].load() * factors[tap].load()
        for cell, total in zip(results.row(channel, d, h), sums, strict=True):
            cell.store(total.value)

    def write(tile: Tile, block: Value, channels: int) -> None:
        for d, h in results.rows():
            voxels = tile.row(d, h, results.extents[2])
            for channel, lanes in k.vectors(channels):
                for cell, voxel in zip(results.row(channel, d, h), voxels, strict=True):
                    (voxel + channel).store(epilogue(cell.load(), block + channel, lanes), lanes)
                    (voxel + channel + tile.ahead).prefetch(level=2)

    for task in k.tasks():
        for number in k.range(task * _TASK_TILES, ((task + 1) * _TASK_TILES).minimum(tiles)):
            for block, channels in k.blocks(spec.channels, _CHANNEL_BLOCK):
                patch.fill(inputs.tile(x.cast(spec.input_dtype) + block, number), channels)
                for channel in k.range(0, channels, k.lanes):
                    for d, h in results.rows():
                        convolve_row(block, channel, d, h)
                write(outputs.tile(y.cast(spec.output_dtype) + block, number), block, channels)


@Kernel
def _accumulate(
    k: Builder,
    spec: _Spec,
    x: Pointer,
    gradient: Pointer,
    partials: Pointer,
    reads: Table,
    writes: Table,
    tiles: Value,
    slices: Value,
) -> None:
    """A task adds one slice of the tiles, in order, to its own copy of the weight gradient."""
    k.flush_denormals()
    depth, height, width = spec.schemes
    patch, gradients = _patches(k, spec)
    zeros, _ = transforms.margins(k, _CHANNEL_BLOCK)
    inputs, outputs = Grid(k, reads, patch.extents, zeros), Grid(k, writes, gradients.extents, zeros)
    chains = ceil_div(7, width.kernel)  # independent sums for each tap

    def add_row(channel: Value, depth_tap: Value, height_tap: Value, cells: Sequence[Pointer]) -> None:
        sums = [[k.variable(k.vector(0.0)) for _ in range(chains)] for _ in cells]
        for in_depth in direct.matches(k, depth, TAP, depth_tap):
            for in_height in direct.matches(k, height, TAP, height_tap):
                row = patch.row(channel, in_depth[INPUT], in_height[INPUT])
                factors = gradients.row(channel, in_depth[OUTPUT], in_height[OUTPUT])
                for output, tap, input in sorted(direct_products(width)):
                    sums[tap][output % chains].value += row[input].load() * factors[output].load()
        for cell, parts in zip(cells, sums, strict=True):
            cell.store(sum((part.value for part in parts), cell.load()))

    for task in k.tasks():
        own = partials + task * (round_up(spec.channels, k.lanes) * spec.taps)
        for number in k.range(tiles * task // slices, tiles * (task + 1) // slices):
            for block, channels in k.blocks(spec.channels, _CHANNEL_BLOCK):
                patch.fill(inputs.tile(x.cast(spec.input_dtype) + block, number), channels)
                gradients.fill(outputs.tile(gradient.cast(spec.output_dtype) + block, number), channels)
                for channel in k.range(0, channels, k.lanes):
                    for row in k.range(depth.kernel * height.kernel):
                        d, h = unravel(row, height.kernel)
                        add_row(channel, d, h, _row_of_taps(k, spec, own, block + channel, d, h))


@functools.lru_cache(256)
def _tiling(
    geometry: Convolution, input_strides: tuple[int, ...], output_strides: tuple[int, ...]
) -> tuple[tuple[Scheme, ...], dict[str, Any], int]:
    def scheme(axis: int) -> Scheme:
        outputs_per_step = footprint(Scheme.of(geometry.axes[axis], 1, geometry.transposed))[1]
        return Scheme.of(geometry.axes[axis], max(_TILE[axis] // outputs_per_step, 1), geometry.transposed)

    schemes = tuple(map(scheme, range(3)))
    scratch = _MARGINS + sum(map(_patch_floats, direct.extents(schemes)))
    tiles, (reads,), writes = tiling.tables(geometry, schemes, [input_strides], output_strides)
    return schemes, {"tiles": tiles, "reads": reads, "writes": writes}, scratch


def cycles(geometry: Convolution, isa: machine.InstructionSet) -> int:
    """A rough count, on one core."""
    axes = geometry.axes
    outputs = geometry.batch * math.prod(round_up(axis.output, tile) for axis, tile in zip(axes, _TILE, strict=True))
    each = math.prod(axis.kernel for axis in axes) + _COPY_CYCLES * math.prod(axis.stride for axis in axes)
    return outputs * ceil_div(geometry.groups, isa.lanes) * each


def convolve(x: Buffer, weight: Buffer, y: Buffer, geometry: Convolution, epilogue: Epilogue) -> None:
    schemes, tables, scratch = _tiling(geometry, x.strides, y.strides)
    spec, lanes = (
        _Spec(schemes, geometry.groups, x.dtype, y.dtype, EpilogueSpec.of(epilogue)),
        machine.target().isa.lanes,
    )
    _convolve(
        spec,
        ceil_div(tables["tiles"], _TASK_TILES),
        y.numel() * spec.taps,
        scratch,
        x=x,
        taps=strided.in_panels(weight, lanes),
        y=y,
        **tables,
        **epilogue_arguments(epilogue, spec.channels),
    )


def weight_gradient(x: Buffer, gradient: Buffer, geometry: Convolution, result: Buffer, spoilt: Buffer) -> None:
    """Sets the flag if the result is not finite: outputs past the edge count as zeros, and zero times ∞ is NaN."""
    schemes, tables, scratch = _tiling(geometry, x.strides, gradient.strides)
    spec = _Spec(schemes, geometry.groups, x.dtype, gradient.dtype, EpilogueSpec.of(Epilogue()))
    lanes, slices = machine.target().isa.lanes, min(ceil_div(tables["tiles"], _TASK_TILES), _GRADIENT_SLICES)
    partials, work = (
        strided.zeros((slices, ceil_div(spec.channels, lanes), spec.taps, lanes)),
        gradient.numel() * spec.taps,
    )
    _accumulate(spec, slices, work, scratch, x=x, gradient=gradient, partials=partials, slices=slices, **tables)
    total = strided.add_rows(partials, strided.zeros(partials.shape[1:]), [range(slices)])
    by_channel = strided.contiguous(total.permute(0, 2, 1)).view(len(total) * lanes, spec.taps)[: spec.channels]
    strided.find("not finite", by_channel, spoilt)
    strided.copy(result.view(spec.channels, spec.taps), by_channel)
