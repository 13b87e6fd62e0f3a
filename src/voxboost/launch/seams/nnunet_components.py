"""Hooks nnU-Net's search for a mask's largest component, whose time grows with the square of the number of specks."""

from collections.abc import Callable
from typing import Any

from voxboost.core import ledger
from voxboost.core.settings import Settings
from voxboost.launch.seams.patching import Patch


def install(module: Any, settings: Settings, gpu: bool) -> Callable[[], None]:
    patch = Patch(module, "remove_all_but_largest_component")
    if not patch.stock.__module__.startswith("acvl_utils."):
        raise ValueError("it finds components in a way of its own")

    def largest(mask: Any, *args: Any, **kwargs: Any) -> Any:
        if args or kwargs or not patch.is_on or mask.dtype != bool or mask.ndim != 3:
            return patch.stock(mask, *args, **kwargs)
        from voxboost.integrations.nnunet.components import largest_components

        ledger.note(ledger.ACCELERATED, "nnU-Net's connected components")
        return largest_components(mask)

    return patch.apply(largest)
