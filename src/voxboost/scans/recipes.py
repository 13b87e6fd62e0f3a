"""What a model needs done to a scan before and after, and the recipe for a model that comes without plans."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy
import torch
from torch import nn

from voxboost.scans.formats import Scan, check_size
from voxboost.windows import resizing
from voxboost.windows.labelling import Placement


class Prepared(NamedTuple):
    volume: torch.Tensor  # as the network takes it
    placement: Placement


@dataclass
class Recipe:
    models: Sequence[nn.Module]
    patch: Sequence[int]
    prepare: Callable[[Scan, int], Prepared]  # also given the most voxels that it may make
    channels: int | None = None
    mirror: Sequence[int] = ()
    regions: Sequence[int] | None = None
    names: Mapping[int, str] = field(default_factory=dict)
    postprocess: Callable[[numpy.ndarray], numpy.ndarray] = lambda labels: labels
    assumed_orientation: str | None = None  # scans are turned to it, though nothing says that the model wants it


def as_tensor(view: numpy.ndarray) -> torch.Tensor:
    return torch.from_numpy(view.copy(order="C"))


def resampled_size(size: Sequence[int], spacing: Sequence[float], target: Sequence[float]) -> list[int]:
    return [max(round(old / new * length), 1) for length, old, new in zip(size, spacing, target, strict=True)]


def check_resampled(size: Sequence[int], spacing: Sequence[float], most_voxels: int) -> None:
    millimetres = "×".join(f"{each:g}" for each in spacing)
    check_size(f"its voxels of {millimetres} mm", size, most_voxels, "resampling them would make")


def standardise(values: torch.Tensor, mask: torch.Tensor | None = None) -> None:
    """In place, to mean 0 and deviation 1. Voxels outside the mask neither count nor change."""
    chosen = values if mask is None else values[mask]
    if chosen.numel():
        deviation, mean = torch.std_mean(chosen, correction=0)
        chosen.sub_(mean).div_(deviation.clamp_min(1e-8))
        if mask is not None:
            values[mask] = chosen


def prepare_plainly(
    scan: Scan, most_voxels: int, orientation: str | None, spacing: Sequence[float] | None, normalisation: str
) -> Prepared:
    """The model sees [channels, i, j, k], as nibabel and MONAI give it."""
    turn, grid = scan.grid.turning(orientation), scan.grid.turned(orientation)

    def view(array: numpy.ndarray) -> numpy.ndarray:
        return turn(array).swapaxes(-1, -3)

    size = resampled_size(grid.size, grid.spacing, spacing or grid.spacing)
    check_resampled([*size, len(scan.voxels)], grid.spacing, most_voxels)
    volume = as_tensor(view(scan.voxels))
    if spacing:
        volume = torch.stack([resizing.resize(channel, size, order=1) for channel in volume])
    for channel in volume:
        if normalisation == "minmax":
            channel.sub_(channel.min()).div_(channel.max().clamp_min(1e-8))
        elif normalisation != "none":
            standardise(channel, channel != 0 if normalisation == "zscore-nonzero" else None)
    return Prepared(volume, Placement(scan.voxels.shape[1:], view))
