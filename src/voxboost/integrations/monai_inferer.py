"""A stand-in for MONAI's `SlidingWindowInferer`."""

import inspect
from typing import Any

import torch
from monai import inferers
from torch import nn

from voxboost.core.settings import Settings
from voxboost.eager import watching
from voxboost.integrations import monai_windows
from voxboost.windows.ensemble import ready, settings_of

_SIGNATURE = inspect.signature(inferers.sliding_window_inference)


class SlidingWindowInferer(inferers.SlidingWindowInferer):
    """MONAI's arguments, windows and results. It accelerates the network, and leaves unusual calls to MONAI's loop."""

    def __call__(self, inputs: torch.Tensor, network: Any, *args: Any, **kwargs: Any) -> Any:
        runnable, owner = ready(network), getattr(network, "__self__", network)
        if not args and not kwargs and isinstance(inputs, torch.Tensor):
            options = {name: value for name, value in vars(self).items() if name in _SIGNATURE.parameters}
            if self.device is None and self.cpu_thresh is not None and inputs.shape[2:].numel() > self.cpu_thresh:
                options["device"] = "cpu"
            given = _SIGNATURE.bind(inputs, predictor=runnable, **options)
            if (result := monai_windows.blended(given, Settings())) is not None:
                return result
            runnable = given.arguments["predictor"]
        settings = settings_of(owner) if isinstance(owner, nn.Module) else Settings()
        result = super().__call__(inputs, lambda *a, **k: watching.call(runnable, a, k, settings), *args, **kwargs)
        return result.contiguous() if isinstance(result, torch.Tensor) and self.sw_batch_size > 1 else result
