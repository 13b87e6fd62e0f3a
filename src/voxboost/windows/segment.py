"""`segment`: a whole volume, in memory that does not grow with its length or with classes × voxels."""

import contextlib
import math
import numbers
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy
import torch
from torch import nn

from voxboost.core import files
from voxboost.core.settings import Settings
from voxboost.graph import entrance as graphs
from voxboost.windows import ensemble, labelling
from voxboost.windows.blending import Progress, Sweep
from voxboost.windows.evaluation import evaluating
from voxboost.windows.probabilities import OnDisk
from voxboost.windows.tiling import USUAL_OVERLAP, Tiling


def segment(
    model: nn.Module | torch.export.ExportedProgram | Sequence[nn.Module],
    volume: Any,
    patch: int | Sequence[int],
    *,
    overlap: float = USUAL_OVERLAP,
    mirror: Sequence[int] = (),
    size: Sequence[int] | None = None,
    regions: Sequence[int] | None = None,
    probabilities: str | os.PathLike[str] | None = None,
    progress: Progress | None = None,
    precision: str | None = None,
) -> torch.Tensor:
    """Labels [D, H, W] for a volume, from overlapping patches blended with a Gaussian.

    Args:
        model: A network that gives logits or probabilities, or a list of them to average. It runs on its own device.
        volume: A tensor or array, [channels, D, H, W] or [D, H, W], normalised as the model expects.
        overlap: The least share of a patch that its neighbour covers.
        mirror: Axes, from 0 to 2. Every combination of them is reflected and averaged.
        size: The labels' size, if logits are to be resampled.
        regions: A label for each class. Each is painted where its sigmoid passes 0.5, over those before it.
        probabilities: A `.npy` file to which float32 [classes, D, H, W] is streamed.
        progress: Called with the windows done and the windows in all.
        precision: As for `accelerate`; on CUDA, "half" is float16 under autocast. By default it is the one that the
            model was accelerated with, or "float32".
    """
    settings = Settings().updated({} if precision is None else {"precision": precision})
    models, volume, patch = networks_of(model, settings, "segment"), _volume(volume), _triple("patch", patch)
    if precision and any(ensemble.settings_of(each, settings).precision != precision for each in models):
        raise ValueError(f"the model was accelerated with another precision than {precision!r}: accelerate it again")
    placement = labelling.Placement(volume.shape[1:] if size is None else _triple("size", size))
    check_windows(patch, overlap, mirror)
    regions = None if regions is None else labelling.region_labels(regions)
    if probabilities is not None:
        files.check_writable(Path(probabilities))
        files.clear_partial(Path(probabilities).parent)
    tiling = Tiling.even(volume.shape[1:], patch, overlap)
    with contextlib.ExitStack() as stack:
        stack.enter_context(evaluating([graphs.leave(each) for each in models]))
        networks = ensemble.Ensemble(
            models, (len(volume), *patch), settings, may_give_probabilities=True, has_regions=bool(regions)
        )
        sweep = Sweep(networks, tiling, mirror, progress)
        file = None if probabilities is None else OnDisk(stack.enter_context(files.replacing(Path(probabilities))))
        return torch.from_numpy(labelling.label(sweep, volume, placement, regions, file))


def check_windows(patch: Sequence[int], overlap: Any, mirror: Any) -> None:
    is_number = isinstance(overlap, numbers.Real)
    if not is_number or not 0 <= overlap < 1 or min(patch) * (1 - overlap) < 1 < min(patch):
        raise ValueError(f"overlap must be from 0 to just under 1, and leave a step of a voxel, not {overlap!r}")
    if not isinstance(mirror, Sequence) or not set(mirror) <= {0, 1, 2} or len(set(mirror)) < len(mirror):
        raise ValueError(f"mirror must list different axes from 0 to 2, not {mirror!r}")


def networks_of(model: Any, settings: Settings, function: str) -> list[nn.Module]:
    """From what a user has given the function of this name."""
    models = list(model) if isinstance(model, (list, tuple, nn.ModuleList)) else [model]
    if not models or not all(isinstance(each, nn.Module) or graphs.accepts(each) for each in models):
        raise TypeError(f"{function} takes a torch.nn.Module or a list of them, not {type(model).__name__}")
    return [graphs.enter(each, settings) if isinstance(each, torch.export.ExportedProgram) else each for each in models]


def _volume(volume: Any) -> torch.Tensor:
    if not isinstance(volume, torch.Tensor):
        array = numpy.asarray(volume)
        if array.dtype.kind not in "biuf":
            raise TypeError(f"the volume must be a tensor or an array of real numbers, not {type(volume).__name__}")
        is_shareable = array.dtype.isnative and array.flags.writeable and min(array.strides, default=0) >= 0
        volume = torch.from_numpy(array if is_shareable else array.astype(numpy.float32, order="C"))
    if volume.dim() not in (3, 4) or volume.numel() == 0 or volume.is_complex():
        raise ValueError(f"the volume must be real and [channels, D, H, W] or [D, H, W], not {list(volume.shape)}")
    volume = volume.detach().as_subclass(torch.Tensor)
    if volume.is_floating_point() and not all(map(math.isfinite, (volume.amin(), volume.amax()))):
        raise ValueError("the volume has NaN or infinite voxels")
    return volume if volume.dim() == 4 else volume[None]


def _triple(name: str, value: Any) -> tuple[int, ...]:
    values = tuple(value) if isinstance(value, Sequence) else (value,) * 3
    if len(values) != 3 or not all(isinstance(each, numbers.Integral) and int(each) > 0 for each in values):
        raise ValueError(f"{name} must be one or three positive whole numbers, not {value!r}")
    return tuple(map(int, values))
