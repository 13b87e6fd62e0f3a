"""A stand-in for MONAI's `SlidingWindowInferer`."""

import inspect
from typing import Any

import torch
from monai import inferers
from torch import nn

from voxboost.core import ledger
from voxboost.core.messages import cause
from voxboost.core.settings import Settings
from voxboost.eager import watching
from voxboost.integrations import monai_tiling, monai_windows
from voxboost.windows.ensemble import ready, settings_of

_ATTRIBUTES = (*(name for name in monai_tiling.ARGUMENTS if name not in ("inputs", "predictor")), "cpu_thresh")


class SlidingWindowInferer(inferers.SlidingWindowInferer):
    """MONAI's arguments, windows and results. It accelerates the network, and leaves unusual calls to MONAI's loop."""

    def __call__(self, inputs: torch.Tensor, network: Any, *args: Any, **kwargs: Any) -> Any:
        runnable, owner = ready(network), getattr(network, "__self__", network)
        if (
            not args
            and not kwargs
            and isinstance(inputs, torch.Tensor)
            and (call := self._as_function(inputs, runnable))
        ):
            slide, given = call
            if (result := monai_windows.blended(given, slide, Settings())) is not None:
                return result
            runnable = given.arguments["predictor"]
        settings = settings_of(owner) if isinstance(owner, nn.Module) else Settings()
        result = super().__call__(inputs, lambda *a, **k: watching.call(runnable, a, k, settings), *args, **kwargs)
        return (
            result.contiguous() if isinstance(result, torch.Tensor) and vars(self).get("sw_batch_size") != 1 else result
        )

    def _as_function(self, inputs: torch.Tensor, network: Any) -> tuple[Any, inspect.BoundArguments] | None:
        """The call of `sliding_window_inference` that MONAI's inferer would make."""
        try:
            if missing := [name for name in _ATTRIBUTES if name not in vars(self)]:
                raise AttributeError(f"its inferer has no {missing[0]}")
            slide = inspect.unwrap(inferers.sliding_window_inference)
            signature = inspect.signature(slide)
            options = {name: value for name, value in vars(self).items() if name in signature.parameters}
            if self.device is None and self.cpu_thresh is not None and inputs.shape[2:].numel() > self.cpu_thresh:
                options["device"] = "cpu"
            return slide, signature.bind(inputs, predictor=network, **options)
        except (AttributeError, TypeError) as error:
            ledger.warn_once(f"leaves the sliding window to MONAI: {cause(error)}")
            return None
