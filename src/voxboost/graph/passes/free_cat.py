"""Removes a `cat` that only convolutions read: they gather its parts from where those lie."""

from torch.fx import Graph

from voxboost.graph import steps
from voxboost.graph.effects import Effects
from voxboost.graph.passes.editing import reads_on_the_fly

_MOST_PARTS = 5  # each adds a copy of the input transform to the convolution's code


def run(graph: Graph) -> None:
    effects = Effects(graph)
    for node in graph.nodes:
        if steps.is_step(node, steps.cat) and node.users and all(reads_on_the_fly(user, node) for user in node.users):
            parts = node.kwargs["x"]
            if len(parts) <= _MOST_PARTS and all(effects.can_wait(node, user) for user in node.users):
                node.update_kwarg("defer", True)
