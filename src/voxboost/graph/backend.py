"""The back end of `torch.compile(model, backend="voxboost")`, which finds it by its entry point."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from voxboost.core import torch_graphs
from voxboost.core.settings import Settings
from voxboost.core.trees import tensors_in
from voxboost.eager import watching
from voxboost.graph import origins
from voxboost.graph.program import Program
from voxboost.modules import entrance as modules
from voxboost.ops import checks


def compile_graph(
    module: GraphModule,
    example_inputs: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """`options` are those of `accelerate`. Inductor's modes mean nothing here."""
    classes = {kind for node in module.graph.nodes for _, kind in origins.enclosing_modules(node)}
    given = [kind._voxboost_options for kind in classes if hasattr(kind, "_voxboost_options")]
    precision = "half" if {each.precision for each in given} == {"half"} else "float32"
    return Program(module, Settings(all(each.winograd for each in given), True, precision).updated(options or {}))


def _watching_calls(
    compiled: Callable[..., Any], original: Callable[..., Any], options: Mapping[str, Any]
) -> Callable[..., Any]:
    """Dynamo cannot trace MONAI's `MetaTensor`, and would run all on stock. So such a call is watched instead.

    Any other call keeps its ties across graph breaks.
    """

    @functools.wraps(compiled)
    def run(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not watching.is_torch_supported():
            return compiled(*args, **kwargs)
        if not any(map(_carries_metadata, tensors_in((args, kwargs)))):
            with watching.keeping_ties(run, watching.kind_of(args, kwargs), (args, kwargs), Settings()):
                return compiled(*args, **kwargs)
        model = torch_graphs.module_behind(original)
        settings = Settings() if model is None else modules.settings_of(model)
        return watching.call(original, args, kwargs, settings.updated(options))

    return run


def _carries_metadata(x: torch.Tensor) -> bool:
    return type(x) not in checks.PLAIN and checks.only_carries_metadata(type(x))


torch_graphs.wrap_what_is_compiled_for(compile_graph, _watching_calls)
# Dynamo would break its graph at each of the skip connections of MONAI's BasicUNet.
torch_graphs.let_dynamo_trace_jit_isinstance()
