"""Turns a forward convolution's geometry into cached launches.

A forward pass's results never depend on the thread count.
"""

import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any

import torch

from voxboost.core.arithmetic import ceil_div, round_up
from voxboost.core.fusion import Epilogue, Memory, Source
from voxboost.core.geometry import Convolution
from voxboost.cpu import microkernel, strided
from voxboost.cpu.activation import EpilogueSpec, epilogue_arguments
from voxboost.cpu.convolution import box_plan, costs, dense, direct, narrow, packing, staged_plan, tiling
from voxboost.cpu.convolution.algorithms import Scheme
from voxboost.cpu.convolution.costs import Choice
from voxboost.cpu.convolution.finishing import may_stream
from voxboost.cpu.convolution.partitions import PACKED_CHANNELS, Strides, blocking_of, even_shares
from voxboost.cpu.sources import SourceSpec, addresses
from voxboost.jit import machine
from voxboost.plan import draft
from voxboost.plan.buffers import Buffer

_UNPACKED_CACHE_SHARES = 4  # a block of tiles may take this many, when each block transforms the weights
_NARROW_TASK_VOXELS = 2048
_UNPACKED_INPUTS = 128  # in a block that each task transforms for itself
# The most tiles in a block. More tiles reuse the weights more, and fewer stay in a nearer cache.
_TILES_IF_UNPACKED = 192  # since each block pays for transforming the weights
_TILES_IF_WEIGHTS_ARE_NEAR = 96
_TILES_IF_COPIED = 48  # the products need room beside the inputs
_TILES_IN_PLACE, _TILES_IN_PLACE_IF_WIDE = 12, 18  # two or three register tiles
_NEAR_SHARE = 0.75  # of the second cache, for weights
_WIDE_WEIGHTS = 1 << 20  # floats, from which reading them again costs more than a larger block does


@functools.lru_cache(512)
def forward(
    geometry: Convolution,
    choice: Choice,
    channels: tuple[int, ...],
    strides: tuple[Strides, ...],
    dtype: torch.dtype,
    threads: int,
    isa: machine.InstructionSet,
) -> "_Forward | box_plan.Boxed | staged_plan.Staged":
    """`channels` and `strides` are those of each source. The output's strides come last.

    `isa` is the target's, and keeps the launches for different targets apart in the cache.
    """
    if choice.is_narrow:
        return _Narrow(geometry, choice.narrow_shape(geometry), strides)
    if choice.by_taps:
        return box_plan.Taps(geometry, choice, strides, dtype, threads)
    if choice.on_matrix_unit or _shares_transforms(geometry, choice):
        return box_plan.Planewise(geometry, choice, strides, dtype, threads)
    if not is_packed(geometry, choice) and staged_plan.suits(geometry, choice, channels):
        return staged_plan.Staged(geometry, choice, strides, dtype, threads)
    return _Dense(geometry, choice, strides, dtype, threads)


def _weight_floats(geometry: Convolution, choice: Choice) -> int:
    return costs.weight_floats(geometry, choice.schemes(geometry), machine.target().isa)


def _shares_transforms(geometry: Convolution, choice: Choice) -> bool:
    """Where the weights stay in a core's own cache, a few whole tiles at a time move less than a box does."""
    is_far = 4 * _weight_floats(geometry, choice) > geometry.groups * _NEAR_SHARE * machine.target().isa.level2_bytes
    return max(choice.tiles) > 1 and is_far and is_packed(geometry, choice)


def is_packed(geometry: Convolution, choice: Choice) -> bool:
    """Packing pays when the result stays in cache and several blocks of tiles use it."""
    size = _weight_floats(geometry, choice) * (2 if choice.in_pairs else 4)
    return costs.fits_cache(size, choice, machine.target().isa)


