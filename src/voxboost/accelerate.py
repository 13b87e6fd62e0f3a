"""`accelerate` and `restore`."""

from typing import TypeVar

import torch
from torch import nn

from voxboost.modules import entrance

_Model = TypeVar("_Model", bound=nn.Module)


def accelerate(model: _Model, *, winograd: bool = True, channels_last: bool = True) -> _Model:
    """Moves a model's 3D layers onto voxboost's kernels, in place, and returns it.

    Calling it again applies the new options.

    Args:
        winograd: False keeps every convolution direct. That is slower, but keeps exact zeros and ties.
        channels_last: False hands on each layer's result in the layout that PyTorch would.
    """
    _check_model(model, "accelerate")
    for name, value in (("winograd", winograd), ("channels_last", channels_last)):
        if not isinstance(value, bool):
            raise TypeError(f"{name} must be True or False, not {value!r}")
    if isinstance(model, torch.jit.ScriptModule):
        raise TypeError("accelerate cannot enter a TorchScript module: pass the model that it was made from")
    entrance.enter(model, winograd, channels_last)
    return model


def restore(model: _Model) -> _Model:
    """Puts a model's stock classes back, in place, and returns it."""
    _check_model(model, "restore")
    entrance.leave(model)
    return model


def _check_model(model: object, function: str) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{function} takes a torch.nn.Module, not {type(model).__name__}")
