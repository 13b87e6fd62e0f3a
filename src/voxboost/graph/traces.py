"""Turns TorchScript into graphs by tracing it, anew for each kind of call.

A trace follows one path, so its key holds all that could steer the code: shapes, plain arguments and
the module's attributes. Code that is steered by a tensor's values cannot be traced.
"""

import copy
import operator
import threading
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.fx import GraphModule, Node

from voxboost.core import operator_names, torch_graphs
from voxboost.core.recorder import Origin
from voxboost.core.settings import Settings
from voxboost.graph import scripts
from voxboost.graph.program import Program
from voxboost.ops import autocast

_KEPT_TRACES = 32
_READS_VALUES = {"item", "is_nonzero", "_local_scalar_dense", "equal", "allclose"}
_PLAIN_VALUES = (bool, int, float, str, type(None), torch.dtype, torch.device)
_tracing = threading.RLock()  # torch keeps the tracer's state in globals


class Untraceable(Exception):
    """The message says why."""


class Traces:
    def __init__(self, module: nn.Module, settings: Settings) -> None:
        self._module, self._settings = module, settings
        graph: Any = module.inlined_graph
        self._obstacle = scripts.obstacle(graph)
        self._attributes = [operator.attrgetter(path) for path in sorted(set(scripts.attribute_paths(graph)))]
        self._traces: dict[Hashable, Trace | str] = {}

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple["Trace", list[torch.Tensor]]:
        """The trace for this call, and its arguments."""
        leaves, structure = torch_graphs.flatten((args, kwargs))
        tensors = _distinct_tensors(leaves)
        state, state_structure = torch_graphs.flatten(self._state(self._module))
        places = {id(tensor): place for place, tensor in enumerate(tensors)}
        key = (
            *(repr(structure), repr(state_structure), torch.is_grad_enabled(), autocast.dtypes()),
            *((_describe(leaf), places.get(id(leaf))) for leaf in leaves),
            *((_describe(leaf), isinstance(leaf, torch.Tensor) and id(leaf)) for leaf in state),
        )
        with _tracing:
            if key not in self._traces:
                if len(self._traces) >= _KEPT_TRACES:
                    del self._traces[next(iter(self._traces))]
                self._traces[key] = self._trace(args, kwargs)
            trace = self._traces[key]
        if isinstance(trace, str):
            raise Untraceable(trace)
        return trace, tensors

    def _trace(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "Trace | str":
        try:
            traced, structure = self._record(args, kwargs)
        except Untraceable as reason:
            return str(reason)
        return Trace(Program(traced, self._settings), structure, self._state(self._module))

    def _state(self, module: nn.Module) -> list[Any]:
        return [get(module) for get in self._attributes]

    def _record(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[GraphModule, Any]:
        """A graph from the call's distinct tensors to the leaves of its result, and that result's structure."""
        if self._obstacle:
            raise Untraceable(self._obstacle)
        leaves, structure = torch_graphs.flatten((args, kwargs))
        tensors, result_structure = _distinct_tensors(leaves), None
        held = _distinct_tensors(torch_graphs.flatten(self._state(self._module))[0])
        try:  # the tracer really computes with the tensors that a module holds, so it gets a copy to change
            double = copy.deepcopy(self._module)
        except Exception as error:
            raise Untraceable("it cannot be copied") from error
        pairs = zip(*(torch_graphs.flatten(self._state(each))[0] for each in (double, self._module)), strict=True)
        originals = {id(twin): (twin, own) for twin, own in pairs if isinstance(twin, torch.Tensor)}

        def flat(*stand_ins: torch.Tensor) -> list[Any]:
            nonlocal result_structure
            by_id = dict(zip(map(id, tensors), stand_ins, strict=True))
            args, kwargs = torch_graphs.unflatten([by_id.get(id(leaf), leaf) for leaf in leaves], structure)
            results, result_structure = torch_graphs.flatten(double(*args, **kwargs))
            return results

        try:
            with _tracing, torch.jit.optimized_execution(False):
                traced = torch_graphs.trace_with_fake_tensors(flat, *tensors)
        except Exception as error:  # if the input is at fault, stock will say so
            is_steered = "data-dependent" in str(error).lower() or "DataDependent" in str(error)
            raise Untraceable(scripts.STEERED if is_steered else f"tracing raised {type(error).__name__}") from error
        for node in traced.graph.find_nodes(op="get_attr", sort=False):
            if pair := originals.get(id(getattr(traced, node.target))):
                delattr(traced, node.target)
                setattr(traced, node.target, pair[1])
        if _reads_values(traced, held):
            raise Untraceable(scripts.STEERED)
        constants = [getattr(traced, node.target) for node in traced.graph.find_nodes(op="get_attr", sort=False)]
        if any(isinstance(each, torch.Tensor) and type(each) not in (torch.Tensor, nn.Parameter) for each in constants):
            raise Untraceable("the tracer lost track of a tensor")
        _name_layers(traced, self._module)
        return traced, result_structure


@dataclass
class Trace:
    program: Program
    result_structure: Any
    state: list[Any]  # kept alive, so that no id in the key is reused

    def __call__(self, *tensors: torch.Tensor) -> Any:
        return torch_graphs.unflatten(self.program(*tensors), self.result_structure)


def _distinct_tensors(leaves: list[Any]) -> list[torch.Tensor]:
    return list({id(leaf): leaf for leaf in leaves if isinstance(leaf, torch.Tensor)}.values())


def _describe(leaf: Any) -> Hashable:
    if type(leaf) in (torch.Tensor, nn.Parameter) and leaf.layout == torch.strided and not leaf.is_nested:
        return leaf.shape, leaf.stride(), leaf.dtype, leaf.device, leaf.requires_grad
    if isinstance(leaf, _PLAIN_VALUES):
        return repr(leaf)
    raise Untraceable(f"it takes or holds a {type(leaf).__name__}")


def _reads_values(traced: GraphModule, held: list[torch.Tensor]) -> bool:
    """Whether a number was taken from an input or a buffer. Those made from sizes are safe."""
    changing: set[Node] = set()
    for node in traced.graph.nodes:
        is_held = node.op == "get_attr" and any(getattr(traced, node.target) is tensor for tensor in held)
        is_derived = not changing.isdisjoint(node.all_input_nodes)
        if is_derived and operator_names.of_function(node.target) in _READS_VALUES:
            return True
        if node.op == "placeholder" or is_held or is_derived:
            changing.add(node)
    return False


def _name_layers(traced: GraphModule, module: nn.Module) -> None:
    """A trace keeps no names, so each node is named after the owner of the last parameter used."""
    owners = {id(parameter): name.rpartition(".")[0] for name, parameter in module.named_parameters()}
    layer = ""
    for node in traced.graph.nodes:
        if node.op == "get_attr":
            layer = owners.get(id(getattr(traced, node.target)), layer)
        node.meta["origin"] = Origin(layer)
