"""The back end of `torch.compile(model, backend="voxboost")`, which finds it by its entry point."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.fx import GraphModule

from voxboost.core import torch_tracing
from voxboost.graph import facts
from voxboost.graph.optimiser import Optimised, Settings


def compile_graph(
    module: GraphModule,
    example_inputs: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """`options` are those of `accelerate`. Inductor's modes mean nothing here."""
    classes = {kind for node in module.graph.nodes for _, kind in facts.enclosing_modules(node)}
    winograd = all(kind._voxboost_options.winograd for kind in classes if hasattr(kind, "_voxboost_options"))
    return Optimised(module, Settings(winograd).updated(options or {}))


# Dynamo would break its graph at each of the skip connections of MONAI's BasicUNet.
torch_tracing.let_dynamo_trace_jit_isinstance()
