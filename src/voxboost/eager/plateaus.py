"""Looks at a tensor's values for signs of ties. Where there are none, Winograd's method can stay."""

import torch

_NOISE = 2e-5  # as a share of the largest value; Winograd's errors usually stay under it
_WIDER = 50  # times that, within which gaps are counted to see how many come by chance
_LEAST_TIES = 4
_FEW_CHANNELS = 16


def has_flat_region(x: torch.Tensor) -> bool:
    """Whether some voxel of a batch equals its next neighbour along every axis, in all of its channels.

    A region that can give ties is several voxels wide, so every other voxel will do. Most inputs fail in one channel.
    """
    return all(_has_flat_voxel(x[:, :channels]) for channels in sorted({1, min(_FEW_CHANNELS, x.shape[1]), x.shape[1]}))


def _has_flat_voxel(x: torch.Tensor) -> bool:
    axes = [axis for axis in range(2, x.dim()) if x.shape[axis] > 1]

    def neighbours(along: int | None) -> torch.Tensor:
        index = [slice(None)] * x.dim()
        for axis in axes:
            index[axis] = slice(1, None, 2) if axis == along else slice(0, -1, 2)
        return x[tuple(index)]

    matches = [(neighbours(None) == neighbours(axis)).all(1) for axis in axes]
    return bool(matches) and bool(torch.stack(matches).all(0).any())


def has_plateau(x: torch.Tensor, dim: int | None, at_top: bool) -> bool:
    """Whether several values along `dim` are nearly equal to the extreme one. At a heat map's peak they are not."""
    values, axis = (x.flatten(), 0) if dim is None else (x, dim)
    gaps = values.amax(axis, keepdim=True) - values if at_top else values - values.amin(axis, keepdim=True)
    return bool(((gaps <= _NOISE * _WIDER * _scale(values)).sum(axis) >= _LEAST_TIES).any())


def has_broken_ties(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether far more pairs differ by mere noise than chance would explain."""
    gaps, noise = (first - second).abs(), _NOISE * _scale(first)
    equal, near, wider = (int((gaps <= limit).sum()) for limit in (0, noise, noise * _WIDER))
    by_chance = (wider - near) / (_WIDER - 1)
    return near - equal >= _LEAST_TIES + 3 * by_chance


def would_magnify_noise(divisor: torch.Tensor) -> bool:
    return bool((divisor.abs() <= _NOISE * _WIDER).any())


def _scale(x: torch.Tensor) -> float:
    return float(x.nan_to_num(0, 0, 0).abs().max())
