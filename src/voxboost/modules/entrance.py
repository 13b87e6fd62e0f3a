"""Decides which of a model's modules change class.

The model starts a session. So can each part that holds a volume layer, for when it is called by itself: through
another method of the model, or in a checkpoint's second run.
"""

import contextlib
from collections.abc import Iterator

import torch
from torch import nn

from voxboost.core import kinds, torch_versions
from voxboost.core.settings import Settings
from voxboost.eager import watching
from voxboost.modules import forwards, swap


def enter(model: nn.Module, settings: Settings) -> None:
    leave(model)
    if not watching.is_torch_supported():
        return
    if kinds.uses_pooling_indices(model):
        settings = settings.minding_ties(kinds.index_pools(model))
    options = swap.Options(**settings._asdict())
    _enter(model, options, is_root=True, is_in_watched=False, seen=set())


def _enter(module: nn.Module, options: swap.Options, is_root: bool, is_in_watched: bool, seen: set[int]) -> None:
    if id(module) in seen or isinstance(module, torch.jit.ScriptModule):
        return
    seen.add(id(module))
    can_be_called = forwards.has_forward(type(module)) and not _manages_its_class(module)
    is_transformer = isinstance(module, forwards.TRANSFORMERS)
    is_watched = not is_transformer and (is_root or any(map(kinds.may_take_volumes, module.modules())))
    if can_be_called and (is_watched or is_transformer or (is_in_watched and torch_versions.has_children(module))):
        swap.install(module, options._replace(is_watched=is_watched))
    for child in module.children():
        _enter(child, options, is_root and not can_be_called, is_watched if can_be_called else is_in_watched, seen)


def leave(model: nn.Module) -> None:
    for module in model.modules():
        swap.uninstall(module)


@contextlib.contextmanager
def entered_for_now(model: nn.Module, settings: Settings) -> Iterator[None]:
    """Unless it is accelerated already."""
    with contextlib.ExitStack() as stack:
        if not any(isinstance(each, swap.Accelerated) for each in model.modules()):
            stack.callback(leave, model)
            enter(model, settings)
        yield


def settings_of(model: nn.Module, otherwise: Settings | None = None) -> Settings:
    """Those that it was accelerated with, or `otherwise`; less whatever any of its parts has turned off."""
    own = model._voxboost_options.settings if isinstance(model, swap.Accelerated) else otherwise or Settings()
    given = [own, *(each._voxboost_options.settings for each in model.modules() if isinstance(each, swap.Accelerated))]
    winograd = all(each.winograd for each in given) and not kinds.uses_pooling_indices(model)
    return Settings(winograd, all(each.channels_last for each in given), own.precision, gpu=own.gpu)


def _manages_its_class(module: nn.Module) -> bool:
    return isinstance(module, (torch.fx.GraphModule, nn.modules.lazy.LazyModuleMixin)) or "forward" in vars(module)
