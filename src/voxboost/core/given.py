"""Checks of the numbers that a user gives as options."""

import math
import numbers
from typing import Any

import numpy
import torch


def listed(value: Any) -> list[Any]:
    if isinstance(value, (numpy.ndarray, torch.Tensor)):
        return value.reshape(-1).tolist()
    return list(value) if isinstance(value, (list, tuple, range)) else [value]


def is_positive(value: Any, kind: type) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool) and 0 < value < math.inf  # type: ignore[operator]


def sizes(name: str, value: Any) -> tuple[int, ...]:
    if len(values := listed(value)) not in (1, 3) or not all(is_positive(each, numbers.Integral) for each in values):
        raise ValueError(f"{name} must be one or three positive whole numbers, not {value!r}")
    return tuple(map(int, values)) * (3 // len(values))


def lengths(name: str, value: Any) -> tuple[float, ...]:
    if len(values := listed(value)) not in (1, 3) or not all(is_positive(each, numbers.Real) for each in values):
        raise ValueError(f"{name} must be one or three positive lengths in millimetres, not {value!r}")
    return tuple(map(float, values)) * (3 // len(values))
