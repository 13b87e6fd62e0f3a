"""Runs a graph in a session, where its calls are fused like any model's."""

import functools
import itertools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg
from torch.utils.checkpoint import checkpoint

from voxboost.core import operator_names, torch_graphs, torch_private
from voxboost.core.settings import Settings
from voxboost.eager import watching
from voxboost.graph.origins import running

_CALL_THEIR_SUBGRAPH = ("wrap_with_set_grad_enabled", "wrap_with_autocast", "tag_activation_checkpoint")


class Program:
    """Stands in for a graph module that takes its inputs as a flat list. It reads attributes on every call."""

    def __init__(self, module: GraphModule, settings: Settings) -> None:
        nodes = list(module.graph.nodes)
        uses_indices = any(map(_gives_pooling_indices, nodes))
        self._settings = settings.minding_ties(sum(map(_is_index_pool, nodes))) if uses_indices else settings
        self.module, self._reads_indices = module, uses_indices
        self._dead: dict[Node, list[Node]] = {node: [] for node in nodes}  # what each node is the last to use
        last_users = {source: node for node in nodes for source in (node, *node.all_input_nodes)}
        for source, user in last_users.items():
            self._dead[user].append(source)
        self._functions = {node: self._function(node) for node in nodes if node.op == "call_function"}
        self._unhelped: watching.Unhelped = {}
        # An export begins with a module that checks its inputs, at which point nothing waits yet.
        self._is_closed = all(map(_is_torchs, itertools.dropwhile(lambda node: node.op != "call_function", nodes)))

    def _function(self, node: Node) -> Any:
        """A subgraph becomes a program too."""
        target: Any = node.target
        if not (getattr(target, "__name__", None) in _CALL_THEIR_SUBGRAPH and torch_graphs.is_higher_order(target)):
            return target
        holder = next(each for each in node.all_input_nodes if each.op == "get_attr")
        inner = operator.attrgetter(str(holder.target))(self.module)
        if torch_private.CHECKPOINT_POLICY in inner.meta:  # the user's policy is written for stock operators
            return target
        if target.__name__ == "tag_activation_checkpoint":  # its own way installs a mode, which kernels avoid
            target = _checkpoint
        return functools.partial(_with_program, target, node.args.index(holder), Program(inner, self._settings))

    def __call__(self, *inputs: Any) -> Any:
        if watching.is_covered(self._settings):
            return self._run(*inputs)
        options: Any = {"minds_ties": self._reads_indices, "is_closed": self._is_closed, "unhelped": self._unhelped}
        return watching.call(self._run, inputs, {}, self._settings, **options)

    def _run(self, *inputs: Any) -> Any:
        values: dict[Node, Any] = {}
        remaining, outer = iter(inputs), running.place
        try:
            for node, dead in self._dead.items():
                if node.op == "output":
                    return _plain(map_arg(node.args[0], values.__getitem__))
                running.place = node
                values[node] = next(remaining) if node.op == "placeholder" else self._value(node, values)
                for source in dead:  # which tells the session that nothing else will read it
                    del values[source]
        finally:
            running.place = outer

    def _value(self, node: Node, values: dict[Node, Any]) -> Any:
        target: Any = node.target
        if node.op == "get_attr":
            return operator.attrgetter(target)(self.module)
        args, kwargs = _plain(map_arg((node.args, node.kwargs), values.__getitem__))
        if node.op == "call_method":
            return getattr(args[0], target)(*args[1:], **kwargs)
        function = operator.attrgetter(target)(self.module) if node.op == "call_module" else self._functions[node]
        return function(*args, **kwargs)


def _with_program(target: Callable[..., Any], position: int, program: Program, *args: Any, **kwargs: Any) -> Any:
    return target(*args[:position], program, *args[position + 1 :], **kwargs)


def _checkpoint(program: Program, *inputs: Any, **options: Any) -> Any:
    """Dynamo makes inputs of a norm's buffers. Both runs update those, so the checkpoint must not save them."""
    buffers = {
        place: x
        for place, x in enumerate(inputs)
        if isinstance(x, torch.Tensor) and x.dim() < 2 and not x.requires_grad
    }

    def run(*saved: Any) -> Any:
        return program(*(buffers.get(place, x) for place, x in enumerate(saved)))

    others = [None if place in buffers else x for place, x in enumerate(inputs)]
    return checkpoint(run, *others, **{**options, "use_reentrant": False})


def _is_torchs(node: Node) -> bool:
    """Whether a session sees all that it does."""
    if node.op != "call_function":
        return node.op in ("placeholder", "get_attr", "call_method", "output")
    is_arithmetic = getattr(operator, getattr(node.target, "__name__", ""), None) is node.target
    return is_arithmetic or bool(
        operator_names.of_function(node.target) and not torch_graphs.is_higher_order(node.target)
    )


def _is_index_pool(node: Node) -> bool:
    is_pair = isinstance(node.meta.get("example_value", node.meta.get("val")), (tuple, list))
    return is_pair and "max_pool" in (operator_names.of_function(node.target) or "")


def _gives_pooling_indices(node: Node) -> bool:
    if _is_index_pool(node):
        return any(user.target is not operator.getitem or (user.args[1] != 0 and user.users) for user in node.users)
    return (operator_names.of_function(node.target) or "").startswith("max_unpool")


def _plain(tree: Any) -> Any:
    """FX's own lists and dictionaries refuse changes."""
    if isinstance(tree, list):
        return [_plain(item) for item in tree]
    if isinstance(tree, dict):
        return {key: _plain(item) for key, item in tree.items()}
    return tuple(map(_plain, tree)) if type(tree) is tuple else tree
