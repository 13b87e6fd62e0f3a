"""From a graph's key to its plan."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from voxboost.ir.graphs import Graph, Rewriting
from voxboost.ir.nodes import GIVEN, Entry, Node, Primitive, label_of
from voxboost.plan import buffers, cache, draft
from voxboost.plan.plans import Plan


class Schedule(NamedTuple):
    """The plan takes the tensors of all given entries. There is none while some entries must first run on stock."""

    plan: Plan | None
    positions: Sequence[int]  # of its results, or of those entries


def of(entries: tuple[tuple[Any, ...], ...], targets: tuple[int, ...], may_narrow: bool) -> Schedule:
    """`entries` have the fields of `Entry`."""
    return cache.remembered((entries, targets, may_narrow), lambda: _schedule(entries, targets, may_narrow))


def _schedule(described: Sequence[Any], targets: Sequence[int], may_narrow: bool) -> tuple[Schedule, int]:
    entries = list(map(Entry._make, described))
    graph = Graph(Rewriting(entries, targets), may_narrow)
    if on_stock := [node for node in graph.nodes if node.primitive is not GIVEN and node.primitive.lower is None]:
        return Schedule(None, list(map(graph.position, on_stock))), len(entries)
    given: dict[int, buffers.Buffer] = {}
    for position, entry in enumerate(entries):
        if entry.primitive is GIVEN:
            given[position] = buffers.given(len(given), entry.shape, entry.attributes, entry.dtype)  # type: ignore[arg-type]
            given[position].slot.is_spent = position not in graph.kept
    plan = Plan(lambda: lowered(graph, given), len(given))
    return Schedule(plan, list(graph.results.values())), len(plan)


def lowered(
    graph: Graph, given: Mapping[int, buffers.Buffer], otherwise: Mapping[Primitive, Any] | None = None
) -> list[buffers.Buffer]:
    """Adds the graph's launches, and gives its results. `otherwise` has lowerings for primitives that lack one."""
    values: dict[Node, Any] = {node: given[node.origin] for node in graph.nodes if node.primitive is GIVEN}
    sections: dict[tuple[str, int], draft.Section] = {}

    def lower(node: Node) -> Any:
        if node not in values:
            lowering = node.primitive.lower or (otherwise or {})[node.primitive]
            values[node] = lowering(node, graph, *(each and lower(each) for each in node.inputs))
        return values[node]

    for node in graph.nodes:
        if node in graph.results or not node.primitive.is_part_of_reader:
            heading = label_of(node), node.origin
            with draft.noting(section=sections.setdefault(heading, draft.Section(*heading))):
                lower(node)
    return [values[node] for node in graph.results]
