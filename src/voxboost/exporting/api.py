"""`export`."""

import os
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from voxboost.core import given, kinds
from voxboost.core.settings import Settings
from voxboost.exporting import making, targets
from voxboost.exporting.making import Exported
from voxboost.exporting.sources import Description
from voxboost.exporting.writing import Paths
from voxboost.graph import entrance as graphs
from voxboost.scans import expectations, label_names
from voxboost.scans.orientation.evidence import is_orientation
from voxboost.segment import check_windows, networks_of
from voxboost.windows import ensemble, labelling, tiling


def export(
    model: nn.Module | torch.export.ExportedProgram | Sequence[nn.Module],
    example: torch.Tensor,
    folder: str | os.PathLike[str],
    *,
    name: str = "model",
    target: str | None = None,
    precision: str | None = None,
    overlap: float | None = None,
    mirror: Sequence[int] = (),
    regions: Sequence[int] | None = None,
    labels: Mapping[int, str] | None = None,
    spacing: float | Sequence[float] | None = None,
    orientation: str | None = None,
    normalisation: str | None = None,
) -> Exported:
    """Writes the network as a static C library, with a header and an example.

    The model runs a few times on PyTorch, in evaluation mode, and is then put back in its own mode.

    Args:
        model: A network that takes one float32 tensor, or a list of them to average.
        example: An input, which fixes the shape. The library's result for it is checked against the model's.
        name: Of the files, and the start of each name in C.
        target: "linux-x86_64", "linux-arm64" or "windows-x86_64". By default it is this machine.
        precision: As for `accelerate`. By default it is the one that the model was accelerated with, or "float32".
        overlap, mirror, regions: As for `segment`, for the function that labels whole volumes.
        labels: Their names, by number.
        spacing, orientation, normalisation: What the model expects, for the header to state: millimetres and
            directions such as "RAS" along the depth, height and width, and a sentence.
    """
    models, x = networks_of(model, Settings(), "export"), _input(example)
    paths, system = Paths.checked(folder, name), targets.named(target)
    own = [ensemble.settings_of(each) for each in models]
    settings = Settings(all(each.winograd for each in own)).updated({"precision": precision or own[0].precision})
    chosen_overlap = tiling.USUAL_OVERLAP if overlap is None else overlap
    check_windows(x.shape[2:] or (1,), chosen_overlap, mirror)
    if not isinstance(normalisation, (str, type(None))) or not isinstance(labels, (Mapping, type(None))):
        raise TypeError("normalisation must be a sentence, and labels a dict from numbers to names")
    expectation = expectations.Expectation(
        orientation=None if orientation is None else _directions(orientation),
        spacing=None if spacing is None else given.lengths("spacing", spacing),
        steps=[f"Normalisation: {normalisation}"] if normalisation else [],
    )
    request = making.Request(
        *(models, x, paths, system, settings),
        description=Description(kinds.name_of(graphs.leave(models[0])), expectation),
        label_names=label_names.checked(list(labels.items())) if labels else {},
        overlap=float(chosen_overlap),
        mirror=tuple(mirror),
        regions=None if regions is None else labelling.region_labels(regions),
        needs_window=overlap is not None or bool(mirror) or regions is not None,
    )
    return making.make(request, lambda text: warnings.warn(f"voxboost: {text}", stacklevel=5))


def _directions(orientation: Any) -> str:
    if not isinstance(orientation, str) or not is_orientation(orientation.upper()):
        raise ValueError(f"orientation must be three directions such as RAS or LPS, not {orientation!r}")
    return orientation.upper()


def _input(example: Any) -> torch.Tensor:
    x = example[0] if isinstance(example, (tuple, list)) and len(example) == 1 else example
    if not isinstance(x, torch.Tensor):
        raise TypeError(f"the example must be one tensor, not {type(example).__name__}")
    if x.dtype != torch.float32 or not x.numel() or not x.dim() or x.layout is not torch.strided or x.is_meta:
        raise ValueError(f"the example must be dense float32 with some values, not {x.dtype} {list(x.shape)}")
    if not x.isfinite().all():
        raise ValueError("the example has NaN or infinite values")
    return x.detach().as_subclass(torch.Tensor).cpu().clone(memory_format=torch.contiguous_format)
