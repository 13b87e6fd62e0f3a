"""Traces where the pre-processing takes each voxel, so that its inverse can be one streaming resampling."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy
from monai import transforms
from monai.data import MetaTensor

from voxboost.integrations.bundles.steps import stock_name

_MOVE_WHOLE_VOXELS = (
    *("Orientationd", "Flipd", "CropForegroundd", "CenterSpatialCropd", "SpatialCropd"),
    *("SpatialPadd", "DivisiblePadd", "BorderPadd", "ResizeWithPadOrCropd"),
)
KNOWN_STEPS = ("NormalizeIntensityd", "Spacingd", *_MOVE_WHOLE_VOXELS)  # among those that have an inverse
_ASKEW = 1e-3  # voxels by which a resampling may stray from the axes
_ROUNDING = 1e-6  # voxels, and far more than MONAI's float64 can be off


class Place(NamedTuple):
    affine: numpy.ndarray
    size: tuple[int, ...]

    @classmethod
    def of(cls, image: Any) -> "Place | None":
        is_volume = isinstance(image, MetaTensor) and image.dim() >= 3 and image.affine.shape == (4, 4)
        return cls(image.affine.numpy().copy(), tuple(image.shape[-3:])) if is_volume else None


class Move(NamedTuple):
    step: Any
    before: Place | None
    after: Place | None

    @property
    def is_still(self) -> bool:
        """Whether the step leaves the grid as it was, and its inverse does nothing."""
        before, after = self.before, self.after
        if not before or not after or before.size != after.size or (before.affine != after.affine).any():
            return False
        return stock_name(self.step) in KNOWN_STEPS or not isinstance(self.step, transforms.InvertibleTransform)


class Track(NamedTuple):
    """Where the voxels along one axis of the scan are now."""

    axis: int  # among the scan's i, j and k
    voxels: numpy.ndarray  # those that no crop has dropped
    positions: numpy.ndarray

    @property
    def box(self) -> slice:
        first, last = int(self.voxels[0]), int(self.voxels[-1])
        return slice(first, last + 1) if first <= last else slice(first, last - 1 if last else None, -1)


def real_moves(moves: Sequence[Move]) -> list[Move]:
    return [move for move in moves if not move.is_still and stock_name(move.step) != "EnsureChannelFirstd"]


def copies_voxels(moves: Sequence[Move], is_nearest: bool) -> bool:
    """Whether their inverse only copies values, and pads with zeros."""
    return all(
        stock_name(step) in _MOVE_WHOLE_VOXELS or (stock_name(step) == "Spacingd" and _mode(step, is_nearest) == 0)
        for step, _, _ in moves
    )


def crops(moves: Sequence[Move]) -> bool:
    return any("Crop" in type(move.step).__name__ for move in moves)


def trace(moves: Sequence[Move], size: Sequence[int], is_nearest: bool) -> list[Track] | None:
    """None unless MONAI's inverse is certain to sample just these positions."""
    tracks = [Track(axis, numpy.arange(side), numpy.arange(side, dtype=float)) for axis, side in enumerate(size)]
    has_resampled = False
    for step, before, after in moves:
        order = _mode(step, is_nearest) if stock_name(step) == "Spacingd" else None
        if not before or not after or (order is None and stock_name(step) not in _MOVE_WHOLE_VOXELS):
            return None
        moving = numpy.linalg.solve(after.affine, before.affine)
        drift = numpy.sort(numpy.abs(moving[:3, :3]))[:, :2].sum(1).max() * max(before.size)
        if drift > _ASKEW or (order is not None and has_resampled):
            return None
        moved = []
        for axis, source in enumerate(numpy.abs(moving[:3, :3]).argmax(1)):
            track, (scale, offset), length = tracks[source], moving[axis, [source, 3]], after.size[axis]
            if order is None:
                positions = track.positions * round(scale) + round(offset)
                # Just beyond a crop, rounding decides whether MONAI's interpolation still reaches a voxel.
                if has_resampled and numpy.isin(positions, (-1, length)).any() and not copies_voxels(moves, is_nearest):
                    return None
            else:
                positions = (track.positions * scale + offset).clip(0, length - 1)
                if order == 0 and (numpy.abs(positions % 1 - 0.5) < drift + _ROUNDING).any():
                    return None  # a tie, which MONAI leaves to rounding
                positions = positions.round(6 if order else 0)
            kept = numpy.flatnonzero((positions > -1) & (positions < length))[:: 1 if scale > 0 else -1]
            if not len(kept):
                raise ValueError("the bundle's pre-processing crops all of it away")
            moved.append(Track(track.axis, track.voxels[kept], positions[kept].clip(0, length - 1)))
        tracks, has_resampled = moved, has_resampled or order is not None
    return tracks


def _mode(spacing: Any, is_nearest: bool) -> int | None:
    """The order of a `Spacingd`'s inverse: 0, 1, or None if it is not a plain one."""
    modes, paddings = set(map(str, spacing.mode)), set(map(str, spacing.padding_mode))
    is_double = all(each in (numpy.float64, "float64") for each in spacing.dtype)
    if paddings != {"border"} or not is_double or spacing.spacing_transform.recompute_affine:
        return None
    if modes == {"nearest"} or (is_nearest and modes <= {"nearest", "bilinear", "trilinear"}):
        return 0
    return 1 if modes <= {"bilinear", "trilinear"} else None
