"""Runs the passes in their order, once for inference and once for training."""

import functools
import operator
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, GraphModule, Node
from torch.utils.checkpoint import checkpoint

from voxboost.core import devices, torch_tracing, trace
from voxboost.graph import calls, facts
from voxboost.graph.passes import (
    bilinear,
    channels_last,
    defer_norm,
    empty_padding,
    fold_batch_norm,
    free_cat,
    fuse_activation,
    fuse_residual,
    fuse_statistics,
    lower,
    plan_buffers,
    simplify,
)
from voxboost.graph.program import Program
from voxboost.ops import dispatch

_SETS_GRADIENT_MODE = ("_set_grad_enabled", "wrap_with_set_grad_enabled")
_RESHAPE_IN_PLACE = {
    *("squeeze_", "unsqueeze_", "transpose_", "t_", "swapaxes_", "swapdims_"),
    *("as_strided_", "resize_", "set_"),
}
_CALL_THEIR_SUBGRAPH = ("wrap_with_set_grad_enabled", "wrap_with_autocast", "tag_activation_checkpoint")


class Settings(NamedTuple):
    winograd: bool = True
    channels_last: bool = True

    def updated(self, options: Mapping[str, Any]) -> "Settings":
        """With a user's options, which it checks."""
        for name, value in options.items():
            if name not in self._fields:
                raise ValueError(f"voxboost has no option {name!r}; it has {' and '.join(self._fields)}")
            if not isinstance(value, bool):
                raise TypeError(f"{name} must be True or False, not {value!r}")
        return self._replace(**options)


def optimise(module: GraphModule, settings: Settings, wants_gradients: bool) -> Graph:
    """A rewritten copy of the module's graph."""
    graph = Graph()
    graph.output(graph.graph_copy(module.graph, {})).meta.update(module.graph.find_nodes(op="output")[0].meta)
    if any(map(_reshapes_a_result_in_place, graph.nodes)):
        trace.note("graph", "it reshapes a tensor in place, which rewrites what the tracer had recorded")
        return graph
    inference = not _records_gradients(graph, wants_gradients)
    # Winograd's rounding breaks ties between equal values, which moves the indices of a max pooling.
    settings = settings._replace(winograd=settings.winograd and not any(map(_gives_pooling_indices, graph.nodes)))
    _optimise_subgraphs(module, graph, settings, not inference)
    # The passes for inference rest on the CPU's fused kernels.
    inference &= all(devices.back_end(facts.example(node)) == "cpu" for node in graph.nodes if facts.is_volume(node))
    simplify.run(graph)
    lower.run(graph, inference, settings.winograd)
    empty_padding.run(graph)
    if inference:
        fold_batch_norm.run(graph)
        fuse_residual.run(graph)
    fuse_activation.run(graph, inference)
    if inference and settings.channels_last:
        fuse_statistics.run(graph)
        free_cat.run(graph)
        defer_norm.run(graph)
    channels_last.run(graph, inference, everywhere=not settings.channels_last)
    if inference:
        plan_buffers.run(graph)
    bilinear.run(graph)
    return graph


def _reshapes_a_result_in_place(node: Node) -> bool:
    """A view made for the purpose, or an input, is no matter: no layout is restored to those."""
    target: Any = node.args[0] if calls.name_of(node) in _RESHAPE_IN_PLACE else None
    return (
        target is not None
        and target.op.startswith("call")
        and calls.name_of(target) not in ("view", "reshape", "getitem", "arange")
    )


def _function_name(node: Node) -> str:
    return getattr(node.target, "__name__", "") if node.op == "call_function" else ""


def _records_gradients(graph: Graph, enabled: bool) -> bool:
    for node in graph.nodes:
        if _function_name(node) in _SETS_GRADIENT_MODE:
            if not torch_tracing.is_higher_order(node.target):
                enabled = node.args[0] is not False
            elif node.args[0] is not False:
                return True
        elif calls.name_of(node) == "requires_grad_" or (
            enabled and node.op.startswith("call") and facts.is_tensor(node)
        ):
            return True
    return False


def _gives_pooling_indices(node: Node) -> bool:
    name = calls.name_of(node) or ""
    if "max_pool3d" in name and not facts.is_tensor(node):
        return any(calls.name_of(user) != "getitem" or (user.args[1] != 0 and user.users) for user in node.users)
    return name == "max_unpool3d"


def _optimise_subgraphs(module: GraphModule, graph: Graph, settings: Settings, wants_gradients: bool) -> None:
    for node in graph.nodes:
        if torch_tracing.is_higher_order(node.target) and _function_name(node) in _CALL_THEIR_SUBGRAPH:
            holder = next(each for each in node.all_input_nodes if each.op == "get_attr")
            inner = operator.attrgetter(holder.target)(module)
            wanted = node.args[0] is not False if _function_name(node) in _SETS_GRADIENT_MODE else wants_gradients
            if "_checkpoint_context_fn" in inner.meta:  # the user's policy is written for stock operators
                continue
            holder.meta["optimised"] = functools.partial(Optimised(inner, settings).program(wanted), inner)
            if _function_name(node) == "tag_activation_checkpoint":  # its own way installs a mode, which kernels avoid
                node.target, node.kwargs = checkpoint, {**node.kwargs, "use_reentrant": False}


class Optimised:
    """Stands in for a graph module that takes its inputs as a flat list."""

    def __init__(self, module: GraphModule, settings: Settings) -> None:
        self._module, self._settings = module, settings
        self._attributes = [
            operator.attrgetter(node.target) for node in module.graph.find_nodes(op="get_attr", sort=False)
        ]
        self._programs: dict[bool, Program] = {}

    def program(self, wants_gradients: bool) -> Program:
        if wants_gradients not in self._programs:
            self._programs[wants_gradients] = Program(optimise(self._module, self._settings, wants_gradients))
        return self._programs[wants_gradients]

    def __call__(self, *inputs: Any) -> Any:
        module = self._module
        wanted = torch.is_grad_enabled() and dispatch.needs_gradient(
            *inputs, *(get(module) for get in self._attributes)
        )
        return self.program(wanted)(module, *inputs)
