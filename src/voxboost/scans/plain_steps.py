"""What is done to a scan for a model that comes without plans, whole or a box at a time."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy
import torch

from voxboost.blocks.statistics import Survey
from voxboost.blocks.volumes import Framing, Resized, Scaled, Scaling, Turned, Volume
from voxboost.scans import recipes
from voxboost.scans.expectations import NORMALISATIONS, Expectation
from voxboost.scans.recipes import Prepared
from voxboost.scans.scan import Grid, Scan
from voxboost.windows import resizing
from voxboost.windows.labelling import Placement


def plain_expectation(
    spacing: Sequence[float] | None, normalisation: str | None, window: Sequence[float] | None
) -> Expectation:
    """What `PlainSteps` do, in words."""
    steps = [f"Window: values are clipped to {window[0]:g} and {window[1]:g}, which become 0 and 1."] if window else []
    if normalisation:
        steps.append(f"Normalisation of each channel: {NORMALISATIONS[normalisation]}.")
    return Expectation(spacing=spacing, steps=steps)


class PlainSteps(NamedTuple):
    rank: int  # of the network
    axes: str | None  # in which it takes a scan, if the user has said
    spacing: Sequence[float] | None
    window: Sequence[float] | None
    normalisation: str

    def _order(self, usual: str) -> tuple[int, ...]:
        """Of the axes [k, j, i]. A 2D network always gets the slices."""
        if self.rank == 2:
            return (0, 2, 1) if self.axes == "xyz" else (0, 1, 2)
        return (2, 1, 0) if (self.axes or usual) == "xyz" else (0, 1, 2)

    def _size(self, grid: Grid, order: Sequence[int], channels: int, most_voxels: int) -> list[int]:
        recipes.check_resampling(grid.spacing, self.spacing or grid.spacing)
        size = recipes.resampled_size(grid.size, grid.spacing, self.spacing or grid.spacing)
        recipes.check_resampled([*size, channels], grid.spacing, most_voxels)
        return [size[2 - axis] for axis in order]

    def _windowing(self) -> Scaling | None:
        return Scaling(None, self.window[0], self.window[1] - self.window[0], (0, 1)) if self.window else None

    def prepare(self, scan: Scan, orientation: str, most_voxels: int) -> Prepared:
        """By default the model sees [channels, i, j, k], as nibabel and MONAI give it."""
        turn, order = scan.grid.turning(orientation), self._order("xyz")

        def view(array: numpy.ndarray) -> numpy.ndarray:
            return numpy.moveaxis(turn(array), [axis - 3 for axis in order], [-3, -2, -1])

        size = self._size(scan.grid.turned(orientation), order, len(scan.voxels), most_voxels)
        volume = recipes.as_tensor(view(scan.voxels))
        if self.spacing:
            volume = torch.stack([resizing.resize(channel, size, order=1) for channel in volume])
        if windowing := self._windowing():
            windowing.apply(volume)
        for channel in volume:
            if self.normalisation == "minmax":
                channel.sub_(channel.min()).div_(channel.max().clamp_min(1e-8))
            elif self.normalisation != "none":
                recipes.standardise(channel, channel != 0 if self.normalisation == "zscore-nonzero" else None)
        return Prepared(volume, Placement(scan.voxels.shape[1:], view))

    def frame(self, scan: Volume, grid: Grid, survey: Survey) -> Framing:
        """Zarr, HDF5 and MRC come as their own libraries give them. A TIFF stack comes as it does when read whole."""
        order, channels = self._order("xyz" if grid.stored_axes else "zyx"), scan.shape[0]
        turned, size = Turned.of(scan, order), self._size(grid, order, channels, recipes.most_resampled(scan))
        volume: Volume = turned
        if size != list(turned.shape[1:]):
            volume = Resized(volume, resizing.Resizing(turned.shape[1:], size, order=1))
        if windowing := self._windowing():
            volume = Scaled(volume, [windowing] * channels)
        if self.normalisation == "minmax":
            volume = Scaled(volume, list(map(survey(volume, 0).stretching, range(channels))))
        elif self.normalisation != "none":
            summary, skips_zeros = survey(volume, 0), self.normalisation == "zscore-nonzero"
            volume = Scaled(volume, [summary.standardising(channel, skips_zeros) for channel in range(channels)])
        return Framing(volume, scan.shape[1:], order, turned.crop)
