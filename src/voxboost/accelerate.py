"""`accelerate` and `restore`."""

from typing import Any, TypeVar, cast, overload

import torch
from torch import nn

from voxboost.core.settings import Settings
from voxboost.graph import entrance as graphs
from voxboost.integrations.nnunet import predictor as predictors
from voxboost.modules import entrance as modules

_Model = TypeVar("_Model")


@overload
def accelerate(
    model: torch.export.ExportedProgram,
    *,
    winograd: bool = True,
    channels_last: bool = True,
    precision: str = "float32",
) -> nn.Module: ...
@overload
def accelerate(
    model: _Model, *, winograd: bool = True, channels_last: bool = True, precision: str = "float32"
) -> _Model: ...
def accelerate(model: Any, *, winograd: bool = True, channels_last: bool = True, precision: str = "float32") -> Any:
    """Moves the layers of a model, or of an `nnUNetPredictor`, onto voxboost's kernels, in place, and returns it.

    TorchScript and exported programs cannot be changed, so for those it returns a module to call instead.
    Calling it again applies the new options.

    Args:
        winograd: False keeps every convolution direct. That is slower, and rounds a few times less.
        channels_last: False hands on each layer's result in the layout that PyTorch would.
        precision: "half" makes inference on a CPU faster, and about as accurate as float16 is on a GPU.
    """
    settings = Settings().updated({"winograd": winograd, "channels_last": channels_last, "precision": precision})
    if predictors.accepts(model):
        return predictors.enter(model, settings)
    if graphs.accepts(model):
        return graphs.enter(model, settings)
    _check_model(model, "accelerate")
    modules.enter(model, settings)
    return model


def restore(model: _Model) -> _Model:
    """Puts a model's stock classes back, in place, and returns it; or returns the module that it stands in for."""
    if predictors.accepts(model):
        return predictors.leave(model)
    _check_model(model, "restore")
    modules.leave(cast(nn.Module, model))
    return cast(_Model, graphs.leave(cast(nn.Module, model)))


def _check_model(model: object, function: str) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{function} takes a torch.nn.Module, not {type(model).__name__}")
