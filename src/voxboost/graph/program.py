"""Runs a graph. It reads attributes on every call, and drops each value after its last use."""

import functools
import operator
from typing import Any

from torch import nn
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from voxboost.core import timeline
from voxboost.graph import calls, facts, steps


class Program:
    def __init__(self, graph: Graph) -> None:
        last_use = {source: node for node in graph.nodes for source in (node, *node.all_input_nodes)}
        self._dead: dict[Node, list[Node]] = {node: [] for node in graph.nodes}
        for source, node in last_use.items():
            self._dead[node].append(source)

    def __call__(self, root: nn.Module, *inputs: Any) -> Any:
        values: dict[Node, Any] = {}
        pending, watcher = iter(inputs), timeline.watched.timeline
        for node, dead in self._dead.items():
            if node.op == "output":
                return _plain(map_arg(node.args[0], values.__getitem__))
            if node.op == "placeholder":
                values[node] = next(pending)
            elif node.op == "get_attr":
                values[node] = node.meta.get("optimised") or operator.attrgetter(str(node.target))(root)
            else:
                values[node] = _call(root, node, values, watcher)
            for source in dead:
                del values[source]


def _call(root: nn.Module, node: Node, values: dict[Node, Any], watcher: timeline.Timeline | None) -> Any:
    target: Any = node.target
    args, kwargs = _plain(map_arg((node.args, node.kwargs), values.__getitem__))
    if node.op == "call_method":
        call = functools.partial(getattr(args[0], target), *args[1:], **kwargs)
    else:
        function = operator.attrgetter(target)(root) if node.op == "call_module" else target
        call = functools.partial(function, *args, **kwargs)
    if watcher is None or not facts.is_tensor(node):
        return call()
    name = calls.name_of(node) or getattr(target, "__name__", str(target))
    if not (steps.is_step(node) or target in steps.HELPERS):
        return watcher.run_stock(name, facts.origin(node), call, args[0] if args else None)
    kind = node.kwargs.get("kind")
    with watcher.step(f"{kind}_norm" if target is steps.norm else str(kind or name), facts.origin(node)):
        return call()


def _plain(tree: Any) -> Any:
    """FX's own lists and dictionaries refuse changes."""
    if isinstance(tree, list):
        return [_plain(item) for item in tree]
    if isinstance(tree, dict):
        return {key: _plain(item) for key, item in tree.items()}
    return tuple(map(_plain, tree)) if type(tree) is tuple else tree
