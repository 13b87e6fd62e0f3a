"""Depthwise convolution: vectors run across channels, and a row of outputs stays in registers."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from voxboost.core.arithmetic import ceil_div
from voxboost.core.fusion import Epilogue
from voxboost.core.geometry import Convolution
from voxboost.cpu.activation import EpilogueSpec, epilogue_arguments
from voxboost.cpu.convolution import tiling, transforms
from voxboost.cpu.convolution.algorithms import Scheme, direct_products, footprint, identity
from voxboost.cpu.convolution.tiling import Grid, Tile
from voxboost.cpu.convolution.transforms import Slots
from voxboost.cpu.microkernel import LINE_FLOATS
from voxboost.jit import buffers, machine
from voxboost.jit.builder import Builder, unravel
from voxboost.jit.kernel import Kernel
from voxboost.jit.values import Pointer, Real, Table, Value

_TILE = (4, 4, 8)  # eight independent sums hide the latency of a multiply-add
_CHANNEL_BLOCK = 32
_TASK_TILES = 8
_GRADIENT_SLICES = 128


class _Spec(NamedTuple):
    schemes: tuple[Scheme, ...]
    channels: int
    input_dtype: torch.dtype
    output_dtype: torch.dtype
    epilogue: EpilogueSpec


class _Patch:
    """A padded float32 copy of one tile's voxels, for one block of channels."""

    def __init__(self, extents: Sequence[int], channels: int, lanes: int) -> None:
        self.slots = Slots(
            tuple(extents), max(transforms.pitch_for(min(channels, _CHANNEL_BLOCK), lanes), lanes)
        )

    def fill(self, k: Builder, tile: Tile, channels: int, start: Pointer) -> None:
        transforms.gather(
            k, tile, [identity(extent) for extent in self.slots.extents], channels, self.slots, start
        )


def _patches(schemes: Sequence[Scheme], channels: int, lanes: int) -> tuple[_Patch, _Patch]:
    windows, outputs = zip(*map(footprint, schemes), strict=True)
    return _Patch([len(window) for window in windows], channels, lanes), _Patch(outputs, channels, lanes)


