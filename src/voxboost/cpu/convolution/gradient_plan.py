"""Turns a dense convolution's geometry into the cached launches of its weight gradient."""

import functools
from collections.abc import Sequence

import torch

from voxboost.core.arithmetic import ceil_div, even_block
from voxboost.core.fusion import Source
from voxboost.core.geometry import Convolution
from voxboost.cpu.convolution import costs, dense_gradient, tiling
from voxboost.cpu.convolution.partitions import (
    TASKS_PER_THREAD,
    Strides,
    blocking_of,
    output_shares,
)
from voxboost.cpu.sources import SourceSpec, addresses
from voxboost.jit import machine
from voxboost.jit.machine import SHARED_CACHE_SHARES
from voxboost.plan import buffers
from voxboost.plan.buffers import Buffer

_TILES_IF_KEPT = 12


@functools.lru_cache(512)
class WeightGradient:
    def __init__(
        self, geometry: Convolution, strides: tuple[Strides, ...], dtype: torch.dtype, winograd: bool, threads: int
    ) -> None:
        isa, groups = machine.host().isa, geometry.groups
        schemes = costs.choose(geometry, isa, winograd, dense_only=True).schemes(geometry)
        self.tables = tiling.tables(geometry, schemes, strides[:-1], strides[-1])
        self.blocking = blocking = blocking_of(geometry, schemes, 64, 64 if geometry.inputs < 128 else 32, dtype)
        space = dense_gradient.Workspace(blocking, isa)
        tiles, self.slice_floats = self.tables.tiles, groups * space.group_floats
        self.work = tiles * groups * blocking.points * geometry.inputs * ceil_div(geometry.outputs, isa.lanes)

        limit = max(min(2 * isa.block_bytes // (4 * space.per_tile), 96), 32)
        affordable = SHARED_CACHE_SHARES * isa.block_bytes // (4 * self.slice_floats)
        slices = min(ceil_div(tiles, limit), ceil_div(TASKS_PER_THREAD * threads, groups), max(affordable, 1))
        self.slices = slices - slices % threads if slices > threads else slices
        self.block_tiles = even_block(ceil_div(tiles, self.slices), _TILES_IF_KEPT if space.keeps_sums else limit)
        self.groups, self.shares = groups, output_shares(self.slices * groups, threads, blocking)
        self.scratch = space.floats(self.block_tiles)
        self.tasks = self.slices * groups * self.shares
        self.wants_more_tasks = self.tasks < threads and groups == 1 and not space.keeps_sums

    def __call__(self, sources: Sequence[Source], gradient: Buffer, result: Buffer, non_finite: Buffer) -> None:
        blocking, floats = self.blocking, self.slices * self.slice_floats
        partials = buffers.empty((floats,))
        specs = tuple(map(SourceSpec.of, sources))
        splits = (
            self.wants_more_tasks
            and blocking.input_blocks > 1
            and not any(each.channels % blocking.input_block for each in specs)
        )
        dense_gradient.accumulate(
            dense_gradient.Spec(blocking, specs, gradient.dtype, splits),
            self.tasks * (blocking.input_blocks if splits else 1),
            self.work,
            self.scratch,
            sources=addresses(sources, self.tables.reads),
            gradient=gradient,
            partials=partials,
            block_tiles=self.block_tiles,
            slices=self.slices,
            groups=self.groups,
            shares=self.shares,
            writes=self.tables.writes,
            tiles=self.tables.tiles,
        )
        dense_gradient.collect(
            blocking,
            self.groups * blocking.input_blocks * blocking.output_blocks,
            floats,
            partials=partials,
            slices=self.slices,
            slice_floats=self.slice_floats,
            weight=result,
            non_finite=non_finite,
        )
