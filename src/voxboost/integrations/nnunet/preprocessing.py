"""nnU-Net's preprocessing: transpose, crop to the non-zero voxels, normalise, resample."""

from collections.abc import Mapping
from typing import Any

import numpy
import torch

from voxboost.integrations.nnunet.plans import Resampling, Unsupported, target_spacing, transposing
from voxboost.integrations.nnunet.readers import Reader
from voxboost.scans import recipes
from voxboost.scans.expectations import NORMALISATIONS, Expectation
from voxboost.scans.scan import Scan, by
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
        size = recipes.resampled_size(nonzero[box].shape, spacing, target)
        planned = self._configuration["spacing"]
        try:
            recipes.check_resampling(spacing[-len(planned) :], target[-len(planned) :])
            recipes.check_resampled([*size, len(scan.voxels)], spacing, most_voxels)
        except ValueError as error:
            raise ValueError(
                f"{error}. Check the scan's voxel size, and the spacing of {by(planned)} in the model's plans.json"
            ) from None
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
        scheme, known = self._schemes[index], self._intensities[index]
        if scheme == "CTNormalization":
            values.clamp_(known["percentile_00_5"], known["percentile_99_5"]).sub_(known["mean"]).div_(
                max(known["std"], 1e-8)
            )
        elif scheme == "ZScoreNormalization":
            recipes.standardise(values, mask if self._masked[index] else None)
        elif scheme == "RescaleTo01Normalization":
            values.sub_(values.min()).div_(values.max().clamp_min(1e-8))
        elif scheme == "RGBTo01Normalization":
            if values.min() < 0 or values.max() > 255:
                raise ValueError(f"the model takes colours from 0 to 255 in channel {index}")
            values /= 255
        return values


def _bounding_box(mask: numpy.ndarray) -> tuple[slice, ...]:
    """Everything, if the mask is empty."""
    found = [numpy.flatnonzero(mask.any(tuple({0, 1, 2} - {axis}))) for axis in range(3)]
    return tuple(slice(each[0], each[-1] + 1) if len(each) else slice(None) for each in found)


def _without_holes(mask: numpy.ndarray) -> torch.Tensor:
    from scipy import ndimage

    return recipes.as_tensor(ndimage.binary_fill_holes(mask))
