"""`accelerate` and `restore`."""

from typing import TypeVar

import torch
from torch import nn

from voxboost.modules import inspection, swap
from voxboost.modules.options import Options

_Model = TypeVar("_Model", bound=nn.Module)


def accelerate(model: _Model, *, winograd: bool = True, channels_last: bool = True) -> _Model:
    """Moves a model's 3D layers onto voxboost's kernels, in place, and returns it.

    Calling it again applies the new options, and takes in any layers added since.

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
    restore(model)
    modules = [module for module in model.modules() if not _is_sealed(module)]
    names = {id(module): inspection.names_used(module, swap.replaced_base(module)) for module in modules}
    # Winograd's rounding breaks ties between equal values, which moves the indices of a max pooling.
    winograd = winograd and not any(inspection.uses_pooling_indices(module, names[id(module)]) for module in modules)
    for module in modules:
        strict = channels_last and (inspection.depends_on_layout(names[id(module)]) or _calls_sealed(module))
        holds_layers = any(swap.replaced_base(each) for each in module.modules()) and _has_forward(module)
        if swap.replaced_base(module) or (channels_last and holds_layers) or (strict and _has_forward(module)):
            swap.install(module, Options(winograd, channels_last, strict))
    return model


def restore(model: _Model) -> _Model:
    """Puts a model's stock classes back, in place, and returns it."""
    _check_model(model, "restore")
    for module in model.modules():
        swap.uninstall(module)
    return model


def _check_model(model: object, function: str) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{function} takes a torch.nn.Module, not {type(model).__name__}")


def _has_forward(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def _is_sealed(module: nn.Module) -> bool:
    """Whether the module manages its own class or `forward`, so that we must leave both alone."""
    managed = (torch.jit.ScriptModule, torch.fx.GraphModule, nn.modules.lazy.LazyModuleMixin)
    return isinstance(module, managed) or "forward" in vars(module)


def _calls_sealed(module: nn.Module) -> bool:
    return any(_is_sealed(child) or (not _has_forward(child) and _calls_sealed(child)) for child in module.children())
