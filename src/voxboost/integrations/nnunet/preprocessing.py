"""nnU-Net's preprocessing: transpose, crop to the non-zero voxels, normalise, resample."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy
import torch

from voxboost.blocks.statistics import Summary, Survey
from voxboost.blocks.volumes import Framing, Resized, Scaled, Scaling, Turned, Volume
from voxboost.integrations.nnunet.plans import Resampling, Unsupported, target_spacing, transposing
from voxboost.integrations.nnunet.readers import Reader
from voxboost.scans import recipes
from voxboost.scans.expectations import NORMALISATIONS, Expectation
from voxboost.scans.scan import Grid, Scan, by
from voxboost.windows import resizing
from voxboost.windows.labelling import Placement

_SCHEMES = (
    "CTNormalization",
    "ZScoreNormalization",
    "NoNormalization",
    "RescaleTo01Normalization",
    "RGBTo01Normalization",
)


class Preprocessing:
    def __init__(self, plans: Mapping[str, Any], configuration: Mapping[str, Any], reader: Reader) -> None:
        if (name := configuration["preprocessor_name"]) != "DefaultPreprocessor":
            raise Unsupported(f"the preprocessor {name} is not supported")
        self._schemes, self._masked = configuration["normalization_schemes"], configuration["use_mask_for_norm"]
        if unknown := set(self._schemes) - set(_SCHEMES):
            raise Unsupported(f"the normalisation {min(unknown)} is not supported")
        properties = (
            plans.get("foreground_intensity_properties_per_channel")
            or plans["foreground_intensity_properties_by_modality"]
        )
        self._intensities = [properties[str(channel)] for channel in range(len(self._schemes))]
        self._order = plans["transpose_forward"]
        self._configuration, self._reader = configuration, reader
        self._usual_spacing = plans.get("original_median_spacing_after_transp") or configuration["spacing"]
        self._of_labels = Resampling.of(configuration, "seg") if configuration.get("previous_stage") else None
        self._forward, self._back = (Resampling.of(configuration, kind) for kind in ("data", "probabilities"))

    def __call__(self, scan: Scan, orientation: str, most_voxels: int) -> recipes.Prepared:
        grid = scan.grid._replace(spacing=self._reader.spacing(scan.grid, self._usual_spacing))
        turn, stored = grid.turning(orientation), grid.turned(orientation).spacing[::-1]
        spacing = [stored[axis] for axis in self._order]
        target = target_spacing(self._configuration, spacing)
        nonzero = transposing(self._order, before=turn)(numpy.any(scan.voxels, axis=0))
        box = _bounding_box(nonzero)
        view = transposing(self._order, box, turn)
        size = self._size(nonzero[box].shape, spacing, len(scan.voxels), most_voxels)
        mask = _without_holes(nonzero[box]) if any(self._masked) or self._of_labels else None
        how = self._forward.order, self._forward.separate_axis(spacing, target), self._forward.separate_order

        def channels(inside: torch.Tensor | None) -> list[torch.Tensor]:
            given = enumerate(map(recipes.as_tensor, view(scan.voxels)))
            return [resizing.resize(self._normalised(index, each, inside), size, *how) for index, each in given]

        def after(earlier: numpy.ndarray) -> torch.Tensor:
            """nnU-Net marks the empty voxels -1, unless the earlier stage has labelled them."""
            assert mask is not None and self._of_labels
            labels = recipes.as_tensor(view(earlier)).short()
            inside = mask | (labels > 0)
            resized = resizing.resize_labels(
                labels.where(inside, -1), size, self._of_labels.nearest_axes(spacing, target)
            )
            return torch.stack([*channels(inside), resized.float()])

        placement = Placement(scan.voxels.shape[1:], view, self._back.nearest_axes(target, spacing))
        if self._of_labels:
            return recipes.Prepared(torch.zeros(()).expand(len(scan.voxels) + 1, *size), placement, after=after)
        made = channels(mask)
        return recipes.Prepared(torch.stack(made) if len(made) > 1 else made[0][None], placement)

    def _size(self, cropped: Sequence[int], spacing: Sequence[float], channels: int, most_voxels: int) -> list[int]:
        target, planned = target_spacing(self._configuration, spacing), self._configuration["spacing"]
        size = recipes.resampled_size(cropped, spacing, target)
        try:
            recipes.check_resampling(spacing[-len(planned) :], target[-len(planned) :])
            recipes.check_resampled([*size, channels], spacing, most_voxels)
        except ValueError as error:
            raise ValueError(
                f"{error}. Check the scan's voxel size, and the spacing of {by(planned)} in the model's plans.json"
            ) from None
        return size

    def frame(self, scan: Volume, grid: Grid, survey: Survey) -> Framing:
        """The same steps, a box at a time."""
        stored, turned = self._reader.spacing(grid, self._usual_spacing)[::-1], Turned.of(scan, self._order)
        spacing, channels, most = [stored[axis] for axis in self._order], scan.shape[0], recipes.most_resampled(scan)
        target = target_spacing(self._configuration, spacing)
        separate = self._forward.separate_axis(spacing, target)
        self._size(turned.shape[1:], spacing, channels, most)  # a wrong unit shows before anything is read
        summary = survey(turned, separate or 0)
        if summary.filled_box != turned.crop:
            turned = turned._replace(crop=summary.filled_box)
            summary = survey(turned, separate or 0)
        uses_mask = any(
            masked and scheme == "ZScoreNormalization"
            for masked, scheme in zip(self._masked, self._schemes, strict=False)
        )
        if uses_mask and summary.filled_voxels < summary.voxels:
            raise recipes.NeedsWhole("the model normalises within a mask whose holes must be filled")
        scalings = [self._scaling(index, summary) for index in range(channels)]
        volume: Volume = Scaled(turned, scalings)
        size = self._size(turned.shape[1:], spacing, channels, most)
        if size != list(turned.shape[1:]):
            how = resizing.Resizing(turned.shape[1:], size, self._forward.order, separate, self._forward.separate_order)
            scaled = [each.apply(summary.extremes(index, separate)) for index, each in enumerate(scalings)]
            volume = Resized(volume, how, torch.stack(scaled))
        return Framing(volume, scan.shape[1:], self._order, turned.crop, self._back.nearest_axes(target, spacing))

    def _scaling(self, index: int, summary: Summary) -> Scaling:
        if self._schemes[index] == "ZScoreNormalization":
            return summary.standardising(index)
        if self._schemes[index] == "RescaleTo01Normalization":
            return summary.stretching(index)
        return self._fixed_scaling(index, lambda: (summary.low[index].min(), summary.high[index].max()))

    def _fixed_scaling(self, index: int, extremes: Callable[[], Sequence[Any]]) -> Scaling:
        """For the schemes that need no statistics."""
        scheme, known = self._schemes[index], self._intensities[index]
        if scheme == "CTNormalization":
            return Scaling((known["percentile_00_5"], known["percentile_99_5"]), known["mean"], max(known["std"], 1e-8))
        if scheme == "RGBTo01Normalization":
            if not all(0 <= each <= 255 for each in extremes()):
                raise ValueError(f"the model takes colours from 0 to 255 in channel {index}")
            return Scaling(divisor=255)
        return Scaling()

    @property
    def expectation(self) -> Expectation:
        planned, order = self._configuration["spacing"], self._forward.order
        return Expectation(
            [2 - axis for axis in self._order],
            spacing=[None, *planned][-3:],
            unit="units of its training files" if self._reader.plain else "mm",
            steps=[
                "First, crop to the box of the voxels that are not zero.",
                *(f"Normalisation of channel {index}: {self._in_words(index)}." for index in range(len(self._schemes))),
                f"Last, resample with splines of order {order}. On thick slices, nnU-Net takes the nearest slice.",
            ],
        )

    def _in_words(self, index: int) -> str:
        scheme, known = self._schemes[index], self._intensities[index]
        if scheme == "CTNormalization":
            low, high, mean, deviation = (known[key] for key in ("percentile_00_5", "percentile_99_5", "mean", "std"))
            return f"clip to {low:.9g} and {high:.9g}, subtract {mean:.9g}, and divide by {max(deviation, 1e-8):.9g}"
        if scheme == "ZScoreNormalization":
            where = ", only within the mask of non-zero voxels, with its holes filled" if self._masked[index] else ""
            return NORMALISATIONS["zscore"] + where
        others = {"RescaleTo01Normalization": NORMALISATIONS["minmax"], "RGBTo01Normalization": "divide by 255"}
        return others.get(scheme, "none")

    def _normalised(self, index: int, values: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor:
        if self._schemes[index] == "ZScoreNormalization":
            recipes.standardise(values, mask if self._masked[index] else None)
        elif self._schemes[index] == "RescaleTo01Normalization":
            values.sub_(values.min()).div_(values.max().clamp_min(1e-8))
        else:
            self._fixed_scaling(index, values.aminmax).apply(values)
        return values


def _bounding_box(mask: numpy.ndarray) -> tuple[slice, ...]:
    """Everything, if the mask is empty."""
    found = [numpy.flatnonzero(mask.any(tuple({0, 1, 2} - {axis}))) for axis in range(3)]
    return tuple(slice(each[0], each[-1] + 1) if len(each) else slice(None) for each in found)


def _without_holes(mask: numpy.ndarray) -> torch.Tensor:
    from scipy import ndimage

    return recipes.as_tensor(ndimage.binary_fill_holes(mask))
