"""Decides which of a model's modules change class.

The model starts a session. So can each part that holds a volume layer, for when it is called by itself: through
another method of the model, or in a checkpoint's second run.
"""

import types
from typing import Any

import torch
from torch import nn

from voxboost.core.settings import Settings
from voxboost.modules import forwards, swap

_VOLUME_LAYERS = (
    *(nn.Conv3d, nn.ConvTranspose3d, nn.BatchNorm3d, nn.InstanceNorm3d, nn.GroupNorm, nn.Bilinear, nn.Upsample),
    *(nn.MaxPool3d, nn.AdaptiveMaxPool3d, nn.AvgPool3d, nn.AdaptiveAvgPool3d),
)


def enter(model: nn.Module, settings: Settings) -> None:
    leave(model)
    options = swap.Options(settings.winograd and not uses_pooling_indices(model), settings.channels_last)
    _enter(model, options, is_root=True, is_in_watched=False, seen=set())


def _enter(module: nn.Module, options: swap.Options, is_root: bool, is_in_watched: bool, seen: set[int]) -> None:
    if id(module) in seen or isinstance(module, torch.jit.ScriptModule):
        return
    seen.add(id(module))
    can_be_called = forwards.has_forward(type(module)) and not _manages_its_class(module)
    is_transformer = isinstance(module, forwards.TRANSFORMERS)
    is_watched = not is_transformer and (is_root or any(map(_is_volume_layer, module.modules())))
    if can_be_called and (is_watched or is_transformer or (is_in_watched and module._modules)):
        swap.install(module, options._replace(is_watched=is_watched))
    for child in module.children():
        _enter(child, options, is_root and not can_be_called, is_watched if can_be_called else is_in_watched, seen)


def leave(model: nn.Module) -> None:
    for module in model.modules():
        swap.uninstall(module)


def settings_of(model: nn.Module) -> Settings:
    """The most careful of those that its parts were accelerated with, or would be."""
    given = [each._voxboost_options for each in model.modules() if isinstance(each, swap.Accelerated)]
    winograd = all(each.winograd for each in given) and not uses_pooling_indices(model)
    return Settings(winograd, all(each.channels_last for each in given))


def _manages_its_class(module: nn.Module) -> bool:
    return isinstance(module, (torch.fx.GraphModule, nn.modules.lazy.LazyModuleMixin)) or "forward" in vars(module)


def _is_volume_layer(module: nn.Module) -> bool:
    if isinstance(module, (*_VOLUME_LAYERS, torch.jit.ScriptModule)):
        return True
    return any(not nn.parameter.is_lazy(each) and each.dim() == 5 for each in module.parameters(recurse=False))


def uses_pooling_indices(model: nn.Module) -> bool:
    """Winograd's rounding breaks ties between equal values, which moves the indices of a max pooling.

    That must be known before the first convolution runs. Where this look misses it, the session warns.
    """
    if any(getattr(each, "return_indices", False) or isinstance(each, nn.MaxUnpool3d) for each in model.modules()):
        return True
    classes = {
        base for each in model.modules() for base in type(each).__mro__ if not base.__module__.startswith("torch.")
    }
    return any(
        _mentions_indices(getattr(member, "__code__", None)) for base in classes for member in vars(base).values()
    )


def _mentions_indices(thing: Any) -> bool:
    if isinstance(thing, types.CodeType):
        return _mentions_indices((*thing.co_names, *thing.co_consts))
    if isinstance(thing, tuple):
        return any(map(_mentions_indices, thing))
    return isinstance(thing, str) and thing in ("return_indices", "max_unpool3d", "max_pool3d_with_indices")
