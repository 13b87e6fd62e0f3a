"""Lets a convolution add a residual while it writes its output."""

from torch.fx import Graph

from voxboost.graph import steps
from voxboost.graph.effects import Effects
from voxboost.graph.passes.editing import absorb, can_absorb


def run(graph: Graph) -> None:
    effects = Effects(graph)
    for node in list(graph.nodes):
        if not steps.is_step(node, steps.add) or node.kwargs["x"] is node.kwargs["other"]:
            continue
        earlier, later = sorted([node.kwargs["x"], node.kwargs["other"]])
        for producer, residual in ((later, earlier), (earlier, later)):
            is_free = can_absorb(node, producer, effects, steps.convolution) and "residual" not in producer.kwargs
            if is_free and producer.kwargs["groups"] == 1:
                absorb(node, producer, effects, residual=residual)
                break
