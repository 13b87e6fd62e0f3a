"""Accelerates each `nnUNetPredictor` as it is made, which is after a tool has made its own changes to the class."""

import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any

from voxboost.core import ledger
from voxboost.core.messages import cause
from voxboost.core.settings import Settings
from voxboost.launch.seams.patching import Patch

_NEEDED = ("plans_manager", "configuration_manager", "network", "device", "perform_everything_on_device")


def install(module: Any, settings: Settings) -> Callable[[], None]:
    patch = Patch(module.nnUNetPredictor, "__init__")
    if missing := [name for name in _NEEDED if name not in inspect.unwrap(patch.stock).__code__.co_names]:
        raise ValueError(f"its predictor has no {missing[0]}")
    made: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    @functools.wraps(patch.stock)
    def initialise(self: Any, *args: Any, **kwargs: Any) -> None:
        patch.stock(self, *args, **kwargs)
        if not patch.is_on:
            return
        try:
            from voxboost.integrations.nnunet import predictor  # nnU-Net's workers import it too, and make none

            made[id(self)] = predictor.enter(self, settings)
        except Exception as error:  # a tool's subclass may refuse to be subclassed
            ledger.warn_once(f"leaves {type(self).__name__} as it is: {cause(error)}")

    unpatch = patch.apply(initialise)

    def undo() -> None:
        unpatch()
        for each in list(made.values()):
            from voxboost.integrations.nnunet import predictor

            predictor.leave(each)

    return undo
