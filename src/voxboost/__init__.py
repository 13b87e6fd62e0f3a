"""Makes PyTorch's 3D networks several times faster on a CPU: `model = voxboost.accelerate(model)`."""

import importlib
from typing import Any

from voxboost import functional
from voxboost.accelerate import accelerate, restore
from voxboost.explain import explain
from voxboost.windows.segment import segment

__all__ = ["accelerate", "explain", "functional", "restore", "segment"]
__version__ = "0.1.0"


def __getattr__(name: str) -> Any:
    if name == "SlidingWindowInferer":  # only those who ask for it need MONAI
        from voxboost.integrations.monai_inferer import SlidingWindowInferer

        return SlidingWindowInferer
    if name == "distributed":
        return importlib.import_module("voxboost.distributed")
    raise AttributeError(f"module 'voxboost' has no attribute {name!r}")
