"""Runs a bundle's own pre-processing, and traces where it takes each voxel, so that its inverse is one resampling."""

import inspect
import warnings
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy
import torch
import torch.nn.functional as F
from monai import inferers
from monai.data import MetaTensor
from monai.utils import ensure_tuple_rep, fall_back_tuple

from voxboost.core.geometry import Samples
from voxboost.integrations import monai_tiling
from voxboost.integrations.bundles import reading
from voxboost.integrations.bundles.postprocessing import Ending, steps_of, stock_name
from voxboost.scans import recipes
from voxboost.scans.scan import Scan
from voxboost.windows.labelling import Placement
from voxboost.windows.tiling import Tiling

_MOVE_WHOLE_VOXELS = (
    *("Orientationd", "Flipd", "CropForegroundd", "CenterSpatialCropd", "SpatialCropd"),
    *("SpatialPadd", "DivisiblePadd", "BorderPadd", "ResizeWithPadOrCropd"),
)
_ASKEW = 0.01  # voxels by which a resampling may stray from the axes


class Windows(NamedTuple):
    """The settings of a bundle's inferer, under MONAI's names."""

    roi_size: Any = -1
    overlap: Any = 0
    mode: Any = "constant"
    sigma_scale: Any = 0.125
    padding_mode: Any = "constant"
    cval: float = 0.0

    @classmethod
    def of(cls, inferer: Any, overlap: float | None) -> "Windows":
        if type(inferer) is inferers.SimpleInferer:
            return cls()
        if type(inferer) not in (inferers.SlidingWindowInferer, inferers.SlidingWindowInfererAdapt):
            raise ValueError(f"the inferer {type(inferer).__name__} is not supported")
        if numpy.size(inferer.roi_size) not in (1, 3):
            raise ValueError(f"its windows of {inferer.roi_size} are not 3D")
        own = cls(*(getattr(inferer, name) for name in cls._fields))
        return own if overlap is None else own._replace(overlap=overlap)

    @property
    def patch(self) -> list[int]:
        """With -1 for a whole axis."""
        return [side or -1 for side in ensure_tuple_rep(self.roi_size, 3)]

    def padded(self, volume: torch.Tensor) -> tuple[torch.Tensor, list[int]]:
        """To the patch's size, and the voxels that were put before each axis."""
        lacking = [max(side - length, 0) for side, length in zip(self.patch, volume.shape[1:], strict=True)]
        if self.padding_mode == "constant" or not any(lacking):
            return volume, [0, 0, 0]
        amounts = [amount for each in reversed(lacking) for amount in (each // 2, each - each // 2)]
        return F.pad(volume[None], amounts, str(self.padding_mode))[0], [each // 2 for each in lacking]

    def tiling(self, size: torch.Size) -> Tiling:
        given = {**self._asdict(), "roi_size": fall_back_tuple(self.patch, size), "roi_weight_map": None}
        if reason := monai_tiling.mismatch(inspect.unwrap(inferers.sliding_window_inference)):
            raise ValueError(f"voxboost cannot follow this version of MONAI: {reason}")
        return monai_tiling.tiling_of(SimpleNamespace(**given), size)


class _Track(NamedTuple):
    """Where the voxels along one axis of the scan are now."""

    axis: int  # among the scan's i, j and k
    voxels: numpy.ndarray  # those that no crop has dropped
    positions: numpy.ndarray


class Preprocessing:
    def __init__(self, transform: Any, windows: Windows, ending: Ending) -> None:
        steps = list(steps_of(transform))
        if not steps or stock_name(steps[0]) != "LoadImaged" or len(steps[0].keys) != 1:
            raise ValueError("its pre-processing must begin with LoadImaged, of one key")
        self._key, self._windows, self._ending = steps[0].keys[0], windows, ending
        for step in steps:
            if stock_name(step) in reading.STEPS:
                reading.check(step)
        self._steps = [step for step in steps if stock_name(step) not in reading.STEPS]
        self.turns_scans = bool(self._steps_named("Orientationd"))
        spacings = self._steps_named("Spacingd")
        if len(spacings) > 1:
            raise ValueError("its pre-processing has several Spacingd")
        self._takes_nearest = ending.takes_nearest or not spacings or self._mode_of(spacings[0]) == "nearest"
        if ending.has_picked_first and not self._takes_nearest:
            raise ValueError("its Invertd interpolates between labels; `voxboost run` can run it as it is")

    def _steps_named(self, name: str) -> list[Any]:
        """Those that act on the scan."""
        return [step for step in self._steps if stock_name(step) == name and self._key in step.keys]

    def _mode_of(self, spacing: Any) -> str:
        index = list(spacing.keys).index(self._key)
        mode, padding = str(spacing.mode[index]), str(spacing.padding_mode[index])
        if mode not in ("nearest", "bilinear", "trilinear") or padding != "border":
            raise ValueError(f"Invertd of a Spacingd with mode {mode} and padding {padding} is not supported")
        return mode

    def __call__(self, scan: Scan, orientation: str, most_voxels: int) -> recipes.Prepared:
        turn, grid = scan.grid.turning(orientation), scan.grid.turned(orientation)
        image = MetaTensor(recipes.as_tensor(turn(scan.voxels).swapaxes(-1, -3)), torch.tensor(grid.affine))
        tracks = [
            _Track(axis, numpy.arange(length), numpy.arange(length, dtype=float))
            for axis, length in enumerate(grid.size)
        ]
        data = {self._key: image, f"{self._key}_meta_dict": dict(image.meta)}
        del image
        for step in self._steps:
            tracks = self._run(step, data, tracks, most_voxels)
        volume, before = self._windows.padded(data[self._key].as_subclass(torch.Tensor).float())
        samples = [Samples.at(track.positions + offset) for track, offset in zip(tracks, before, strict=True)]
        box: Any = (..., *(_as_slice(track.voxels) for track in tracks))

        def view(array: numpy.ndarray) -> numpy.ndarray:
            return numpy.moveaxis(turn(array), [-1 - track.axis for track in tracks], [-3, -2, -1])[box]

        mixes = self._ending.mixes_probabilities and not self._takes_nearest
        placement = Placement(scan.voxels.shape[1:], view, (), samples, mixes)
        given = grid._replace(affine=data[self._key].affine.numpy()).orientation
        return recipes.Prepared(volume, placement, self._windows.tiling(volume.shape[1:]), orientation=given)

    def _run(self, step: Any, data: dict[str, Any], tracks: list[_Track], most_voxels: int) -> list[_Track]:
        before, name = data[self._key], stock_name(step)
        affine, shape, operations = before.affine.clone(), before.shape, len(before.applied_operations)
        if name == "Spacingd":
            _check_spacing(step.spacing_transform.pixdim, before, most_voxels)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            data.update(step(data))
        after = data[self._key]
        if not isinstance(after, MetaTensor) or after.dim() != 4:
            raise ValueError(
                f"the pre-processing {type(step).__name__} is not supported: it gives no volume with its place"
            )
        # MONAI records a normalization too, but undoing one would only spoil labels.
        is_recorded = len(after.applied_operations) != operations and name != "NormalizeIntensityd"
        if after.shape[1:] == shape[1:] and after.affine.equal(affine) and not is_recorded:
            return tracks
        if name not in ("Spacingd", *_MOVE_WHOLE_VOXELS):
            raise ValueError(f"the inverse of the pre-processing {type(step).__name__} is not supported")
        moving = numpy.linalg.solve(after.affine.numpy(), affine.numpy())
        sources = numpy.abs(moving[:3, :3]).argmax(1)
        if (numpy.sort(numpy.abs(moving[:3, :3]))[:, :2] * max(shape[1:]) > _ASKEW).any():
            raise ValueError(f"the bundle's {name} shears or rotates this scan, and that cannot be inverted here")
        return [
            self._moved(
                tracks[source], moving[axis, source], moving[axis, 3], after.shape[1 + axis], name == "Spacingd"
            )
            for axis, source in enumerate(sources)
        ]

    def _moved(self, track: _Track, scale: float, offset: float, length: int, resamples: bool) -> _Track:
        if resamples:
            positions = (track.positions * scale + offset).round(6).clip(0, length - 1)
            positions = positions.round() if self._takes_nearest else positions
        else:
            positions = track.positions * round(scale) + round(offset)
        kept = numpy.flatnonzero((positions > -1) & (positions < length))[:: 1 if scale > 0 else -1]
        if not len(kept):
            raise ValueError("the bundle's pre-processing crops all of it away")
        return _Track(track.axis, track.voxels[kept], positions[kept].clip(0, length - 1))


def _check_spacing(wanted: Any, volume: Any, most_voxels: int) -> None:
    spacing = volume.pixdim.tolist()
    target = [new if new > 0 else old for new, old in zip([*wanted, *wanted[-1:], *wanted[-1:]], spacing, strict=False)]
    recipes.check_resampling(spacing, target)
    size = recipes.resampled_size(volume.shape[1:], spacing, target)
    recipes.check_resampled([*size, len(volume)], spacing, most_voxels)


def _as_slice(voxels: numpy.ndarray) -> slice:
    first, last = int(voxels[0]), int(voxels[-1])
    return slice(first, last + 1) if first <= last else slice(first, last - 1 if last else None, -1)