class _Forward:
    """What the forward kernels share: tables, sources, the epilogue and the sums of moments."""

    block_tiles: int
    description: str
    weight_form: Hashable  # plans that agree in it can share prepared weights

    def __init__(self, geometry: Convolution, schemes: tuple[Scheme, ...], strides: tuple[Strides, ...]) -> None:
        self.tiles, self._reads, self._writes = tiling.tables(geometry, schemes, strides[:-1], strides[-1])

    def __call__(self, sources: Sequence[Source], weight: Buffer, y: Buffer, epilogue: Epilogue, flags: Memory) -> None:
        """`flags` are those of `finishing`, which a direct convolution does without."""
        rows = ceil_div(self.tiles, self.block_tiles) + len(y) - 1
        partial_moments = epilogue.moments and strided.zeros((rows, 2, y.shape[1]), torch.float64)
        with draft.noting(method=self.description):
            self._launch(
                (tuple(map(SourceSpec.of, sources)), y.dtype, EpilogueSpec.of(epilogue)),
                weight=weight,
                sources=addresses(sources, self._reads),
                y=y,
                block_tiles=self.block_tiles,
                residual=epilogue.residual,
                moments=partial_moments,
                writes=self._writes,
                tiles=self.tiles,
                flags=flags,
                streams=may_stream(y),
                **epilogue_arguments(epilogue, y.shape[1]),
            )
        if partial_moments:
            tiles, block = self.tiles // len(y), self.block_tiles
            runs = [range(n + n * tiles // block, n + ceil_div((n + 1) * tiles, block)) for n in range(len(y))]
            strided.add_rows(partial_moments, epilogue.moments, runs)

    def prepared(self, weight: Buffer) -> Buffer:
        """What a call takes as its weights."""
        return weight

    def _launch(self, ends: box_plan.Ends, **arguments: Any) -> None:
        raise NotImplementedError


class _Narrow(_Forward):
    description = "direct, few channels"

    def __init__(self, geometry: Convolution, shape: narrow.Shape, strides: tuple[Strides, ...]) -> None:
        super().__init__(geometry, shape.schemes, strides)
        lanes, voxels = machine.target().isa.lanes, math.prod(direct.extents(shape.schemes)[1])
        self.shape = shape
        self.block_tiles = ceil_div(_NARROW_TASK_VOXELS, voxels)
        self.scratch = sum(shape.floats(lanes))
        self.work = self.tiles * voxels * math.prod(geometry.weight_shape) // lanes
        self.weight_form = self.weight_order = (2, 3, 0, 4, 1) if geometry.transposed else (2, 3, 1, 4, 0)

    def prepared(self, weight: Buffer) -> Buffer:
        return strided.contiguous(weight.permute(*self.weight_order), torch.float32)

    def _launch(self, ends: box_plan.Ends, **arguments: Any) -> None:
        tasks = ceil_div(self.tiles, self.block_tiles)
        narrow.convolve(narrow.Spec(self.shape, *ends), tasks, self.work, self.scratch, **arguments)


class _Dense(_Forward):
    def __init__(
        self, geometry: Convolution, choice: Choice, strides: tuple[Strides, ...], dtype: torch.dtype, threads: int
    ) -> None:
        schemes = choice.schemes(geometry)
        super().__init__(geometry, schemes, strides)
        isa, groups = machine.target().isa, geometry.groups
        tiles, weight_floats = self.tiles, _weight_floats(geometry, choice)
        self.work = tiles * weight_floats // isa.lanes
        packed = is_packed(geometry, choice)
        limits = PACKED_CHANNELS if packed else (_UNPACKED_INPUTS, microkernel.panel_width(isa))
        if in_pairs := choice.in_pairs:
            weight_floats //= 2
        blocking = blocking_of(geometry, schemes, *limits, dtype, in_pairs)
        space = dense.Workspace(blocking, packed, isa, in_pairs)
        self.blocking, self.packer = (
            blocking,
            packing.Packer(blocking, groups, 0 if in_pairs else None) if packed else None,
        )
        self.in_pairs, self.weight_form = in_pairs, self.packer and self.packer.form

        tall, _ = microkernel.tile_heights(isa, space.block.panel)
        tile_bytes = 4 * space.per_tile
        if not packed:
            limit = min(_UNPACKED_CACHE_SHARES * isa.block_bytes // tile_bytes, _TILES_IF_UNPACKED)
        elif 4 * weight_floats <= groups * isa.level2_bytes // 2:  # the weights stay near: so should the tiles
            limit = min(isa.level2_bytes // 4 // tile_bytes, _TILES_IF_WEIGHTS_ARE_NEAR)
        else:
            in_place = _TILES_IN_PLACE if weight_floats < _WIDE_WEIGHTS else _TILES_IN_PLACE_IF_WIDE
            limit = min(isa.block_bytes // tile_bytes, in_place if space.in_place else _TILES_IF_COPIED)
        blocks = ceil_div(tiles, max(limit // tall, 1 if packed else 3) * tall)
        if packed:
            blocks = max(blocks, min(ceil_div(threads, groups), ceil_div(tiles, tall)))
        self.block_tiles = min(round_up(ceil_div(tiles, blocks), tall // 3), tiles)
        blocks = ceil_div(tiles, self.block_tiles)
        self.shares = even_shares(blocks * groups, threads, blocking.output_blocks)
        self.tasks = blocks * groups * self.shares
        self.block_rows = microkernel.covered_rows(isa, space.block.panel, self.block_tiles)
        self.scratch, self.groups = space.floats(self.block_rows), groups
        self.description = blocking.description + (", 16-bit" if in_pairs else "")

    def prepared(self, weight: Buffer) -> Buffer:
        return self.packer(weight) if self.packer else weight

    def _launch(self, ends: box_plan.Ends, **arguments: Any) -> None:
        spec = dense.Spec(self.blocking, self.packer is not None, *ends, self.in_pairs)
        arguments.update(block_rows=self.block_rows, groups=self.groups, shares=self.shares)
        dense.convolve(spec, self.tasks, self.work, self.scratch, **arguments)
