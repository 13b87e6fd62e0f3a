"""Decides which of a model's modules change class, and with what options."""

import torch
from torch import nn

from voxboost.modules import inspection, swap
from voxboost.modules.options import Options
from voxboost.modules.sequential import is_patched

_CONTAINERS = (nn.ModuleList, nn.ModuleDict)


def enter(model: nn.Module, winograd: bool, channels_last: bool) -> None:
    leave(model)
    modules = [module for module in model.modules() if not _is_sealed(module)]
    names = {id(module): inspection.names_used(module, swap.replaced_base(module)) for module in modules}
    # Winograd's rounding breaks ties between equal values, which moves the indices of a max pooling.
    winograd = winograd and not any(inspection.uses_pooling_indices(module, names[id(module)]) for module in modules)
    for module in modules:
        recomputes = channels_last and inspection.recomputes(names[id(module)])
        depends = inspection.depends_on_layout(names[id(module)]) or _calls_sealed(module)
        strict = recomputes or (channels_last and depends and swap.has_forward(type(module)))
        holds_layers = isinstance(module, _CONTAINERS) or any(map(swap.replaced_base, module.modules()))
        if swap.replaced_base(module) or (channels_last and holds_layers) or strict:
            swap.install(module, Options(winograd, channels_last, strict, recomputes))


def leave(model: nn.Module) -> None:
    for module in model.modules():
        swap.uninstall(module)


def uses_winograd(model: nn.Module) -> bool:
    """False if any part was accelerated without it."""
    return all(each._voxboost_options.winograd for each in model.modules() if isinstance(each, swap.Accelerated))


def _is_sealed(module: nn.Module) -> bool:
    """Whether the module manages its own class or methods, so that we must leave both alone."""
    managed = (torch.jit.ScriptModule, torch.fx.GraphModule, nn.modules.lazy.LazyModuleMixin)
    return isinstance(module, managed) or is_patched(module)


def _calls_sealed(module: nn.Module) -> bool:
    children = module.children()
    return any(_is_sealed(child) or (not swap.has_forward(type(child)) and _calls_sealed(child)) for child in children)


def _adopt(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """A module added later would otherwise meet channels-last tensors with its code unread."""
    if not isinstance(parent, swap.Accelerated) or child is None or isinstance(child, swap.Accelerated):
        return
    options = parent._voxboost_options
    enter(child, options.winograd, options.channels_last)
    if _is_sealed(child) and options.channels_last:
        swap.install(parent, options._replace(strict=True))


nn.modules.module.register_module_module_registration_hook(_adopt)
