"""The launches of the kernels that take a box of patches at a time."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch

from voxboost.core.arithmetic import ceil_div, round_up
from voxboost.core.fusion import Epilogue, Memory, Source
from voxboost.core.geometry import Convolution
from voxboost.cpu import strided
from voxboost.cpu.activation import EpilogueSpec, epilogue_arguments
from voxboost.cpu.convolution import boxes, packing, planewise, taps
from voxboost.cpu.convolution.costs import Choice
from voxboost.cpu.convolution.finishing import may_stream
from voxboost.cpu.convolution.line_products import LineProducts, PairProducts
from voxboost.cpu.convolution.partitions import PACKED_CHANNELS, Strides, blocking_of
from voxboost.cpu.convolution.patches import READ
from voxboost.cpu.convolution.tile_products import TileProducts
from voxboost.cpu.sources import SourceSpec, addresses
from voxboost.jit import machine, matrix_unit
from voxboost.plan import draft
from voxboost.plan.buffers import Buffer

_DIRECT_TILES, _TAPS_TILES = 256, 2048  # the most in a box, where a tile is one output high and wide

Ends = tuple[tuple[SourceSpec, ...], torch.dtype, EpilogueSpec]  # how a kernel reads and writes


class Boxed:
    """What they share: tables, sources, the epilogue and the sums of moments."""

    description: str

    def __init__(
        self, geometry: Convolution, packer: packing.Packer, cut: boxes.Boxes, scratch: dict[str, Any]
    ) -> None:
        self.prepared, self._boxes, self._groups, self._scratch = packer, cut, geometry.groups, boxes.total(scratch)
        self.weight_form: Hashable = packer.form
        weights = geometry.groups * packer.blocking.points * geometry.inputs
        self._work = cut.tiles * weights * ceil_div(geometry.outputs, machine.target().isa.lanes)

    def __call__(self, sources: Sequence[Source], weight: Buffer, y: Buffer, epilogue: Epilogue, flags: Memory) -> None:
        cut = self._boxes
        partial_moments = epilogue.moments and strided.zeros((cut.layout.patches, 2, y.shape[1]), torch.float64)
        with draft.noting(method=self.description):
            self._launch(
                (tuple(map(SourceSpec.of, sources)), y.dtype, EpilogueSpec.of(epilogue)),
                cut.layout.boxes * self._groups,
                self._work,
                self._scratch,
                sources=addresses(sources, cut.reads),
                weight=weight,
                group_floats=weight.numel() // self._groups,
                y=y,
                writes=cut.writes,
                sizes=cut.layout.as_table(),
                groups=self._groups,
                streams=may_stream(y),
                residual=epilogue.residual,
                moments=partial_moments,
                flags=flags,
                **epilogue_arguments(epilogue, y.shape[1]),
            )
        if partial_moments:
            each = cut.layout.patches // len(y)
            strided.add_rows(
                partial_moments, epilogue.moments, [range(n * each, (n + 1) * each) for n in range(len(y))]
            )

    def _launch(self, ends: Ends, *header: int, **arguments: Any) -> None:
        raise NotImplementedError


def _box_tiles(geometry: Convolution, choice: Choice, most: int, least: int, threads: int) -> int:
    """Fewer, where some threads would otherwise have no box."""
    return max(min(most, ceil_div(choice.tile_count(geometry) * geometry.groups, threads)), least)


class Planewise(Boxed):
    def __init__(
        self, geometry: Convolution, choice: Choice, strides: tuple[Strides, ...], dtype: torch.dtype, threads: int
    ) -> None:
        isa, in_pairs = machine.target().isa, choice.in_pairs
        self._kind: Any = TileProducts if choice.on_matrix_unit else PairProducts if in_pairs else LineProducts
        blocking = blocking_of(geometry, choice.schemes(geometry), *PACKED_CHANNELS, dtype, in_pairs)
        if choice.on_matrix_unit:  # which reads whole vectors of channels
            blocking = blocking._replace(input_block=round_up(blocking.input_block, isa.lanes))
            most, least = _DIRECT_TILES, 2 * matrix_unit.ROWS
        else:
            most, least = boxes.TILES, 2 * isa.tile_rows
        cut = boxes.cut(
            geometry, blocking, strides, _box_tiles(geometry, choice, most, least, threads), self._kind.width_unit
        )
        packer = packing.Packer(blocking, geometry.groups, 2 if in_pairs else None, choice.on_matrix_unit)
        super().__init__(
            geometry, packer, cut, planewise.scratch_sizes(blocking, self._kind(blocking, isa), cut.layout)
        )
        self.description = blocking.description + self._kind.remark

    def _launch(self, ends: Ends, *header: int, **arguments: Any) -> None:
        planewise.convolve(planewise.Spec(self.prepared.blocking, self._kind, *ends), *header, **arguments)


class Taps(Boxed):
    description = "direct"

    def __init__(
        self, geometry: Convolution, choice: Choice, strides: tuple[Strides, ...], dtype: torch.dtype, threads: int
    ) -> None:
        blocking = blocking_of(geometry, choice.schemes(geometry), geometry.inputs, geometry.outputs, dtype)
        tall, isa = taps.segment_tiles(blocking, machine.target().isa), machine.target().isa
        fitting = isa.level2_bytes // 8 // (4 * blocking.methods[0].inputs * boxes.pitches(blocking, isa)[READ])
        most = _box_tiles(geometry, choice, min(fitting, _TAPS_TILES), tall, threads)
        cut = boxes.cut(geometry, blocking, strides, most, tall, is_written=False)
        packer = packing.Packer(blocking, geometry.groups)
        super().__init__(geometry, packer, cut, taps.scratch_sizes(blocking, cut.layout))

    def _launch(self, ends: Ends, *header: int, **arguments: Any) -> None:
        taps.convolve(taps.Spec(self.prepared.blocking, self._boxes.width_step, *ends), *header, **arguments)