def _pairs(k: Builder, scheme: Scheme, by: int, key: Value) -> Iterator[tuple[Value, Value]]:
    """Among an axis's (output, tap, input) products, the other two members of those with `key` at `by`."""
    products = sorted(direct_products(scheme), key=lambda product: product[by])
    keys = footprint(scheme)[1] if by == 0 else scheme.kernel
    starts = k.constants([sum(product[by] < i for product in products) for i in range(keys + 1)], torch.int64)
    others, inputs = (k.constants([product[i] for product in products], torch.int64) for i in (1 - by, 2))
    for i in k.range(starts[key], starts[key + 1]):
        yield others[i], inputs[i]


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
    depth, height, width = spec.schemes
    patch, written = _patches(spec.schemes, spec.channels, k.lanes)
    zeros, discarded = transforms.margins(k, _CHANNEL_BLOCK)
    copy = k.scratch() + transforms.margin_floats(_CHANNEL_BLOCK, _CHANNEL_BLOCK)
    inputs = Grid(k, reads, patch.slots.extents, zeros)
    outputs = Grid(k, writes, written.slots.extents, discarded)
    epilogue = spec.epilogue.bind(scale, shift, slopes, alpha)
    along_width = sorted(direct_products(width), key=lambda product: product[2])

    def convolve_row(
        d: Value, h: Value, voxels: Sequence[Pointer], first_channel: Value, channels: int
    ) -> None:
        for channel, lanes in k.vectors(channels):
            sums = [k.variable(k.vector(0.0)) for _ in voxels]
            for depth_tap, depth_input in _pairs(k, depth, 0, d):
                for height_tap, height_input in _pairs(k, height, 0, h):
                    row = copy + patch.slots.offset(depth_input, height_input, 0) + channel
                    first_tap = (depth_tap * height.kernel + height_tap) * width.kernel
                    factors = taps + first_tap * spec.channels + first_channel + channel
                    for output, tap, input in along_width:
                        factor = (factors + tap * spec.channels).load(lanes)
                        sums[output].value += (row + input * patch.slots.pitch).load() * factor
            for voxel, total in zip(voxels, sums, strict=True):
                (voxel + channel).store(epilogue(total.value, first_channel + channel, lanes), lanes)

    for task in k.tasks():
        for number in k.range(task * _TASK_TILES, ((task + 1) * _TASK_TILES).minimum(tiles)):
            for first_channel, channels in k.blocks(spec.channels, _CHANNEL_BLOCK):
                patch.fill(k, inputs.tile(x.cast(spec.input_dtype) + first_channel, number), channels, copy)
                tile = outputs.tile(y.cast(spec.output_dtype) + first_channel, number)
                for d in k.range(written.slots.extents[0]):
                    for h in k.range(written.slots.extents[1]):
                        convolve_row(d, h, tile.row(d, h, written.slots.extents[2]), first_channel, channels)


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
    depth, height, width = spec.schemes
    patch, written = _patches(spec.schemes, spec.channels, k.lanes)
    zeros, _ = transforms.margins(k, _CHANNEL_BLOCK)
    copy = k.scratch() + transforms.margin_floats(_CHANNEL_BLOCK, _CHANNEL_BLOCK)
    gradients = copy + patch.slots.tile_stride
    inputs = Grid(k, reads, patch.slots.extents, zeros)
    outputs = Grid(k, writes, written.slots.extents, zeros)
    chains = ceil_div(6, width.kernel)  # independent sums for each tap

    def add_row_of_taps(depth_tap: Value, height_tap: Value, target: Pointer, channels: int) -> None:
        for channel, lanes in k.vectors(channels):
            sums = [[k.variable(k.vector(0.0)) for _ in range(chains)] for _ in range(width.kernel)]
            for d, depth_input in _pairs(k, depth, 1, depth_tap):
                for h, height_input in _pairs(k, height, 1, height_tap):
                    row = copy + patch.slots.offset(depth_input, height_input, 0) + channel
                    for output, tap, input in sorted(direct_products(width)):
                        factor = (gradients + written.slots.offset(d, h, output) + channel).load()
                        sums[tap][output % chains].value += (row + input * patch.slots.pitch).load() * factor
            for tap, parts in enumerate(sums):
                cell = target + tap * spec.channels + channel
                cell.store(sum((part.value for part in parts), cell.load(lanes)), lanes)

    for task in k.tasks():
        for number in k.range(tiles * task // slices, tiles * (task + 1) // slices):
            for first_channel, channels in k.blocks(spec.channels, _CHANNEL_BLOCK):
                patch.fill(k, inputs.tile(x.cast(spec.input_dtype) + first_channel, number), channels, copy)
                tile = outputs.tile(gradient.cast(spec.output_dtype) + first_channel, number)
                written.fill(k, tile, channels, gradients)
                for row in k.range(depth.kernel * height.kernel):
                    first_tap = (task * (depth.kernel * height.kernel) + row) * width.kernel
                    target = partials + first_tap * spec.channels + first_channel
                    add_row_of_taps(*unravel(row, height.kernel), target, channels)


@functools.lru_cache(256)
def _plan(
    geometry: Convolution, input_strides: tuple[int, ...], output_strides: tuple[int, ...]
) -> tuple[tuple[Scheme, ...], tiling.Tables, int]:
    def scheme(axis: int) -> Scheme:
        outputs_per_step = footprint(Scheme.of(geometry.axes[axis], 1, geometry.transposed))[1]
        return Scheme.of(geometry.axes[axis], max(_TILE[axis] // outputs_per_step, 1), geometry.transposed)

    schemes = tuple(map(scheme, range(3)))
    patches = _patches(schemes, geometry.groups, machine.host().isa.lanes)
    scratch = transforms.margin_floats(_CHANNEL_BLOCK, _CHANNEL_BLOCK) + LINE_FLOATS
    scratch += sum(patch.slots.tile_stride for patch in patches)
    return schemes, tiling.tables(geometry, schemes, input_strides, output_strides), scratch


def convolve(
    x: torch.Tensor, weight: torch.Tensor, y: torch.Tensor, geometry: Convolution, epilogue: Epilogue
) -> None:
    schemes, tables, scratch = _plan(geometry, x.stride(), y.stride())
    channels = geometry.groups
    _convolve(
        _Spec(schemes, channels, x.dtype, y.dtype, EpilogueSpec.of(epilogue)),
        ceil_div(tables.tiles, _TASK_TILES),
        y.numel() * weight[0].numel(),
        scratch,
        x=x,
        taps=weight.detach().reshape(channels, -1).T.float().contiguous(),
        y=y,
        **tables._asdict(),
        **epilogue_arguments(epilogue, channels),
    )


def weight_gradient(
    x: torch.Tensor, gradient: torch.Tensor, geometry: Convolution, dtype: torch.dtype
) -> torch.Tensor | None:
    """None if the result is not finite: outputs past the edge count as zeros, and zero times ∞ is NaN."""
    schemes, tables, scratch = _plan(geometry, x.stride(), gradient.stride())
    kernel, channels = [axis.kernel for axis in geometry.axes], geometry.groups
    slices = min(ceil_div(tables.tiles, _TASK_TILES), _GRADIENT_SLICES)
    partials = buffers.flat(slices * math.prod(kernel) * channels).zero_()
    spec = _Spec(schemes, channels, x.dtype, gradient.dtype, EpilogueSpec.of(Epilogue()))
    work = gradient.numel() * math.prod(kernel)
    _accumulate(
        spec,
        slices,
        work,
        scratch,
        x=x,
        gradient=gradient,
        partials=partials,
        slices=slices,
        **tables._asdict(),
    )
    total = partials.view(slices, -1, channels).sum(0)
    return total.T.contiguous().view(channels, 1, *kernel).to(dtype) if total.isfinite().all() else None
