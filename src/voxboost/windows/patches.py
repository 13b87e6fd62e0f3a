"""Cuts the network's input out of a volume."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy
import torch

from voxboost.core import devices
from voxboost.windows.tiling import Tiling


class Voxels(Protocol):
    """A tensor [channels, D, H, W], or something that reads a box of one as it is asked for."""

    @property
    def shape(self) -> Sequence[int]: ...

    def __getitem__(self, box: Any, /) -> torch.Tensor: ...


def overlap(corner: Sequence[int], patch: Sequence[int], size: Sequence[int]) -> tuple[tuple[slice, ...], ...]:
    """What a window shares with the volume, counted in the window and in the volume."""
    target = tuple(slice(max(at, 0), min(at + side, end)) for at, side, end in zip(corner, patch, size, strict=True))
    return tuple(slice(part.start - at, part.stop - at) for part, at in zip(target, corner, strict=True)), target


def cut(volume: Voxels, corner: Sequence[int], tiling: Tiling) -> torch.Tensor:
    """A new float32 patch, for the window whose result starts at this corner."""
    if any(tiling.margin):
        return _with_margin(volume, corner, tiling)
    inside, target = overlap(corner, tiling.weights.shape, volume.shape[1:])
    voxels = volume[(slice(None), *target)]
    patch = voxels.new_full((len(voxels), *tiling.weights.shape), tiling.fill, dtype=torch.float32)
    patch[(slice(None), *inside)] = voxels
    return patch


def _with_margin(volume: Voxels, corner: Sequence[int], tiling: Tiling) -> torch.Tensor:
    """Beyond its faces the volume is mirrored, since a network with valid padding has never seen an edge."""
    sides = zip(corner, tiling.weights.shape, tiling.margin, volume.shape[1:], strict=True)
    places = [_mirrored(numpy.arange(at - margin, at + side + margin), length) for at, side, margin, length in sides]
    patch = volume[(slice(None), *(slice(int(each.min()), int(each.max()) + 1) for each in places))]
    patch = patch.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
    for axis, each in enumerate(places, 1):
        if (numpy.diff(each) != 1).any():
            patch = patch.index_select(axis, devices.upload(torch.from_numpy(each - each.min()), patch.device))
    return patch


def _mirrored(places: numpy.ndarray, length: int) -> numpy.ndarray:
    period = max(2 * (length - 1), 1)
    return numpy.minimum(places % period, -places % period)
