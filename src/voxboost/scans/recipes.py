"""What a model needs done to a scan before and after."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy
import torch
from torch import nn

from voxboost.blocks.statistics import Survey
from voxboost.blocks.volumes import Framing, Volume
from voxboost.core.settings import Settings
from voxboost.scans import formats
from voxboost.scans.expectations import Expectation
from voxboost.scans.scan import MOST_VOXELS, Grid, Scan, by, check_size
from voxboost.windows.blending import Sweep
from voxboost.windows.confidence import Confidence
from voxboost.windows.labelling import Placement
from voxboost.windows.probabilities import Probabilities
from voxboost.windows.tiling import Tiling

_WRONG_UNIT = 100  # no model is meant for scans this many times finer than its own
_MOST_GROWTH = 1000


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


class NeedsWhole(Exception):
    """A scan cannot go block by block, and the message is why."""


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
    may_have_margin: bool = False  # nothing says whether its network has valid padding
    margin: Sequence[int] = (0, 0, 0)  # as far as it is known
    # `prepare`, for a scan [k, j, i] that is read lazily.
    frame: Callable[[Volume, Grid, Survey], Framing] | None = None
    why_whole: str = ""  # if no scan can go block by block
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


def most_resampled(scan: Volume) -> int:
    """For a scan that is never held whole, the voxels beyond which its unit must be wrong."""
    return max(MOST_VOXELS, _MOST_GROWTH * math.prod(scan.shape))


def standardise(values: torch.Tensor, mask: torch.Tensor | None = None) -> None:
    """In place, to mean 0 and deviation 1. Voxels outside the mask neither count nor change."""
    chosen = values if mask is None else values[mask]
    if chosen.numel():
        deviation, mean = torch.std_mean(chosen, correction=0)
        chosen.sub_(mean).div_(deviation.clamp_min(1e-8))
        if mask is not None:
            values[mask] = chosen
