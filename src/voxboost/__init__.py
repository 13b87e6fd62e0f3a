"""Makes PyTorch's 3D networks several times faster on a CPU: `model = voxboost.accelerate(model)`."""

from voxboost import functional
from voxboost.accelerate import accelerate, restore
from voxboost.explain import explain

__all__ = ["accelerate", "explain", "functional", "restore"]
__version__ = "0.1.0"
