"""Turns a dense convolution's geometry into the cached launches of its weight gradient."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from voxboost.core.arithmetic import ceil_div, even_block
from voxboost.core.fusion import Source
from voxboost.core.geometry import Convolution
from voxboost.cpu.convolution import boxes, costs, dense_gradient, planewise_gradient, tiling
from voxboost.cpu.convolution.blocking import Blocking
from voxboost.cpu.convolution.partitions import TASKS_PER_THREAD, Strides, blocking_of, even_shares
from voxboost.cpu.sources import SourceSpec, addresses
from voxboost.jit import machine
from voxboost.jit.machine import SHARED_CACHE_SHARES
from voxboost.plan import buffers
from voxboost.plan.buffers import Buffer


@functools.lru_cache(512)
def weight_gradient(
    geometry: Convolution, strides: tuple[Strides, ...], dtype: torch.dtype, winograd: bool, threads: int
) -> "WeightGradient":
    """`strides` are those of each source, and then the output gradient's."""
    isa = machine.target().isa
    choice = costs.choose(geometry, isa, winograd, dense_only=True)
    blocking = blocking_of(geometry, choice.schemes(geometry), 64, 64 if geometry.inputs < 128 else 32, dtype)
    sums_fit = costs.fits_cache(4 * planewise_gradient.sum_floats(blocking, isa), choice, isa)
    kind = _ByBoxes if sums_fit and not blocking.is_direct else _ByTiles
    return kind(geometry, blocking, strides, threads)


class WeightGradient:
    """Tasks sum slices of the volume apart, and a last launch adds the slices in order."""

    slices: int

    def __init__(self, geometry: Convolution, blocking: Blocking, tiles: int) -> None:
        isa, self.blocking, self.groups = machine.target().isa, blocking, geometry.groups
        self._blocks = self.groups * blocking.input_blocks * blocking.output_blocks
        self.slice_floats = self._blocks * blocking.taps * blocking.block(isa).size
        self.work = tiles * self.groups * blocking.points * geometry.inputs * ceil_div(geometry.outputs, isa.lanes)

    def __call__(self, sources: Sequence[Source], gradient: Buffer, result: Buffer, non_finite: Buffer) -> None:
        partials = buffers.empty((self.slices * self.slice_floats,))
        self._accumulate(sources, gradient=gradient, partials=partials, slices=self.slices, groups=self.groups)
        dense_gradient.collect(
            self.blocking,
            self._blocks,
            partials.numel(),
            partials=partials,
            slices=self.slices,
            slice_floats=self.slice_floats,
            weight=result,
            non_finite=non_finite,
        )

    def _accumulate(self, sources: Sequence[Source], **arguments: Any) -> None:
        raise NotImplementedError


class _ByBoxes(WeightGradient):
    def __init__(self, geometry: Convolution, blocking: Blocking, strides: tuple[Strides, ...], threads: int) -> None:
        self._boxes = boxes.cut(geometry, blocking, strides, planewise_gradient.BOX_TILES)
        super().__init__(geometry, blocking, self._boxes.tiles)
        even = ceil_div(threads, self.groups)
        rounds = min(max(self._boxes.layout.boxes // (even * planewise_gradient.KEPT_BOXES), 1), TASKS_PER_THREAD)
        self.slices = min(even * rounds, self._boxes.layout.boxes)

    def _accumulate(self, sources: Sequence[Source], **arguments: Any) -> None:
        spec = planewise_gradient.Spec(self.blocking, tuple(map(SourceSpec.of, sources)), arguments["gradient"].dtype)
        layout = self._boxes.layout
        planewise_gradient.accumulate(
            spec,
            self.slices * self.groups,
            self.work,
            boxes.total(planewise_gradient.scratch_sizes(self.blocking, layout, machine.target().isa)),
            sources=addresses(sources, self._boxes.reads),
            writes=self._boxes.writes,
            sizes=layout.as_table(),
            **arguments,
        )


class _ByTiles(WeightGradient):
    def __init__(self, geometry: Convolution, blocking: Blocking, strides: tuple[Strides, ...], threads: int) -> None:
        self._tables = tiling.tables(geometry, blocking.schemes, strides[:-1], strides[-1])
        isa, tiles, groups = machine.target().isa, self._tables.tiles, geometry.groups
        super().__init__(geometry, blocking, tiles)
        space = dense_gradient.Workspace(blocking, isa)
        limit = max(min(2 * isa.block_bytes // (4 * space.per_tile), 96), 32)
        affordable = SHARED_CACHE_SHARES * isa.block_bytes // (4 * self.slice_floats)
        slices = min(ceil_div(tiles, limit), ceil_div(TASKS_PER_THREAD * threads, groups), max(affordable, 1))
        self.slices = slices - slices % threads if slices > threads else slices
        self._block_tiles = even_block(ceil_div(tiles, self.slices), limit)
        self._shares = even_shares(self.slices * groups, threads, blocking.output_blocks)
        self._scratch, self._tasks = space.floats(self._block_tiles), self.slices * groups * self._shares
        self._wants_more_tasks = self._tasks < threads and groups == 1

    def _accumulate(self, sources: Sequence[Source], **arguments: Any) -> None:
        blocking, specs = self.blocking, tuple(map(SourceSpec.of, sources))
        splits = (
            self._wants_more_tasks
            and blocking.input_blocks > 1
            and not any(each.channels % blocking.input_block for each in specs)
        )
        dense_gradient.accumulate(
            dense_gradient.Spec(blocking, specs, arguments["gradient"].dtype, splits),
            self._tasks * (blocking.input_blocks if splits else 1),
            self.work,
            self._scratch,
            sources=addresses(sources, self._tables.reads),
            block_tiles=self._block_tiles,
            shares=self._shares,
            writes=self._tables.writes,
            tiles=self._tables.tiles,
            **arguments,
        )
