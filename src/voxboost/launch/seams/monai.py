"""Hooks MONAI's `sliding_window_inference`, which its inferers call too."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from voxboost.core import ledger
from voxboost.core.messages import cause
from voxboost.core.settings import Settings
from voxboost.integrations.arguments import bound_arguments
from voxboost.launch.seams import gpus
from voxboost.launch.seams.patching import Patch

_NAME = "sliding_window_inference"


def install(module: Any, settings: Settings) -> Callable[[], None]:
    patch = Patch(module, _NAME)

    @functools.wraps(patch.stock)
    def slide(*args: Any, **kwargs: Any) -> Any:
        given = bound_arguments(patch.stock, args, kwargs) if patch.is_on else None
        if given is None or (not settings.gpu and _uses_gpu(given.arguments)):
            return patch.stock(*args, **kwargs)
        try:
            from voxboost.integrations import monai_windows
        except Exception as error:
            ledger.warn_once(f"leaves the sliding window to MONAI: {cause(error)}")
            return patch.stock(*args, **kwargs)
        result = monai_windows.blended(given, patch.stock, settings)
        # In MONAI's own loop the network is still accelerated, as any module is.
        return patch.stock(*given.args, **given.kwargs) if result is None else result

    unpatch = patch.apply(slide)
    _replace_in_monai(patch.stock, slide)

    def undo() -> None:
        unpatch()
        _replace_in_monai(slide, patch.stock)

    return undo


def _uses_gpu(arguments: dict[str, Any]) -> bool:
    places = getattr(arguments.get("inputs"), "device", None), arguments.get("sw_device"), arguments.get("device")
    return any(map(gpus.names_gpu, places))


def _replace_in_monai(old: Any, new: Any) -> None:
    """In its modules that have taken the function by name."""
    for name, module in list(sys.modules.items()):
        if name.startswith("monai.") and getattr(module, "__dict__", {}).get(_NAME) is old:
            setattr(module, _NAME, new)
