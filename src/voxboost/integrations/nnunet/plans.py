"""One configuration of nnU-Net's plans, checked for what we can follow."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy

from voxboost.windows.labelling import View

ANISOTROPY = 3  # a ratio of spacings above which the coarse axis is resampled on its own


class Unsupported(ValueError):
    pass


def configuration_of(plans: Mapping[str, Any], name: str) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    seen: list[str] = []
    while name:
        if name in seen or name not in plans["configurations"]:
            raise ValueError(f"it has no configuration {name!r}, or that inherits from itself")
        seen.append(name)
        merged = {**plans["configurations"][name], **merged}
        name = plans["configurations"][name].get("inherits_from")
    return merged


def check_supported(plans: Mapping[str, Any], configuration: Mapping[str, Any]) -> None:
    if (name := plans.get("label_manager", "LabelManager")) != "LabelManager":
        raise Unsupported(f"the label manager {name} is not supported")
    Resampling.of(configuration, "probabilities")


def target_spacing(configuration: Mapping[str, Any], spacing: Sequence[float]) -> list[float]:
    """A 2D configuration keeps the scan's slices."""
    return [spacing[0], *configuration["spacing"]][-3:]


def transposing(order: Sequence[int], box: Sequence[slice] = (), before: View = lambda array: array) -> View:
    """A view of an array's last three axes, as nnU-Net's network sees them."""
    crop: Any = (..., *box)
    return lambda array: numpy.moveaxis(before(array), [axis - 3 for axis in order], [-3, -2, -1])[crop]


class Resampling(NamedTuple):
    order: int
    separate_order: int
    force_separate: bool | None
    threshold: float

    @classmethod
    def of(cls, configuration: Mapping[str, Any], kind: str) -> "Resampling":
        """`kind` is data, probabilities or seg."""
        function, given = configuration[f"resampling_fn_{kind}"], configuration[f"resampling_fn_{kind}_kwargs"]
        modes = given.get("mode", "linear"), given.get("aniso_axis_mode", "nearest-exact")
        if function == "resample_data_or_seg_to_shape":
            orders, force = (given.get("order", 3), given.get("order_z", 0)), given.get("force_separate_z", False)
        elif function == "resample_torch_fornnunet" and modes == ("linear", "nearest-exact"):
            orders, force = (1, 0), given.get("force_separate_z")
        else:
            raise Unsupported(f"the resampling {function} of {kind} is not supported")
        if bool(given.get("is_seg")) != (kind == "seg") or not set(orders) <= ({0, 1, 3} if kind == "data" else {0, 1}):
            raise Unsupported(f"resampling {kind} with {given} is not supported")
        threshold = given.get("separate_z_anisotropy_threshold", ANISOTROPY)
        if force not in (None, True, False) or not (isinstance(threshold, (int, float)) and threshold >= 0):
            raise Unsupported(f"resampling {kind} with {given} is not supported")
        return cls(*orders, force, threshold)

    def separate_axis(self, old: Sequence[float], new: Sequence[float]) -> int | None:
        """Given the two spacings."""
        if self.force_separate is None:
            spacing = next((each for each in (old, new) if max(each) / min(each) > self.threshold), None)
        else:
            spacing = old if self.force_separate else None
        coarsest = [axis for axis, length in enumerate(spacing) if length == max(spacing)] if spacing else []
        return coarsest[0] if len(coarsest) == 1 else None

    def nearest_axes(self, old: Sequence[float], new: Sequence[float]) -> list[int]:
        separate = self.separate_axis(old, new)
        return [axis for axis in range(3) if (self.separate_order if axis == separate else self.order) == 0]
