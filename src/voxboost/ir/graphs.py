"""Rewrites a graph, and tells rules and lowerings who reads each node."""

import operator
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from voxboost.ir.nodes import GIVEN, Entry, Node

_Linked = TypeVar("_Linked", bound=Any)
_by_age = operator.attrgetter("serial")


def reachable(roots: Iterable[_Linked]) -> list[_Linked]:
    """These nodes or lazy values and all that they read, the oldest first."""
    found, waiting = set(), list(roots)
    while waiting:
        if (node := waiting.pop()) is not None and node not in found:
            found.add(node)
            waiting += node.inputs
    return sorted(found, key=_by_age)


def readers_of(nodes: Sequence[Node]) -> dict[Node, list[Node]]:
    readers: dict[Node, list[Node]] = {node: [] for node in nodes}
    for node in nodes:
        for each in filter(None, node.inputs):
            readers[each].append(node)
    return readers


class Rewriting:
    """Goes through the nodes from the inputs on. A rule sees a node whose inputs have been rewritten."""

    def __init__(self, entries: Sequence[Entry], targets: Sequence[int]) -> None:
        self.nodes: list[Node] = []  # as they were given
        for position, (primitive, inputs, *described, _) in enumerate(entries):
            linked = tuple(None if each is None else self.nodes[each] for each in inputs)
            self.nodes.append(Node(primitive, linked, *described, position))  # type: ignore[call-arg, arg-type]
        self.readers = readers_of(self.nodes)
        self.wanted = [node for node, entry in zip(self.nodes, entries, strict=True) if entry.is_read_outside]
        self.targets = [self.nodes[position] for position in targets]
        self.shared: dict[Any, Node] = {}  # for rules, so that several readers get one helper node
        self._outside = {*self.wanted, *self.targets}
        self.rewritten: dict[Node, Node] = {}
        self.original: dict[Node, Node] = {}
        for given in self.nodes:
            node = replace(given, inputs=tuple(each and self.rewritten[each] for each in given.inputs))
            self.original[node] = given
            node = next(filter(None, (rule(node, self) for rule in node.primitive.rewrites)), node)
            self.rewritten[given], self.original[node] = node, given

    def is_read_outside(self, given: Node) -> bool:
        return given in self._outside

    def is_private(self, node: Node) -> bool:
        """Whether a rewritten node has one reader, which may then take over its work."""
        given = self.original.get(node)
        return given is not None and len(self.readers[given]) == 1 and given not in self._outside


class Graph:
    """The nodes that are left after rewriting, each of which is lowered."""

    def __init__(self, rewriting: Rewriting, may_narrow: bool) -> None:
        self.may_narrow, self._rewriting = may_narrow, rewriting  # whether results may be stored in float16
        self.nodes = reachable(map(rewriting.rewritten.__getitem__, rewriting.targets))
        self.readers = readers_of(self.nodes)
        self.moments: dict[Node, Any] = {}  # Σx and Σx², where a node's own kernel has summed them

        # What has been fused away stays pending for its other readers, and so they still need its inputs.
        self.results: dict[Node, int] = {}  # with their entries' positions
        self.kept: set[int] = set()  # the positions of the given tensors that outlive the plan
        waiting, seen = [*rewriting.targets, *rewriting.wanted], set()
        while waiting:
            if (given := waiting.pop()) is None or given in seen:
                continue
            seen.add(given)
            if given.primitive is GIVEN:
                self.kept.add(given.origin)
            elif (node := rewriting.rewritten[given]) in self.readers:
                self.results[node] = given.origin
            else:
                waiting += given.inputs

    def position(self, node: Node) -> int:
        return self._rewriting.original[node].origin

    def is_read_outside(self, node: Node) -> bool:
        """Directly. A result may also be kept only for a reader in this graph that stays pending."""
        return self._rewriting.is_read_outside(self._rewriting.original[node])

    def only_reader(self, node: Node) -> Node | None:
        readers = self.readers[node]
        return readers[0] if len(readers) == 1 and node not in self.results else None
