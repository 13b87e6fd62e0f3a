"""Resamples logits and picks each voxel's label, without storing the resampled logits."""

import functools
import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from voxboost.core import devices
from voxboost.core.geometry import Samples
from voxboost.cuda import launching
from voxboost.cuda.launching import TritonLaunch, coordinates


@triton.jit
def _along_width(row, left, right, share, exists):
    first = tl.load(row + left, exists, 0.0).to(tl.float32)
    return first + (tl.load(row + right, exists, 0.0).to(tl.float32) - first) * share


@triton.jit
def _in_plane(plane, top, bottom, down, left, right, across, exists):
    first = _along_width(plane + top, left, right, across, exists)
    return first + (_along_width(plane + bottom, left, right, across, exists) - first) * down


@triton.jit
def _label(
    logits, labels, below, above, shares, total, H, W, OD, OH, OW,
    REGIONS: tl.constexpr, C: tl.constexpr, BLOCK_V: tl.constexpr, BLOCK_C: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    _sample, d, h, w, _channel, voxel, _exists = coordinates(total, OD, OH, OW, 1, BLOCK_V, 1, INDEX)
    h, w, lanes = OD + h, OD + OH + w, tl.arange(0, BLOCK_C)[None, :]
    front, back = tl.load(below + d).to(INDEX) * H * W * C, tl.load(above + d).to(INDEX) * H * W * C
    top, bottom = tl.load(below + h).to(INDEX) * W * C, tl.load(above + h).to(INDEX) * W * C
    left, right = tl.load(below + w).to(INDEX) * C, tl.load(above + w).to(INDEX) * C
    deep, down, across = tl.load(shares + d), tl.load(shares + h), tl.load(shares + w)
    best, chosen = tl.full((BLOCK_V, BLOCK_C), float("-inf"), tl.float32), tl.full((BLOCK_V, BLOCK_C), -1, tl.int32)
    for first in range(0, C, BLOCK_C):
        channel = first + lanes
        exists = (voxel < total) & (channel < C)
        near = _in_plane(logits + front + channel, top, bottom, down, left, right, across, exists)
        value = (
            near + (_in_plane(logits + back + channel, top, bottom, down, left, right, across, exists) - near) * deep
        )
        wins = exists & (value > (0.0 if REGIONS else best))
        best, chosen = tl.where(wins, value, best), tl.where(wins, channel, chosen)
    if REGIONS:
        label = tl.max(chosen, 1, keep_dims=True) + 1
    else:
        label = tl.min(tl.where(best == tl.max(best, 1, keep_dims=True), chosen, C), 1, keep_dims=True)
    tl.store(labels + voxel, label, voxel < total)


@functools.lru_cache(launching.PLANS)
def _plan(shape: Sequence[int], size: Sequence[int], regions: bool) -> TritonLaunch:
    (_, height, width, classes), voxels = shape, math.prod(size)
    numbers = dict(zip(("H", "W", "OD", "OH", "OW"), (height, width, *size), strict=True)) | launching.tile(classes)
    grid = launching.grid_over(voxels, classes)[:1]
    return TritonLaunch(_label, grid, max(math.prod(shape), voxels), total=voxels, REGIONS=regions, **numbers)


def label(logits: torch.Tensor, samples: Sequence[Samples], regions: bool) -> torch.Tensor:
    """Of dense [depth, height, width, classes]."""
    labels = logits.new_empty([len(axis.share) for axis in samples], dtype=torch.int32)
    below, above, shares = (devices.upload(torch.cat(column), logits.device) for column in zip(*samples, strict=True))
    _plan(logits.shape, labels.shape, regions)(logits, labels, below, above, shares)
    return labels
