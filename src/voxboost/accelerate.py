"""`accelerate` and `restore`."""

from typing import Any, TypeVar, overload

import torch
from torch import nn

from voxboost.graph import entrance as graphs
from voxboost.graph.optimiser import Settings
from voxboost.modules import entrance as modules

_Model = TypeVar("_Model", bound=nn.Module)


@overload
def accelerate(model: _Model, *, winograd: bool = True, channels_last: bool = True) -> _Model: ...
@overload
def accelerate(
    model: torch.export.ExportedProgram, *, winograd: bool = True, channels_last: bool = True
) -> nn.Module: ...
def accelerate(model: Any, *, winograd: bool = True, channels_last: bool = True) -> nn.Module:
    """Moves a model's 3D layers onto voxboost's kernels, in place, and returns it.

    TorchScript and exported programs cannot be changed, so for those it returns a module to call instead.
    Calling it again applies the new options.

    Args:
        winograd: False keeps every convolution direct. That is slower, but keeps exact zeros and ties.
        channels_last: False hands on each layer's result in the layout that PyTorch would.
    """
    for name, value in (("winograd", winograd), ("channels_last", channels_last)):
        if not isinstance(value, bool):
            raise TypeError(f"{name} must be True or False, not {value!r}")
    if graphs.accepts(model):
        return graphs.enter(model, Settings(winograd, channels_last))
    _check_model(model, "accelerate")
    modules.enter(model, winograd, channels_last)
    return model


def restore(model: _Model) -> _Model:
    """Puts a model's stock classes back, in place, and returns it; or returns the module that it stands in for."""
    _check_model(model, "restore")
    modules.leave(model)
    return graphs.leave(model)  # type: ignore[return-value]


def _check_model(model: object, function: str) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{function} takes a torch.nn.Module, not {type(model).__name__}")
