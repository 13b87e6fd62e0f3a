"""The module that `accelerate` returns for TorchScript and for exported programs."""

import contextlib
import copy
import operator
import warnings
from typing import Any

import torch
from torch import nn

from voxboost.core import timeline, torch_tracing, torch_versions, trace
from voxboost.core.stand_in import StandIn
from voxboost.graph.optimiser import Optimised, Settings
from voxboost.graph.tracing import Traces, Untraceable
from voxboost.ops import dispatch


def accepts(model: object) -> bool:
    kinds = (torch.jit.ScriptModule, torch.export.ExportedProgram, OptimisedModule)
    return isinstance(model, kinds) or torch_tracing.is_exported(model)


def enter(model: Any, settings: Settings) -> nn.Module:
    if isinstance(model, torch.export.ExportedProgram):
        model = model.module()
    if isinstance(model, torch.jit.ScriptModule) and not hasattr(model, "inlined_graph"):
        raise TypeError("accelerate needs a TorchScript module that has a forward method")
    return OptimisedModule(leave(model), settings)


def leave(model: nn.Module) -> nn.Module:
    return model.original if isinstance(model, OptimisedModule) else model


class OptimisedModule(StandIn):
    settings: Settings

    def __init__(self, original: nn.Module, settings: Settings) -> None:
        super().__init__(original)
        vars(self)["settings"] = settings
        self._traces = Traces(original, settings)
        self._exported = Optimised(original, settings) if isinstance(original, torch.fx.GraphModule) else None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch_versions.is_intercepted() or (self._exported and torch_tracing.has_users_hooks(self.original)):
            return self.original(*args, **kwargs)
        # An export's recorded dtypes do not hold under autocast, so it is then traced like the rest.
        if self._exported and not any(dispatch.autocasts()):
            inputs = torch_tracing.exported_inputs(self.original, args, kwargs)
            return self.original.graph.process_outputs(self._exported(*inputs))
        try:
            call = self._traces(args, kwargs)
        except Untraceable as reason:
            watcher = timeline.watched.timeline
            with watcher.step("whole model") if watcher else contextlib.nullcontext():
                result = self.original(*args, **kwargs)  # first, since its error would say more than our warning
                trace.note("graph", str(reason))
            warnings.warn(
                f"voxboost runs this model on PyTorch's own operators: {reason}", RuntimeWarning, stacklevel=2
            )
            return result
        return call()

    def train(self, mode: bool = True) -> Any:
        return self if self._exported else super().train(mode)  # an export's mode is fixed, and it raises if asked

    def __reduce__(self) -> Any:
        """A pickle holds the original, and so never depends on our private names."""
        return operator.getitem, ([self.original], 0)

    def __deepcopy__(self, memo: dict[int, Any]) -> "OptimisedModule":
        return OptimisedModule(copy.deepcopy(self.original, memo), self.settings)

    def __prepare_scriptable__(self) -> nn.Module:
        return self.original
