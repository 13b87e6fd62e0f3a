"""The post-processing that nnU-Net chose and saved: keeping the largest component of some labels."""

import pickle
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy

from voxboost.integrations.nnunet import validation
from voxboost.integrations.nnunet.components import largest_components
from voxboost.integrations.nnunet.labels import number
from voxboost.integrations.nnunet.plans import Unsupported

_STEP = "remove_all_but_largest_component_from_segmentation"


class _Unpickler(pickle.Unpickler):
    """Knows the one step and NumPy's numbers, so the file cannot run code."""

    def find_class(self, module: str, name: str) -> Any:
        if name == _STEP:
            return name
        if (module, name) == ("numpy", "dtype"):
            return numpy.dtype
        if module.startswith("numpy.") and name == "scalar":
            return lambda dtype, data: numpy.frombuffer(data, dtype)[0].item()
        raise Unsupported(f"the post-processing {name} is not supported; --no-postprocessing leaves it out")


class Postprocessing(NamedTuple):
    steps: Sequence[tuple[list[int], int]]  # labels, and the background that their smaller parts become

    def apply(self, labels: numpy.ndarray) -> numpy.ndarray:
        for chosen, background in self.steps:
            mask = numpy.isin(numpy.arange(int(labels.max()) + 1), chosen)[labels]
            labels[mask & ~largest_components(mask)] = background
        return labels


def find(folder: Path, folds: Sequence[str]) -> Path | None:
    own = [folder / "postprocessing.pkl", folder / f"crossval_results_folds_{'_'.join(folds)}" / "postprocessing.pkl"]
    others = sorted(folder.glob("crossval_results_folds_*/postprocessing.pkl"))
    if (found := next((path for path in own if path.is_file()), None)) or len(others) < 2:
        return found or next(iter(others), None)
    raise ValueError(f"{folder} has several postprocessing.pkl files: copy one to the top, or pass --no-postprocessing")


def find_for_ensemble(folders: Sequence[Path]) -> Path | None:
    """nnU-Net names an ensemble's folder after its members and their folds."""
    names = sorted(folder.name for folder in folders)
    saved = sorted(folders[0].parent.glob("ensembles/ensemble___*/postprocessing.pkl"))
    return next((path for path in saved if sorted(path.parent.name.split("___")[1:-1]) == names), None)


def load(path: Path) -> Postprocessing:
    with open(path, "rb") as file, validation.blaming(path):
        try:
            steps, settings = _Unpickler(file).load()
            is_whole = list(steps) == [_STEP] * len(settings)
        except Unsupported:
            raise
        except Exception:
            is_whole = False
        if not is_whole:
            raise ValueError("it is cut short or damaged; --no-postprocessing leaves it out")
        return Postprocessing([(_flat(each["labels_or_regions"]), _background(each)) for each in settings])


def _background(settings: Mapping[str, Any]) -> int:
    if (label := number("background_label", settings.get("background_label", 0))) > 255:
        raise Unsupported(f"a background_label of {label} is not supported; --no-postprocessing leaves it out")
    return label


def _flat(labels: Any) -> list[int]:
    if isinstance(labels, (list, tuple)):
        return [each for item in labels for each in _flat(item)]
    return [number("a label", labels)]
