"""Hooks nnU-Net's search for a mask's largest component, whose time grows with the square of the number of specks."""

from collections.abc import Callable
from typing import Any

import numpy

from voxboost.core import ledger
from voxboost.core.settings import Settings
from voxboost.integrations.nnunet import components
from voxboost.launch.seams.patching import Patch


def install(module: Any, settings: Settings) -> Callable[[], None]:
    patch = Patch(module, "remove_all_but_largest_component")
    if not patch.stock.__module__.startswith("acvl_utils."):
        raise ValueError("it finds components in a way of its own")

    def largest(*args: Any, **kwargs: Any) -> Any:
        mask: Any = args[0] if len(args) == 1 else None
        is_plain = type(mask) is numpy.ndarray and mask.dtype == bool and mask.ndim == 3
        if kwargs or not (patch.is_on and is_plain):
            return patch.stock(*args, **kwargs)
        if reason := components.mismatch(patch.stock):
            ledger.warn_once(f"leaves some steps to nnU-Net: {reason}")
            return patch.stock(mask)
        ledger.note(ledger.ACCELERATED, "nnU-Net's connected components")
        return components.largest_components(mask)

    return patch.apply(largest)
