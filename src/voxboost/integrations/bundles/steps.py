"""Takes MONAI's composed transforms apart."""

import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy
import torch
from monai import transforms

TRUTH = "label"  # MONAI's key for the ground truth, which some bundles load to score themselves


def steps_of(transform: Any) -> Iterator[Any]:
    if type(transform) is transforms.Compose:
        for step in transform.transforms:
            yield from steps_of(step)
    elif transform is not None:
        yield transform


def remove(transform: Any, is_unwanted: Callable[[Any], bool]) -> None:
    """In place, since an `Invertd` holds the same object."""
    if type(transform) is transforms.Compose:
        transform.transforms = tuple(step for step in transform.transforms if not is_unwanted(step))
        for step in transform.transforms:
            remove(step, is_unwanted)


def stock_name(step: Any) -> str | None:
    """If it is MONAI's own, and not a bundle's class of that name."""
    name = type(step).__name__
    return name if getattr(transforms, name, None) is type(step) else None


def keys_of(step: Any) -> list[str]:
    keys = getattr(step, "keys", ())
    return list(keys) if isinstance(keys, (list, tuple)) else []


def writes_files(step: Any) -> bool:
    return isinstance(step, transforms.SaveImaged) or bool(re.search("Save|Write", type(step).__name__))


def excuse_truth(step: Any) -> None:
    if TRUTH in keys_of(step):
        step.allow_missing_keys = True


def in_words(step: Any) -> str:
    """Its class and its plain settings, with those of the transforms that it holds."""
    holders = (
        [step, *(each for each in vars(step).values() if isinstance(each, transforms.Transform))]
        if hasattr(step, "__dict__")
        else []
    )
    settings = {name: _plain(value) for each in holders for name, value in vars(each).items() if name[0] != "_"}
    listed = (
        f"{name}={text}" for name, text in settings.items() if text and name not in ("keys", "allow_missing_keys")
    )
    return f"{type(step).__name__}({', '.join(listed)})"


def _plain(value: Any) -> str | None:
    value = value.tolist() if isinstance(value, (numpy.ndarray, torch.Tensor)) else value
    if isinstance(value, (list, tuple)):
        return f"[{', '.join(map(str, parts))}]" if all(parts := list(map(_plain, value))) else None
    return str(value) if isinstance(value, (int, float, str)) else None
