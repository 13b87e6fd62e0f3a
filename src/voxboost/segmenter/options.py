"""A `Segmenter`'s options, checked and in one form. None stands for one that was not given."""

import math
import numbers
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from voxboost.core.given import is_positive, lengths, listed
from voxboost.core.settings import Settings
from voxboost.scans import label_names
from voxboost.scans.expectations import NORMALISATIONS
from voxboost.scans.orientation.evidence import is_orientation
from voxboost.scans.scan import MOST_VOXELS
from voxboost.windows import labelling

_MOST_OVERLAP = 0.9


class Options(NamedTuple):
    models: list[str]
    configuration: list[str] | None = None
    folds: list[str] | None = None
    checkpoint: str | None = None
    any_trainer: bool = False
    postprocessing: bool = True
    patch: tuple[int, ...] | None = None
    weights: Path | None = None
    spacing: tuple[float, ...] | None = None
    window: list[float] | None = None
    normalise: str | None = None
    regions: tuple[int, ...] | None = None
    labels: dict[int, str] | None = None
    mirror: bool | None = None
    overlap: float | None = None
    orientation: str | None = None  # a code, "stored" or "auto"
    device: str = "cpu"
    precision: str | None = None
    max_voxels: int = MOST_VOXELS
    model_axes: str | None = None

    @classmethod
    def checked(cls, model: Any, given: Mapping[str, Any]) -> "Options":
        return cls(
            _models(model), **{name: _CHECKS[name](name, value) for name, value in given.items() if value is not None}
        )

    @property
    def named_orientation(self) -> str | None:
        return None if self.orientation == "auto" else self.orientation


def _models(model: Any) -> list[str]:
    if not (models := listed(model)) or not all(isinstance(each, (str, os.PathLike, int)) for each in models):
        raise TypeError(
            f"the model must be a path, a dataset's number or 'module:factory', not {type(model).__name__}. "
            "voxboost.segment takes a torch.nn.Module"
        )
    return list(dict.fromkeys(os.path.expanduser(str(each) if isinstance(each, int) else each) for each in models))


def _names(name: str, value: Any) -> list[str]:
    if not (values := listed(value)) or not all(isinstance(each, (str, numbers.Integral)) for each in values):
        raise ValueError(f"{name} must be one or more names or numbers, not {value!r}")
    return list(dict.fromkeys(map(str, values)))


def _of_type(kind: Any, description: str) -> Callable[[str, Any], Any]:
    def check(name: str, value: Any) -> Any:
        if not isinstance(value, kind):
            raise TypeError(f"{name} must be {description}, not {value!r}")
        return value

    return check


def _patch(name: str, value: Any) -> tuple[int, ...]:
    if not 1 <= len(values := listed(value)) <= 3 or not all(is_positive(each, numbers.Integral) for each in values):
        raise ValueError(f"--{name} takes one size or three, or two in 2D, each a positive whole number, not {value!r}")
    return tuple(map(int, values))


def _axes(name: str, value: Any) -> str:
    if value not in ("xyz", "zyx"):
        raise ValueError(f"{name} must be 'xyz' or 'zyx', not {value!r}")
    return str(value)


def _count(name: str, value: Any) -> int:
    if not is_positive(value, numbers.Real):
        raise ValueError(f"{name} must be a positive number, not {value!r}")
    return int(value)


def _window(name: str, value: Any) -> list[float]:
    values = listed(value)
    are_numbers = len(values) == 2 and all(isinstance(each, numbers.Real) for each in values)
    if not are_numbers or not -math.inf < values[0] < values[1] < math.inf:
        raise ValueError(f"--{name} takes the lowest value and then the highest, such as -175 250")
    return list(map(float, values))


def _overlap(name: str, value: Any) -> float:
    if not isinstance(value, numbers.Real) or not 0 <= float(value) <= _MOST_OVERLAP:
        raise ValueError(f"{name} must be a number from 0 to {_MOST_OVERLAP}, not {value!r}")
    return float(value)


def _orientation(name: str, value: Any) -> str:
    if value in ("stored", "auto"):
        return str(value)
    if not isinstance(value, str) or not is_orientation(value.upper()):
        raise ValueError(f"{name} must be 'stored', 'auto' or three directions such as RAS or LPS, not {value!r}")
    return value.upper()


def _normalisation(name: str, value: Any) -> str:
    if value not in list(NORMALISATIONS):
        raise ValueError(f"{name} must be one of {', '.join(NORMALISATIONS)}, not {value!r}")
    return str(value)


def _path(name: str, value: Any) -> Path:
    return Path(_of_type((str, os.PathLike), "a path")(name, value))


def _labels(name: str, value: Any) -> dict[int, str]:
    if isinstance(value, Mapping):
        return label_names.checked(list(value.items()))
    return label_names.read(Path(_of_type((str, os.PathLike), "a path, or a dict from numbers to names")(name, value)))


_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    **dict.fromkeys(("configuration", "folds"), _names),
    **dict.fromkeys(("any_trainer", "postprocessing", "mirror"), _of_type(bool, "True or False")),
    "checkpoint": _of_type(str, "a file's name"),
    "patch": _patch,
    "model_axes": _axes,
    "weights": _path,
    "spacing": lengths,
    "window": _window,
    "normalise": _normalisation,
    "regions": lambda _, value: tuple(labelling.region_labels(value)),
    "labels": _labels,
    "overlap": _overlap,
    "orientation": _orientation,
    "device": lambda _, value: str(value),
    "precision": lambda name, value: Settings().updated({name: value}).precision,
    "max_voxels": _count,
}
