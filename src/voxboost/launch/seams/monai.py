"""Hooks MONAI's `sliding_window_inference`, which its inferers call too."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

from voxboost.core.settings import Settings
from voxboost.launch.seams import gpus
from voxboost.launch.seams.patching import Patch

_NAME = "sliding_window_inference"


def install(module: Any, settings: Settings, gpu: bool) -> Callable[[], None]:
    patch = Patch(module, _NAME)
    signature = inspect.signature(patch.stock)

    @functools.wraps(patch.stock)
    def slide(*args: Any, **kwargs: Any) -> Any:
        if not patch.is_on:
            return patch.stock(*args, **kwargs)
        given = signature.bind(*args, **kwargs)
        if not gpu and _uses_gpu(given.arguments):
            return patch.stock(*args, **kwargs)
        from voxboost.integrations import monai_windows

        result = monai_windows.blended(given, settings)
        # In MONAI's own loop the network is still accelerated, as any module is.
        return patch.stock(*given.args, **given.kwargs) if result is None else result

    unpatch = patch.apply(slide)
    _replace_in_monai(patch.stock, slide)

    def undo() -> None:
        unpatch()
        _replace_in_monai(slide, patch.stock)

    return undo


def _uses_gpu(arguments: dict[str, Any]) -> bool:
    places = getattr(arguments["inputs"], "device", None), arguments.get("sw_device"), arguments.get("device")
    return any(map(gpus.is_gpu, places))


def _replace_in_monai(old: Any, new: Any) -> None:
    """In its modules that have taken the function by name."""
    for name, module in list(sys.modules.items()):
        if name.startswith("monai.") and getattr(module, "__dict__", {}).get(_NAME) is old:
            setattr(module, _NAME, new)
