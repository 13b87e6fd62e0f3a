"""Which values may share memory, and which nodes may write to it. Every doubt counts as a yes."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch.fx import Graph, Node
from torch.fx.node import map_arg

from voxboost.core import torch_tracing
from voxboost.core.operator_names import is_elementwise
from voxboost.graph import calls, facts, steps

OUTSIDE = "outside"  # inputs, parameters and buffers, any of which may be views of another
ANY_LAYOUT = "any_layout"  # in the meta of an output whose receiver does not mind
Memory = frozenset[Node | str]  # named after the nodes that allocate it

_SHAPE_QUERIES = {"size", "sym_size", "dim", "numel", "sym_numel", "len"}
_PLAIN_ATTRIBUTES = {"shape", "ndim", "dtype", "device"}
_SLICES = {"getitem", "slice", "select", "narrow", "chunk", "split", "split_with_sizes"}
_ALLOCATING = {"cat", "pad", "constant_pad_nd", "flip", "sum", "mean", "amax", "amin", "argmax", "argmin"}
_KEEP_OR_MOVE_MEMORY = {"set_", "setattr_", "resize_"}  # `buffer.set_(y)` hands `y` to whoever holds the buffer
_UPDATE_STATE = ("batch_norm", "instance_norm", "embedding", "fake_quant", "rrelu")  # though their names do not say so


def nodes_in(argument: Any) -> list[Node]:
    found: list[Node] = []
    map_arg(argument, found.append)
    return found


def nodes_between(first: Node, last: Node) -> Iterator[Node]:
    node = first.next
    while node is not last:
        yield node
        node = node.next


def asks_only_for_shape(node: Node) -> bool:
    name = calls.name_of(node)
    return name in _SHAPE_QUERIES or (name == "getattr" and node.args[1] in _PLAIN_ATTRIBUTES)


def _computes_in_any_layout(node: Node) -> bool:
    name = (calls.name_of(node) or "").removesuffix("_")
    is_plain = facts.is_tensor(node) and node.kwargs.keys().isdisjoint({"out", "memory_format"})
    return is_plain and (name in _ALLOCATING or is_elementwise(name))


def allocates(node: Node) -> bool:
    """Whether the result is certainly new memory."""
    if steps.is_step(node):
        return not node.kwargs.get("defer")
    return _computes_in_any_layout(node) and not calls.is_in_place(node)


def ignores_layout(node: Node) -> bool:
    """Whether the node gives the same values, and shares the same memory, in any layout."""
    if steps.is_step(node) or asks_only_for_shape(node) or _computes_in_any_layout(node) or ANY_LAYOUT in node.meta:
        return True
    return calls.name_of(node) in _SLICES and not any(map(facts.is_tensor, nodes_in(node.args[1:])))


def is_opaque(node: Node) -> bool:
    """Whether it may do anything: write to its arguments, keep them, or switch a mode."""
    is_call = node.op in ("call_function", "call_method", "call_module")
    return is_call and node.target not in steps.HELPERS and not steps.is_step(node) and calls.name_of(node) is None


class Effects:
    """Stays true while passes only merge steps into later ones."""

    def __init__(self, graph: Graph) -> None:
        self._memory: dict[Node, Memory] = {}
        self.writes: dict[Node, Memory] = {}
        self.written: set[Node | str] = set()
        self.escaped: set[Node | str] = {OUTSIDE}  # what others may hold after the graph has run
        for node in graph.nodes:
            self.add(node)

    def add(self, node: Node) -> None:
        given = self.memory(node.all_input_nodes)
        may_keep = is_opaque(node) or calls.name_of(node) in _KEEP_OR_MOVE_MEMORY  # and so write to it later
        self.writes[node] = given if may_keep else self.memory(_targets(node))
        self.written |= self.writes[node]
        if node.op == "output" or may_keep:
            self.escaped |= given
        if node.op in ("placeholder", "get_attr"):
            self._memory[node] = frozenset([OUTSIDE])
        elif facts.is_number(node) or asks_only_for_shape(node) or node.target is steps.moments:
            self._memory[node] = frozenset()
        elif allocates(node):
            self._memory[node] = frozenset([node])
        elif steps.is_step(node):
            self._memory[node] = self.memory([node.kwargs["x"]]) | {node}
        elif calls.is_in_place(node) and node.args:
            self._memory[node] = self.memory(node.args[:1])
        else:
            self._memory[node] = given | {OUTSIDE if is_opaque(node) else node}

    def memory(self, arguments: Iterable[Any]) -> Memory:
        return frozenset().union(*(self._memory[node] for node in nodes_in(list(arguments))))

    def is_written(self, *arguments: Any) -> bool:
        return not self.written.isdisjoint(self.memory(arguments))

    def can_wait(self, node: Node, until: Node) -> bool:
        """Whether `node` would give the same result if it ran in the place of the later `until`."""
        read, written = self.memory(node.all_input_nodes), self.writes[node]
        return not any(
            is_opaque(other) or read & self.writes[other] or written & self.memory(other.all_input_nodes)
            for other in nodes_between(node, until)
        )


def _targets(node: Node) -> list[Any]:
    if steps.is_step(node):
        return [node.kwargs.get("running")] if node.kwargs.get("own_statistics") else []
    name, schema = calls.name_of(node) or "", torch_tracing.schema_of(node.target)
    if calls.is_in_place(node):
        return list(node.args[:1]) or node.all_input_nodes
    if "out" in node.kwargs or (schema and schema.is_mutable):
        return node.all_input_nodes
    return [*node.args[1:], *node.kwargs.values()] if any(part in name for part in _UPDATE_STATE) else []
