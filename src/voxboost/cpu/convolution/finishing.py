"""What a dense convolution does to its results as it writes them."""

import functools
from collections.abc import Callable, Sequence

import torch

from voxboost.cpu.activation import EpilogueSpec
from voxboost.cpu.convolution.tiling import Grid, Tile
from voxboost.jit.builder import Builder
from voxboost.jit.values import Index, Pointer, Value

SPOILT, IN_RANGE = range(2)  # the flags that a launch reports
_LARGEST_FLOAT16 = 65504.0
_LEAST_PEAK = 2.0**-6  # below it, too many values would be subnormal

Finish = Callable[[Sequence[Value], Sequence[Value], Value, int], list[Value]]  # a row, its offsets, channel and lanes


class Finisher:
    """Applies the epilogue, sums the results' moments, and watches for values that are not finite.

    `moments` has a [2, channels] array for each block of tiles in each sample, at the sum of the two's numbers.
    """

    def __init__(
        self,
        k: Builder,
        spec: EpilogueSpec,
        epilogue: Callable[..., Value],
        channels: Index,
        residual: Pointer,
        moments: Pointer,
        is_direct: bool,
    ) -> None:
        self.spec, self.epilogue, self.channels, self.is_direct = spec, epilogue, channels, is_direct
        self.residual, self.moments = residual, moments.cast(torch.float64)
        self._poison = k.variable(k.vector(0.0))  # zero times every result: NaN once any is not finite
        self._k, self._peak = k, k.variable(k.vector(0.0))

    def report(self, flags: Pointer) -> None:
        """Sets `SPOILT` if a result cannot stand, and `IN_RANGE` if one is large enough for float16 to hold it well."""
        with self._k.when(self._poison.value.either_nan(0.0).any() | (self._peak.value > _LARGEST_FLOAT16).any()):
            flags[SPOILT] = 1
        with self._k.when((self._peak.value >= _LEAST_PEAK).any()):
            flags[IN_RANGE] = 1

    def of_tile(self, tile: Tile, grid: Grid, block: Value, first_channel: Index) -> Finish:
        origin = self.residual.cast(tile.origin.dtype) + first_channel + tile.sample * grid.batch_stride
        residual, moments = tile._replace(origin=origin), self.moments + (block + tile.sample) * 2 * self.channels

        def finish(row: Sequence[Value], offsets: Sequence[Value], channel: Value, lanes: int) -> list[Value]:
            if not self.is_direct:
                self._poison.value += sum(row[1:], row[0]) * 0.0
            addends = [voxel + channel if self.spec.has_residual else None for voxel in residual.at(offsets)]
            for addend in filter(None, addends):
                (addend + residual.ahead).prefetch(level=2)
            channel = channel + first_channel
            results = [self.epilogue(x, channel, lanes, addend) for x, addend in zip(row, addends, strict=True)]
            if self.spec.checks_range:
                self._peak.value = functools.reduce(Value.maximum, map(abs, results), self._peak.value)
            if self.spec.measures:
                self._measure(results, offsets, moments + channel, lanes)
            return results

        return finish

    def _measure(self, results: Sequence[Value], offsets: Sequence[Value], moments: Pointer, lanes: int) -> None:
        """In float64 throughout, so that a large mean costs no accuracy."""
        masks = [(offset >= 0).to("i32") for offset in offsets]
        wide = [
            (x.reinterpret("i32") & mask).reinterpret("float").to("double")
            for x, mask in zip(results, masks, strict=True)
        ]
        for cell, terms in ((moments, wide), (moments + self.channels, [x * x for x in wide])):
            cell.store(cell.load(lanes) + sum(terms[1:], terms[0]), lanes)
