"""Leaves a norm and its activation to the steps that read its result, so that it is never stored."""

from typing import Any

from torch.fx import Graph, Node

from voxboost.core.fusion import DEFERRED_ACTIVATIONS, IDENTITY
from voxboost.graph import steps
from voxboost.graph.effects import Effects
from voxboost.graph.passes.editing import reads_on_the_fly


def run(graph: Graph) -> None:
    effects = Effects(graph)
    for node in graph.nodes:
        is_stable = steps.is_step(node, steps.norm) and not effects.is_written(node.kwargs["x"])
        if is_stable and node.users and all(_can_apply(user, node) for user in node.users):
            node.update_kwarg("defer", True)


def _can_apply(user: Node, norm: Node) -> bool:
    if steps.is_step(user, steps.add, steps.cat) and not user.kwargs.get("defer"):
        return True
    activation: Any = norm.kwargs.get("activation", IDENTITY)
    is_cheap = activation.kind in DEFERRED_ACTIVATIONS
    return is_cheap and (steps.is_step(user, steps.cat) or reads_on_the_fly(user, norm))
