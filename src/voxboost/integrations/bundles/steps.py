"""Takes MONAI's composed transforms apart."""

import re
from collections.abc import Callable, Iterator
from typing import Any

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
