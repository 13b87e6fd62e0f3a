"""The module that `accelerate` returns for TorchScript and for exported programs."""

import copy
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from voxboost.core import ledger, operator_names, recorder, torch_graphs, torch_private
from voxboost.core.settings import Settings
from voxboost.core.stand_in import StandIn
from voxboost.eager import watching
from voxboost.graph.program import Program
from voxboost.graph.script_operators import Unsupported
from voxboost.graph.scripts import Script


def accepts(model: object) -> bool:
    kinds = (torch.jit.ScriptModule, torch.export.ExportedProgram, OptimisedModule)
    return isinstance(model, kinds) or torch_graphs.is_exported(model)


def enter(model: Any, settings: Settings) -> nn.Module:
    if isinstance(model, torch.export.ExportedProgram):
        model = model.module()
    if isinstance(model, torch.jit.ScriptModule) and not hasattr(model, "inlined_graph"):
        raise TypeError("accelerate needs a TorchScript module that has a forward method")
    return OptimisedModule(leave(model), settings)


def leave(model: nn.Module) -> nn.Module:
    return model.original if isinstance(model, OptimisedModule) else model


def _is_training(node: torch.fx.Node) -> bool:
    name = operator_names.of_function(node.target) or ""
    if "dropout" in name and len(node.args) == 3:  # the input, the share to drop, and whether it trains
        return all(node.args[1:])
    return name == "batch_norm" and len(node.args) > 5 and node.args[3] is not None and node.args[5] is True


class OptimisedModule(StandIn):
    settings: Settings

    def __init__(self, original: nn.Module, settings: Settings) -> None:
        super().__init__(original)
        vars(self)["settings"] = settings
        is_exported = isinstance(original, torch.fx.GraphModule)
        self._exported: Any = Program(original, settings) if is_exported else None  # type: ignore[arg-type]
        self._script: Any = None if is_exported else Script(original, settings)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not watching.is_torch_supported():
            return self.original(*args, **kwargs)
        with watching.unwatched():
            run = self._prepared(args, kwargs)
        return run()

    def _prepared(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[], Any]:
        if watching.needs_stock(self) or (self._exported and torch_graphs.has_users_hooks(self.original)):
            return lambda: (self.original if self._exported else self._as_stock)(*args, **kwargs)
        if self._exported:
            inputs = torch_graphs.exported_inputs(self.original, args, kwargs)
            return lambda: self.original.graph.process_outputs(self._exported(*inputs))
        try:
            return self._script.prepare(args, kwargs)
        except Unsupported as reason:
            with recorder.step("whole model"):
                result = self._as_stock(*args, **kwargs)  # first, since its error would say more than our warning
                recorder.note_fallback(str(reason))
            ledger.warn(f"runs {self.original.original_name} on PyTorch's own operators: {reason}")
            return lambda: result

    def interpret(self, x: torch.Tensor) -> Any:
        """For a mode that is to see stock's operators, and to know where each comes from."""
        if self._script:
            return self._script.interpret(x)
        if torch_graphs.has_users_hooks(self.original):
            return self.original(x)
        return self.original.graph.process_outputs(
            self._exported(*torch_graphs.exported_inputs(self.original, (x,), {}))
        )

    def _as_stock(self, *args: Any, **kwargs: Any) -> Any:
        """Not through `__call__`, which `voxboost.enable` would lead back here."""
        return getattr(self.original, torch_private.CALL)(*args, **kwargs)

    def was_saved_in_training(self) -> bool:
        """An export or a trace fixes its mode, whatever `eval` says later."""
        if self._script:
            return bool(self._script.was_saved_in_training)
        graphs = [each.graph for each in self.original.modules() if isinstance(each, torch.fx.GraphModule)]
        return any(_is_training(node) for graph in graphs for node in graph.nodes)

    def train(self, mode: bool = True) -> Any:
        return self if self._exported else super().train(mode)  # an export's mode is fixed, and it raises if asked

    def __reduce__(self) -> Any:
        """A pickle holds the original, and so never depends on our private names."""
        return operator.getitem, ([self.original], 0)

    def __deepcopy__(self, memo: dict[int, Any]) -> "OptimisedModule":
        return OptimisedModule(copy.deepcopy(self.original, memo), self.settings)

    def __prepare_scriptable__(self) -> nn.Module:
        return self.original
