"""Separable weighted sums of voxels: average pooling, upsampling, and the gradients of both."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from voxboost.cuda import launching
from voxboost.cuda.launching import TritonLaunch, Volume, coordinates


class Tables(NamedTuple):
    """The three axes' outputs one after another, each with its inputs and their weights. Unused places hold -1."""

    size: tuple[int, ...]
    terms: tuple[int, ...]  # the most that an output has, along each axis
    positions: torch.Tensor
    weights: torch.Tensor

    @classmethod
    def of(cls, by_axis: Sequence[Sequence[Sequence[tuple[int, float]]]], device: torch.device) -> "Tables":
        terms = tuple(max(map(len, rows)) for rows in by_axis)
        padded = [[*row, *[(-1, 0.0)] * (max(terms) - len(row))] for rows in by_axis for row in rows]
        positions, weights = torch.tensor(padded, dtype=torch.float64, device="cpu").unbind(2)
        return cls(
            tuple(map(len, by_axis)),
            terms,
            positions.int().contiguous().to(device),
            weights.float().contiguous().to(device),
        )


@triton.jit
def _resample(
    x, y, positions, weights, pitch, total, D, H, W, OD, OH, OW, ND, NH, NW,
    C: tl.constexpr, BLOCK_V: tl.constexpr, BLOCK_C: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    sample, d, h, w, channel, offsets, exists = coordinates(total, OD, OH, OW, C, BLOCK_V, BLOCK_C, INDEX)
    d, h, w = d * pitch, (OD + h) * pitch, (OD + OH + w) * pitch
    result = tl.zeros((BLOCK_V, BLOCK_C), tl.float32)
    for a in range(ND):
        i, in_plane = tl.load(positions + d + a), tl.zeros((BLOCK_V, BLOCK_C), tl.float32)  # keeps long sums accurate
        for b in range(NH):
            j, row_weight = tl.load(positions + h + b), tl.load(weights + h + b)
            for c in range(NW):
                k = tl.load(positions + w + c)
                inside = exists & ((i >= 0) & (j >= 0) & (k >= 0))
                value = tl.load(x + (((sample * D + i) * H + j) * W + k) * C + channel, inside, 0.0).to(tl.float32)
                in_plane += value * (row_weight * tl.load(weights + w + c))
        result += in_plane * tl.load(weights + d + a)
    tl.store(y + offsets, result, exists)


@functools.lru_cache(launching.PLANS)
def _plan(shape: Sequence[int], size: Sequence[int], terms: Sequence[int]) -> tuple[Volume, TritonLaunch]:
    result, channels = Volume.of((*shape[:2], *size)), shape[1]
    names = "D", "H", "W", "OD", "OH", "OW", "ND", "NH", "NW"
    numbers = dict(zip(names, (*shape[2:], *size, *terms), strict=True)) | launching.tile(channels)
    grid, elements = launching.grid_over(result.voxels, channels), max(result.elements, Volume.of(shape).elements)
    return result, TritonLaunch(_resample, grid, elements, pitch=max(terms), total=result.voxels, **numbers)


def resample(x: torch.Tensor, tables: Tables, dtype: torch.dtype) -> torch.Tensor:
    result, launch = _plan(x.shape, tables.size, tables.terms)
    y = result.beside(x, dtype)
    launch(x, y, tables.positions, tables.weights)
    return y
