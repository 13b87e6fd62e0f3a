"""What a dense convolution does to its results as it writes them."""

import contextlib
import functools
from collections.abc import Callable, Sequence

import torch

from voxboost.core.arithmetic import round_up
from voxboost.cpu.activation import EpilogueSpec
from voxboost.cpu.microkernel import LINE_FLOATS, Matrix
from voxboost.jit.builder import Builder
from voxboost.jit.machine import CACHE_LINE
from voxboost.jit.values import Index, Pointer, Value
from voxboost.plan.buffers import Buffer

SPOILT, IN_RANGE = range(2)  # the flags that a launch reports
_LARGEST_FLOAT16 = 65504.0
_LEAST_PEAK = 2.0**-6  # below it, too many values would be subnormal
LEAST_STREAMED_BYTES = 12 << 20

Writer = Callable[[Sequence[Value], Value, int], None]  # takes some voxels' sums, their channel and lanes


def may_stream(y: Buffer) -> bool:
    """Whether it is too large to stay in cache, and its voxels lie a whole number of cache lines apart."""
    are_aligned = not any(y.strides[axis] * y.dtype.itemsize % CACHE_LINE for axis in (0, 2, 3, 4))
    return are_aligned and y.nbytes >= LEAST_STREAMED_BYTES


class Finisher:
    """Applies the epilogue, and watches for results that cannot stand. `moments` is a list of [2, channels] arrays."""

    def __init__(
        self,
        k: Builder,
        spec: EpilogueSpec,
        epilogue: Callable[..., Value],
        channels: Index,
        residual: Pointer,
        moments: Pointer,
        streams: Value,
        is_direct: bool,
    ) -> None:
        """If it `streams`, voxels lie whole cache lines apart, and are written without being fetched first."""
        self.spec, self.epilogue, self.channels, self.is_direct = spec, epilogue, channels, is_direct
        self.residual, self.moments, self.streams = residual, moments.cast(torch.float64), ~streams.equals(0)
        self._poison = k.variable(k.vector(0.0))  # zero times every result: NaN once any is not finite
        self.k, self._peak = k, k.variable(k.vector(0.0))

    def report(self, flags: Pointer) -> None:
        """Sets `SPOILT` if a result cannot stand, and `IN_RANGE` if one is large enough for float16 to hold it well."""
        with self.k.when(self._poison.value.either_nan(0.0).any() | (self._peak.value > _LARGEST_FLOAT16).any()):
            flags[SPOILT] = 1
        with self.k.when((self._peak.value >= _LEAST_PEAK).any()):
            flags[IN_RANGE] = 1
        if self.k.isa.streams_results:
            self.k.assembly("sfence")  # streamed results are not ordered with other stores

    def __call__(
        self, row: Sequence[Value], inside: Sequence[Value], addends: Sequence[Pointer], channel: Value, lanes: int
    ) -> list[Value]:
        """The results for some voxels' sums. `addends` are their places in the residual."""
        if not self.is_direct:
            self._poison.value += sum(row[1:], row[0]) * 0.0
        results = [
            self.epilogue(x, channel, lanes, addend if self.spec.has_residual else None)
            for x, addend in zip(row, addends, strict=True)
        ]
        if self.spec.checks_range:
            # Past a row's end, a direct kernel sums whatever its scratch holds.
            counted = map(_kept, results, inside) if self.is_direct else results
            self._peak.value = functools.reduce(Value.maximum, map(abs, counted), self._peak.value)
        return results


class Results:
    """Finishes the results of a run of channels, writes them, and adds them to the moments."""

    def __init__(self, finisher: Finisher, y: Pointer, first: Index, channels: int, scratch: Pointer) -> None:
        k = self._k = finisher.k
        self._finisher, self._first, self.channels = finisher, first, channels
        self._y, self._residual = y + first, finisher.residual.cast(y.dtype) + first
        self._may_stream = k.isa.streams_results and channels * y.itemsize % CACHE_LINE == 0
        self._streams = finisher.streams & (self._y.address() % CACHE_LINE).equals(0)
        self._discarded, self._zeros = scratch, scratch + round_up(channels, LINE_FLOATS)
        for channel in k.range(0, channels if finisher.spec.has_residual else 0, k.lanes):
            (self._zeros + channel).store(0.0)

    @staticmethod
    def floats(channels: int) -> int:
        return 2 * round_up(channels, LINE_FLOATS)

    def writer(self, start: Value, offsets: Sequence[Value], row: Value, ahead: Index | None = None) -> Writer:
        """For the voxels at these offsets from `start`, but for those whose offset is negative.

        They count in the array of moments whose number is `row`. What lies `ahead` of each is prefetched.
        """
        k, inside, channels = self._k, [offset >= 0 for offset in offsets], self._finisher.channels
        moments = Matrix(self._finisher.moments + row * 2 * channels + self._first, channels)
        voxels, addends = (
            [(volume + start + offset).where(offset >= 0, outside.cast(volume.dtype)) for offset in offsets]
            for volume, outside in ((self._y, self._discarded), (self._residual, self._zeros))
        )

        def prefetch(cells: Sequence[Pointer]) -> None:
            for cell in cells:
                if ahead is not None:
                    (cell + ahead).prefetch(level=2)  # in the first cache, rows would compete for the same few sets

        def write(sums: Sequence[Value], channel: Value, lanes: int) -> None:
            cells, residuals = ([voxel + channel for voxel in each] for each in (voxels, addends))
            prefetch(residuals if self._finisher.spec.has_residual else ())
            results = self._finisher(sums, inside, residuals, channel + self._first, lanes)
            if self._finisher.spec.measures:
                _measure(list(map(_kept, results, inside)), moments.after(0, channel), lanes)
            if self._may_stream:
                with k.when(self._streams):
                    for cell, result in zip(cells, results, strict=True):
                        cell.stream(result)
            with k.when(~self._streams) if self._may_stream else contextlib.nullcontext():
                for cell, result in zip(cells, results, strict=True):
                    cell.store(result, lanes)
                prefetch(cells)

        return write


def _measure(results: Sequence[Value], moments: Matrix, lanes: int) -> None:
    first, *others = (x.to("double") for x in results)
    for row, term in enumerate((sum(others, first), sum((x * x for x in others), first * first))):
        moments.at(row, 0).store(moments.at(row, 0).load(lanes) + term, lanes)


def _kept(x: Value, condition: Value) -> Value:
    """`x` or zero, without the branch that a choice would be."""
    return (x.reinterpret("i32") & condition.to("i32")).reinterpret("float")
