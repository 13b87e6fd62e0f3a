"""`explain`: what ran where, how long it took, and what would help."""

from typing import Any

import torch
from torch import nn

from voxboost.accelerate import accelerate, restore
from voxboost.core import torch_graphs, torch_private
from voxboost.explain import advice, timing
from voxboost.explain.report import Report
from voxboost.graph import entrance as graphs
from voxboost.modules.swap import Accelerated


def explain(model: nn.Module | torch.export.ExportedProgram, example: Any) -> Report:
    """Runs the model on an example without gradients, and reports on each step. Print the result.

    An accelerated or compiled model runs as it is, and any other as `accelerate` would have it.
    The model, the example and the random state are left as they were.

    Args:
        example: The model's argument, or a tuple of them.
    """
    if not isinstance(model, (nn.Module, torch.export.ExportedProgram)):
        raise TypeError(f"explain takes a torch.nn.Module, not {type(model).__name__}")
    is_ready = isinstance(model, nn.Module) and any(map(_is_entered, model.modules()))
    running: Any = model if is_ready else accelerate(model)
    try:
        entrance = _entrance(running)
        steps, seconds = timing.watch(running, example if isinstance(example, tuple) else (example,))
        name = type(getattr(running, torch_private.UNCOMPILED, graphs.leave(running))).__name__
        return Report(name, entrance, seconds, steps, advice.advise(running, entrance, steps, seconds))
    finally:
        if not is_ready:
            restore(running)


def _is_entered(module: nn.Module) -> bool:
    return isinstance(module, (Accelerated, graphs.OptimisedModule)) or torch_graphs.is_compiled(module)


def _entrance(model: nn.Module) -> str:
    if any(map(torch_graphs.is_compiled, model.modules())):
        return "compiled"
    return "graph" if isinstance(model, graphs.OptimisedModule) else "modules"
