"""Ways into a session for modules that keep their class, under `voxboost.enable`. Results have stock's layout."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from voxboost.core import kinds, ledger, torch_graphs, torch_versions
from voxboost.core.settings import Settings
from voxboost.core.stand_in import StandIn
from voxboost.eager import watching
from voxboost.graph.entrance import OptimisedModule
from voxboost.launch.seams import gpus
from voxboost.modules import forwards, swap

Call = Callable[..., Any]  # takes a module, and then its arguments


def call_for(module: nn.Module, stock: Call, settings: Settings) -> Call:
    if isinstance(module, StandIn) or not watching.is_torch_supported():
        return stock
    if isinstance(module, forwards.TRANSFORMERS) or not any(map(kinds.is_volume_layer, module.modules())):
        is_worth_it = isinstance(module, forwards.TRANSFORMERS) or torch_versions.has_children(module)
        return functools.partial(forwards.call_part, stock) if is_worth_it else stock
    return functools.partial(_enter, stock, settings)


def _enter(stock: Call, settings: Settings, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    settings = watching.in_sessions_precision(settings)  # which the user may have given to `accelerate` or `segment`
    is_covered = watching.is_covered(settings)  # by a session of ours, which looks at each call's device
    if not (is_covered or settings.gpu) and _stays_out(settings, module, (args, kwargs)):
        return stock(module, *args, **kwargs)
    if isinstance(module, torch.jit.ScriptModule):
        return _script(stock, settings, module, *args, **kwargs)
    if is_covered or isinstance(module, swap.Accelerated):  # which has options of its own
        return stock(module, *args, **kwargs)
    return _watched(stock, settings, module, *args, **kwargs)


def _stays_out(settings: Settings, module: nn.Module, arguments: Any) -> bool:
    """For settings that leave GPUs to PyTorch."""
    # What the user gave to `accelerate` or `segment` stays as it would be without `enable`.
    if isinstance(module, swap.Accelerated) or watching.is_covered(settings._replace(gpu=True)):
        return True
    is_on_gpu = gpus.is_gpu_call(module, arguments)
    if is_on_gpu and not watching.is_on():
        ledger.note_gpu_call()
    return is_on_gpu


def _script(stock: Call, settings: Settings, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    with watching.unwatched():
        # TorchScript saves and copies itself without its Python attributes, and this way the two die together.
        stand_in = vars(module).get("_voxboost_stand_in")
        if (stand_in is None or stand_in.settings != settings) and hasattr(module, "inlined_graph"):
            stand_in = vars(module)["_voxboost_stand_in"] = OptimisedModule(module, settings)
    return stock(module, *args, **kwargs) if stand_in is None else stand_in.forward(*args, **kwargs)


def _watched(stock: Call, settings: Settings, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if torch_graphs.is_compiled(module):
        ledger.note(ledger.EXCUSE, "A model under torch.compile is left to its compiler")
        return stock(module, *args, **kwargs)
    unhelped = forwards.unhelped_calls(module)
    return watching.call(stock, (module, *args), kwargs, settings, unhelped=unhelped, model=module)
