"""The launches of a deep layer. `staged` has the kernels."""

from array import array
from collections.abc import Sequence

import torch

from voxboost.core.arithmetic import ceil_div, even_block
from voxboost.core.fusion import Epilogue, Memory, Source
from voxboost.core.geometry import Convolution
from voxboost.cpu import microkernel, strided
from voxboost.cpu.activation import EpilogueSpec, epilogue_arguments
from voxboost.cpu.convolution import staged, tiling
from voxboost.cpu.convolution.blocking import Blocking
from voxboost.cpu.convolution.costs import Choice
from voxboost.cpu.convolution.partitions import Strides, even_shares
from voxboost.cpu.sources import SourceSpec, addresses
from voxboost.jit import machine
from voxboost.plan import buffers, draft
from voxboost.plan.buffers import Buffer

# A small block of weights is quicker to transform, and a large one reads the products less often.
_BLOCKS, _BLOCKS_FOR_FEW_TILES = (128, 64, 32), (64, 32)
_CACHE_SHARES = 4  # that the spectra may take for each thread
_MOST_TILES, _LEAST_TILES = 192, 36  # in a run, which pays for transforming the weights


def _chunk(choice: Choice) -> int:
    return staged.PAIRED_BLOCK if choice.in_pairs else staged.CHUNK


def _input_block(inputs: int, choice: Choice) -> tuple[int, int]:
    """Its channels, and the floats that they take."""
    if choice.in_pairs:
        return staged.PAIRED_BLOCK, staged.PAIRED_PITCH
    block = next(size for size in (_BLOCKS_FOR_FEW_TILES if choice.has_few_tiles else _BLOCKS) if inputs % size == 0)
    return block, block


def suits(geometry: Convolution, choice: Choice, channels: Sequence[int]) -> bool:
    """`channels` are those of each source."""
    is_whole = not (geometry.outputs % staged.CHUNK or any(count % _chunk(choice) for count in channels))
    return max(choice.tiles) > 1 and geometry.groups == 1 and is_whole


class Staged:
    weight_form = None

    def __init__(
        self, geometry: Convolution, choice: Choice, strides: tuple[Strides, ...], dtype: torch.dtype, threads: int
    ) -> None:
        isa, schemes, inputs = machine.target().isa, choice.schemes(geometry), geometry.inputs
        self._in_pairs, self._chunk = choice.in_pairs, _chunk(choice)
        (block, pitch), panel = _input_block(inputs, choice), microkernel.panel_width(isa)
        self._blocking = blocking = Blocking(schemes, block, panel, block, panel, dtype)
        self._tables = tiling.tables(geometry, schemes, strides[:-1], strides[-1])
        tiles, panels = self._tables.tiles, geometry.outputs // panel
        tile_bytes = 4 * blocking.points * inputs // block * pitch
        fitting = min(threads, panels) * _CACHE_SHARES * isa.block_bytes // tile_bytes
        run = min(even_block(tiles, min(max(fitting, _LEAST_TILES), _MOST_TILES), isa.tile_rows), tiles)
        self._runs = min(ceil_div(threads, panels), ceil_div(tiles, run))  # side by side
        rows = microkernel.covered_rows(isa, panel, run)
        self._sizes = staged.Sizes(0, self._runs * run, run, rows, inputs, geometry.outputs, block, pitch)
        self._shares = even_shares(self._runs * panels, threads, blocking.methods[0].points)

    def prepared(self, weight: Buffer) -> Buffer:
        return weight

    def __call__(self, sources: Sequence[Source], weight: Buffer, y: Buffer, epilogue: Epilogue, flags: Memory) -> None:
        (tiles, _, writes), whole, blocking = self._tables, self._sizes, self._blocking
        spectra = buffers.empty((whole.spectra(blocking.points, self._runs, 0),))
        products = buffers.empty((whole.products(blocking.points, blocking.outputs, self._runs, 0),))
        moments = epilogue.moments and strided.zeros((tiles + len(y) - 1, 2, y.shape[1]), torch.float64)
        finishing = epilogue_arguments(epilogue, y.shape[1])
        with draft.noting(method=blocking.description + ", 16-bit" * self._in_pairs):
            for first in range(0, tiles, whole.tiles):
                sizes = whole._replace(first=first, tiles=min(whole.tiles, tiles - first))
                self._gather(sources, spectra, sizes)
                self._multiply(weight, spectra, products, sizes)
                staged.scatter(
                    staged.Ending(blocking.schemes, y.dtype, EpilogueSpec.of(epilogue)),
                    sizes.tiles,
                    sizes.tiles * blocking.points * sizes.outputs,
                    staged.tile_floats(blocking.schemes, staged.CHUNK),
                    products=products,
                    y=y,
                    writes=writes,
                    sizes=array("q", sizes),
                    residual=epilogue.residual,
                    moments=moments,
                    flags=flags,
                    **finishing,
                )
        if moments:
            each = tiles // len(y)
            rows = [range(n + n * each, n + (n + 1) * each) for n in range(len(y))]
            strided.add_rows(moments, epilogue.moments, rows)

    def _gather(self, sources: Sequence[Source], spectra: Buffer, sizes: staged.Sizes) -> None:
        schemes, gathered = self._blocking.schemes, 0
        for source, table in zip(sources, self._tables.reads, strict=True):
            channels = source.volume.shape[1]
            staged.gather(
                staged.Beginning(schemes, SourceSpec.of(source)._replace(channels=self._chunk), self._in_pairs),
                sizes.tiles,
                sizes.tiles * self._blocking.points * channels,
                staged.tile_floats(schemes, self._chunk),
                source=addresses([source], [table]),
                channels=channels,
                first_channel=gathered,
                spectra=spectra,
                sizes=array("q", sizes),
            )
            gathered += channels

    def _multiply(self, weight: Buffer, spectra: Buffer, products: Buffer, sizes: staged.Sizes) -> None:
        isa, blocking = machine.target().isa, self._blocking
        staged.multiply(
            (blocking, self._in_pairs),
            ceil_div(sizes.tiles, sizes.run_tiles) * sizes.outputs // blocking.outputs * self._shares,
            sizes.tiles * blocking.points * sizes.inputs * sizes.outputs // isa.lanes,
            sum(staged.weight_parts(blocking, isa).values()),
            weight=weight,
            spectra=spectra,
            products=products,
            sizes=array("q", sizes),
            shares=self._shares,
        )
