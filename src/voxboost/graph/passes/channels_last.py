"""Lets channels-last spread from our steps, and restores stock's layout for whatever could notice."""

from collections import defaultdict

from torch.fx import Graph, Node

from voxboost.graph import facts, steps
from voxboost.graph.effects import Effects, allocates, ignores_layout


def run(graph: Graph, inference: bool, everywhere: bool = False) -> None:
    """With `everywhere`, every step's result is restored at once."""
    effects, nodes = Effects(graph), list(graph.nodes)
    memory = {node: effects.memory([node]) for node in nodes}
    views: dict[Node | str, list[Node]] = defaultdict(list)
    for node in nodes:
        for owner in memory[node] - {node}:
            views[owner].append(node)

    ours: set[Node] = set()  # whose layout may differ from stock's
    for node in nodes:
        reads_ours = not ours.isdisjoint(node.all_input_nodes)
        if not inference and (reads_ours or steps.is_step(node)):
            _shield_inputs(node, ours)
        if not allocates(node):
            if reads_ours or steps.is_step(node):
                ours.add(node)
        elif reads_ours or steps.is_step(node):
            family = [node, *views[node]]
            if not everywhere and all(ignores_layout(user) for member in family for user in member.users):
                ours.add(node)
                continue
            # A copy would hide a later change, or keep gradients from a result that the caller holds.
            is_pinned = everywhere or node in effects.written or (not inference and node in effects.escaped)
            free = (
                [] if is_pinned else [user for user in node.users if ignores_layout(user) and user not in views[node]]
            )
            _restore(node, [user for user in node.users if user not in free])
            if free:
                ours.add(node)


def _restore(node: Node, users: list[Node]) -> None:
    if users:
        with node.graph.inserting_before(min(users)):
            restored = node.graph.call_function(steps.restore_layout, (node, facts.memory_order(node)))
        restored.meta.update(val=facts.example(node), origin=facts.origin(min(users)))
        node.replace_all_uses_with(restored, users.__contains__)


def _shield_inputs(node: Node, ours: set[Node]) -> None:
    """Stock code upstream must not be handed a channels-last gradient."""
    for source in node.all_input_nodes:
        if source not in ours and facts.is_volume(source) and source.op != "get_attr":
            with node.graph.inserting_before(node):
                node.graph.call_function(steps.shield, (source,))
