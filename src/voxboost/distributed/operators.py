"""Convolution, max pooling and resampling on a region of a shard."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F

from voxboost.core.fusion import Epilogue, Source
from voxboost.core.geometry import Axis, Convolution
from voxboost.cpu import convolution as kernels
from voxboost.cpu import resampling as resampling_kernels
from voxboost.distributed.halos import Region
from voxboost.distributed.windowed import Windowed, has_kernels
from voxboost.ops import conversions, max_pooling, resampling_weights, sums


class _Sliding(NamedTuple):
    axis: Axis
    transposed: bool = False
    pads_with_voxels: bool = False

    @property
    def input(self) -> int:
        return self.axis.input

    @property
    def output(self) -> int:
        return self.axis.output

    def positions(self, outputs: range) -> range:
        return (self.axis.span if self.pads_with_voxels else self.axis.reads)(outputs, self.transposed)

    def on_block(self, positions: Sequence[int], outputs: range) -> Axis:
        return self.axis.part(positions, outputs, self.transposed)


def _window(x: torch.Tensor, starts: Sequence[int], lengths: Sequence[int], fill: float = 0.0) -> torch.Tensor:
    """A box that may reach outside `x`."""
    amounts: list[int] = []
    for dimension, (start, length) in enumerate(zip(starts, lengths, strict=True), 2):
        first, stop = (min(max(end, 0), x.shape[dimension]) for end in (start, start + length))
        x, before = x.narrow(dimension, first, stop - first), min(max(-start, 0), length)
        amounts = [before, length - before - (stop - first), *amounts]
    return F.pad(x, amounts, value=fill) if any(amounts) else x


def _read_by(block: torch.Tensor, axes: Sequence[Axis], fill: float) -> torch.Tensor:
    lengths = [(axis.output - 1) * axis.stride + (axis.kernel - 1) * axis.dilation + 1 for axis in axes]
    return _window(block, [-axis.padding for axis in axes], lengths, fill)


class Convolve(Windowed):
    def __init__(self, geometry: Convolution, winograd: bool) -> None:
        self._geometry, self._winograd, self.mode = geometry, winograd, geometry.padding_mode
        self.reaches = self._sliding = tuple(
            _Sliding(axis, geometry.transposed, self.mode != "zeros") for axis in geometry.axes
        )

    def channels(self, x: torch.Tensor) -> int:
        return self._geometry.output_shape[1]

    def _on(self, block: torch.Tensor, region: Region) -> Convolution:
        axes = tuple(map(_Sliding.on_block, self._sliding, region.positions, region.outputs))
        return self._geometry._replace(batch=len(block), axes=axes, padding_mode="zeros")

    def define(
        self, block: torch.Tensor, region: Region, weight: torch.Tensor | None, bias: torch.Tensor | None
    ) -> torch.Tensor:
        assert weight is not None
        geometry = self._on(block, region)
        _, outputs, _, stride, padding, dilation = zip(*geometry.axes, strict=True)
        if not geometry.transposed:
            return F.conv3d(_read_by(block, geometry.axes, 0.0), weight, bias, stride, 0, dilation, geometry.groups)
        y = _window(F.conv_transpose3d(block, weight, None, stride, 0, 0, geometry.groups, dilation), padding, outputs)
        return y if bias is None else y + bias[:, None, None, None]

    def forward(
        self,
        block: torch.Tensor,
        region: Region,
        weight: torch.Tensor | None,
        bias: torch.Tensor | None,
        out: torch.Tensor,
    ) -> None:
        if weight is None or not has_kernels(block):
            return super().forward(block, region, weight, bias, out)
        kernels.convolve(
            [Source(block)], weight, self._on(block, region), Epilogue(shift=bias), out.dtype, self._winograd, out=out
        )

    def backward(
        self,
        block: torch.Tensor,
        region: Region,
        weight: torch.Tensor | None,
        bias: torch.Tensor | None,
        gradient: torch.Tensor,
        wanted: Sequence[bool],
    ) -> Sequence[torch.Tensor | None]:
        if weight is None or not has_kernels(block):
            return super().backward(block, region, weight, bias, gradient, wanted)
        geometry, how = self._on(block, region), (block.dtype, self._winograd and kernels.is_learned(weight))
        gradient = conversions.gradient_as(gradient, channels_first=False)
        return (
            kernels.convolve([Source(gradient)], weight, geometry.adjoint(), Epilogue(), *how) if wanted[0] else None,
            kernels.weight_gradient([Source(block)], gradient, geometry, *how) if wanted[1] else None,
            sums.voxel_sums(gradient).sum(0).to(block.dtype) if wanted[2] else None,
        )


class MaxPool(Windowed):
    def __init__(self, axes: Sequence[Axis]) -> None:
        self.reaches = self._sliding = tuple(map(_Sliding, axes))

    def define(
        self, block: torch.Tensor, region: Region, weight: torch.Tensor | None, bias: torch.Tensor | None
    ) -> torch.Tensor:
        axes = list(map(_Sliding.on_block, self._sliding, region.positions, region.outputs))
        _, _, kernel, stride, _, dilation = zip(*axes, strict=True)
        block = _read_by(block, axes, -math.inf)
        return max_pooling.max_pool3d(block, kernel, stride, 0, dilation)


@dataclass(frozen=True)
class _Weighted:
    input: int
    rows: tuple[tuple[tuple[int, float], ...], ...]

    @property
    def output(self) -> int:
        return len(self.rows)

    def positions(self, outputs: range) -> Sequence[int]:
        read = sorted({position for output in outputs for position, _ in self.rows[output]})
        return read or [min(outputs[0], self.input - 1)]

    def on_block(self, positions: Sequence[int], outputs: range) -> resampling_kernels.Weights:
        places = {position: place for place, position in enumerate(positions)}
        return [[(places[position], weight) for position, weight in self.rows[output]] for output in outputs]


class Resample(Windowed):
    """Any separable weighted sum: average pooling, interpolation and padding."""

    needs_input = False

    def __init__(self, size: Sequence[int], by_axis: Sequence[resampling_kernels.Weights]) -> None:
        self.reaches = self._weighted = tuple(
            _Weighted(length, tuple(map(tuple, rows))) for length, rows in zip(size, by_axis, strict=True)
        )

    def _weights(self, region: Region) -> list[resampling_kernels.Weights]:
        return list(map(_Weighted.on_block, self._weighted, region.positions, region.outputs))

    def forward(
        self,
        block: torch.Tensor,
        region: Region,
        weight: torch.Tensor | None,
        bias: torch.Tensor | None,
        out: torch.Tensor,
    ) -> None:
        out.copy_(_weighted_sums(block, self._weights(region)))

    def backward(
        self,
        block: torch.Tensor,
        region: Region,
        weight: torch.Tensor | None,
        bias: torch.Tensor | None,
        gradient: torch.Tensor,
        wanted: Sequence[bool],
    ) -> Sequence[torch.Tensor | None]:
        return (
            _weighted_sums(gradient, list(map(resampling_weights.transposed, self._weights(region), block.shape[2:]))),
            None,
            None,
        )


def _weighted_sums(x: torch.Tensor, by_axis: Sequence[resampling_kernels.Weights]) -> torch.Tensor:
    if has_kernels(x):
        return resampling_kernels.resample(x, resampling_kernels.Matrices.of(by_axis), x.dtype)
    for dimension, rows in enumerate(by_axis, 2):
        total = x.new_zeros(*x.shape[:dimension], len(rows), *x.shape[dimension + 1 :])
        for term in range(max(map(len, rows))):
            outputs, positions, weights = zip(
                *((i, *row[term]) for i, row in enumerate(rows) if len(row) > term), strict=True
            )
            picked = x.index_select(dimension, torch.tensor(positions, device=x.device))
            total.index_add_(
                dimension,
                torch.tensor(outputs, device=x.device),
                picked * x.new_tensor(weights).view(-1, *[1] * (4 - dimension)),
            )
        x = total
    return x
