"""What a model needs done to a scan before and after, and the recipe for a model that comes without plans."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy
import torch
from torch import nn

from voxboost.core.settings import Settings
from voxboost.scans import formats
from voxboost.scans.expectations import NORMALISATIONS, Expectation
from voxboost.scans.scan import Grid, Scan, by, check_size
from voxboost.windows import resizing
from voxboost.windows.blending import Sweep
from voxboost.windows.confidence import Confidence
from voxboost.windows.labelling import Placement
from voxboost.windows.probabilities import Probabilities
from voxboost.windows.tiling import Tiling

_WRONG_UNIT = 100  # no model is meant for scans this many times finer than its own


class Inference(NamedTuple):
    """What a model's own tool is given, where it takes over from the prepared volume."""

    sweep: Sweep
    settings: Settings
    confidence: Confidence  # to add the network's scores to
    probabilities: Probabilities | None  # to fill, on the scan's grid


class Prepared(NamedTuple):
    volume: torch.Tensor  # as the network takes it
    placement: Placement
    tiling: Tiling | None = None  # unless windows are placed as nnU-Net's are
    # In a cascade, gives the volume once the earlier stage's labels are known. Until then only its shape counts.
    after: Callable[[numpy.ndarray], torch.Tensor] | None = None
    orientation: str | None = None  # of the volume, if the model turns scans itself
    # Gives labels on the scan's grid, in place of the streaming pass, where the model's own tool must run some steps.
    infer: Callable[[Inference], numpy.ndarray] | None = None


class NnunetExport(NamedTuple):
    """What `nnUNetv2_ensemble` needs beside probabilities."""

    properties: Callable[[Grid], tuple[dict[str, Any], str]]  # of a scan, and the orientation to save it in
    documents: Mapping[str, Any]  # the content of JSON files, by their names


@dataclass
class Recipe:
    models: Sequence[nn.Module]
    patch: Sequence[int]
    prepare: Callable[[Scan, str, int], Prepared]  # given the orientation to turn to, and the most voxels to make
    channels: int | None = None
    mirror: Sequence[int] = ()
    regions: Sequence[int] | None = None
    names: Mapping[int, str] = field(default_factory=dict)
    postprocess: Callable[[numpy.ndarray], numpy.ndarray] | None = None
    reading: formats.Reading = formats.as_stated
    orientation: str | None = None  # that the model takes; with None, files stay as they are stored
    is_orientation_unknown: bool = False  # nothing says what the model was trained in
    files: Sequence[Path] = ()  # all that it was made from
    notes: list[str] = field(default_factory=list)  # what the user should know about it
    title: str = ""
    folds: Sequence[str] = ()
    checkpoint: str | None = None
    reader: str = ""  # the name of whose `reading` it follows
    previous: "Recipe | None" = None  # in a cascade
    earlier_labels: Sequence[int] = ()  # of that stage, each of which the network takes as a channel
    partners: Sequence["Recipe"] = ()  # whose probabilities are averaged with its own
    for_nnunet: NnunetExport | None = None
    factory: str | None = None  # as module:name, if that built its network
    is_bundle: bool = False
    has_own_trainer: bool = False  # whose class built its network, in place of the plans
    trainer_files: Sequence[Path] = ()  # which hold that class
    needs_voxel_size: bool = False
    may_give_probabilities: bool = False  # nothing says whether its network ends in an activation
    seeks_orientation: bool = False  # by evidence, in place of `orientation_for`
    trained_on: str | None = None  # the ending of its training files
    # The rest are for a library of its network.
    batch: int = 1
    expectation: Expectation = field(default_factory=Expectation)
    overlap: float | None = None  # its own
    why_no_window: str = ""  # if its labels are not simply picked from blended windows

    def stages(self) -> list["Recipe"]:
        """It and all that run with it, in their order."""
        earlier = self.previous.stages() if self.previous else []
        return [*earlier, self, *(stage for partner in self.partners for stage in partner.stages())]

    def orientation_for(self, grid: Grid) -> str:
        if self.orientation:
            return self.orientation
        # DICOM is converted to files before anyone trains on it, so its own order says nothing.
        return "RAS" if grid.is_dicom and self.is_orientation_unknown else grid.orientation


def as_tensor(view: numpy.ndarray) -> torch.Tensor:
    return torch.from_numpy(view.copy(order="C"))


def resampled_size(size: Sequence[int], spacing: Sequence[float], target: Sequence[float]) -> list[int]:
    return [max(round(old / new * length), 1) for length, old, new in zip(size, spacing, target, strict=True)]


def check_resampling(spacing: Sequence[float], target: Sequence[float]) -> None:
    """A wrong unit would otherwise shrink a scan to a speck, which gets a label all the same."""
    if all(new / old >= _WRONG_UNIT for old, new in zip(spacing, target, strict=True)):
        raise ValueError(f"its voxels are {by(spacing)} and the model's are {by(target)}: the units must differ")


def check_resampled(size: Sequence[int], spacing: Sequence[float], most_voxels: int) -> None:
    check_size(f"its voxels of {by(spacing)} mm", size, most_voxels, "resampling them would make")


def standardise(values: torch.Tensor, mask: torch.Tensor | None = None) -> None:
    """In place, to mean 0 and deviation 1. Voxels outside the mask neither count nor change."""
    chosen = values if mask is None else values[mask]
    if chosen.numel():
        deviation, mean = torch.std_mean(chosen, correction=0)
        chosen.sub_(mean).div_(deviation.clamp_min(1e-8))
        if mask is not None:
            values[mask] = chosen


def plain_expectation(
    spacing: Sequence[float] | None, normalisation: str | None, window: Sequence[float] | None
) -> Expectation:
    """What `prepare_plainly` does, in words."""
    steps = [f"Window: values are clipped to {window[0]:g} and {window[1]:g}, which become 0 and 1."] if window else []
    if normalisation:
        steps.append(f"Normalisation of each channel: {NORMALISATIONS[normalisation]}.")
    return Expectation(spacing=spacing, steps=steps)


def prepare_plainly(
    scan: Scan,
    orientation: str,
    most_voxels: int,
    spacing: Sequence[float] | None,
    normalisation: str,
    window: Sequence[float] | None,
) -> Prepared:
    """The model sees [channels, i, j, k], as nibabel and MONAI give it."""
    turn, grid = scan.grid.turning(orientation), scan.grid.turned(orientation)

    def view(array: numpy.ndarray) -> numpy.ndarray:
        return turn(array).swapaxes(-1, -3)

    check_resampling(grid.spacing, spacing or grid.spacing)
    size = resampled_size(grid.size, grid.spacing, spacing or grid.spacing)
    check_resampled([*size, len(scan.voxels)], grid.spacing, most_voxels)
    volume = as_tensor(view(scan.voxels))
    if spacing:
        volume = torch.stack([resizing.resize(channel, size, order=1) for channel in volume])
    if window:
        volume.sub_(window[0]).div_(window[1] - window[0]).clamp_(0, 1)
    for channel in volume:
        if normalisation == "minmax":
            channel.sub_(channel.min()).div_(channel.max().clamp_min(1e-8))
        elif normalisation != "none":
            standardise(channel, channel != 0 if normalisation == "zscore-nonzero" else None)
    return Prepared(volume, Placement(scan.voxels.shape[1:], view))
