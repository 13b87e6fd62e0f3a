"""Runs a bundle's own pre-processing on a scan that voxboost has read."""

import functools
import re
import threading
from pathlib import Path
from typing import Any

import torch
from monai import transforms
from monai.data import MetaTensor

from voxboost.integrations.bundles import steps
from voxboost.integrations.bundles.errors import blaming
from voxboost.integrations.bundles.reading import Reading
from voxboost.integrations.bundles.steps import keys_of, steps_of, stock_name
from voxboost.integrations.bundles.tracing import Move, Place
from voxboost.scans import recipes
from voxboost.scans.expectations import Expectation
from voxboost.scans.orientation.evidence import is_orientation
from voxboost.scans.scan import Scan, by

_KEEPS_AXES = re.compile("Intensity|Crop|Padd|Type|Tensor|Device|ChannelFirst|Items")


class Preprocessing:
    def __init__(self, transform: Any, path: Path, reads_with_itk: bool) -> None:
        """`path` is the config's."""
        self._read, self._path = Reading(list(steps_of(transform)), reads_with_itk), path
        self.transform = transform if type(transform) is transforms.Compose else transforms.Compose([transform])
        self.keys = self._read.keys
        self.lock = threading.Lock()  # transforms keep state while they run, and while they are inverted
        steps.remove(self.transform, lambda step: stock_name(step) == "LoadImaged" or steps.writes_files(step))
        for step in steps_of(self.transform):
            steps.excuse_truth(step)
            if stock_name(step) == "NormalizeIntensityd" and hasattr(step.normalizer, "inverse"):
                step.normalizer.inverse = functools.partial(_not_undone, step.normalizer)

    def has(self, name: str) -> bool:
        return any(stock_name(step) == name for step in steps_of(self.transform))

    @property
    def invertible_steps(self) -> list[Any]:
        return [step for step in steps_of(self.transform) if isinstance(step, transforms.InvertibleTransform)]

    @property
    def expectation(self) -> Expectation:
        own = [step for step in steps_of(self.transform) if set(keys_of(step) or self.keys) != {steps.TRUTH}]
        names = [stock_name(step) or "" for step in own]

        def last(name: str, *harmless: str) -> Any:
            """That step, unless a later one may undo what it does."""
            changing = [i for i, each in enumerate(names) if each not in harmless and not _KEEPS_AXES.search(each)]
            return own[changing[-1]] if changing and names[changing[-1]] == name else None

        turn, resample = last("Orientationd", "Spacingd"), last("Spacingd")
        if (
            not resample
            and (before := last("Spacingd", "Orientationd"))
            and len(set(before.spacing_transform.pixdim)) == 1
        ):
            resample = before
        codes, lengths = turn and turn.ornt_transform.axcodes, resample and list(resample.spacing_transform.pixdim)
        return Expectation(
            orientation="".join(codes) if codes and is_orientation("".join(codes)) else None,
            spacing=lengths and [each if each > 0 else None for each in (*lengths, lengths[-1], lengths[-1])[:3]],
            steps=[f"MONAI's step {number}: {steps.in_words(step)}" for number, step in enumerate(own, 1)],
        )

    def image_key(self, data: dict[str, Any]) -> str:
        """That of the network's input."""
        return "image" if "image" in data else self.keys[0]

    def __call__(self, scan: Scan, orientation: str, most_voxels: int) -> tuple[dict[str, Any], list[Move]]:
        """MONAI's data, and what each step did to the first key's grid."""
        data, key, moves = self._read(scan, orientation), self.keys[0], []
        is_lazy = self.transform.lazy is not False  # then MONAI merges the steps' resamplings
        with self.lock:
            for step in [self.transform] if is_lazy else steps_of(self.transform):
                for part in steps_of(step):
                    if stock_name(part) == "Spacingd" and key in keys_of(part):
                        _check_spacing(part.spacing_transform.pixdim, data[key], most_voxels, self._path)
                before = Place.of(data.get(key))
                with blaming(self._path, f"its pre-processing {type(step).__name__} failed"):
                    data = step(data) if is_lazy else transforms.apply_transform(step, data, lazy=False)
                    if not isinstance(data, dict):
                        raise ValueError("it gives several samples, or none")
                moves.append(Move(step, before, Place.of(data.get(key))))
        key = self.image_key(data)
        image = data[key] if isinstance(data[key], MetaTensor) else MetaTensor(torch.as_tensor(data[key]))
        data[key] = image[None] if image.dim() == 3 and image.shape == scan.grid.turned(orientation).size else image
        if data[key].dim() != 4:
            raise ValueError(f"{self._path}: its pre-processing gives {list(image.shape)}, not channels of a volume")
        return data, moves


def _not_undone(normalizer: Any, prediction: Any) -> Any:
    """MONAI 1.6 would scale labels and probabilities back to the scan's intensities. Earlier versions did not."""
    normalizer.pop_transform(prediction)
    return prediction


def _check_spacing(wanted: Any, volume: Any, most_voxels: int, path: Path) -> None:
    if not isinstance(volume, MetaTensor) or volume.dim() != 4:
        return
    spacing = volume.pixdim.tolist()
    target = [new if new > 0 else old for new, old in zip([*wanted, *wanted[-1:], *wanted[-1:]], spacing, strict=False)]
    size = recipes.resampled_size(volume.shape[1:], spacing, target)
    try:
        recipes.check_resampling(spacing, target)
        recipes.check_resampled([*size, len(volume)], spacing, most_voxels)
    except ValueError as error:
        raise ValueError(f"{error}. Check the scan's voxel size, and Spacingd's {by(target)} in {path}") from None
