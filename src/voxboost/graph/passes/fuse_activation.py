"""Lets the step before an activation apply it while it writes its output."""

from torch.fx import Graph

from voxboost.graph import steps
from voxboost.graph.effects import Effects
from voxboost.graph.passes.editing import absorb, can_absorb


def run(graph: Graph, inference: bool) -> None:
    effects = Effects(graph)
    kinds = (steps.norm, steps.convolution, steps.add) if inference else (steps.norm,)  # only that has a gradient
    for node in list(graph.nodes):
        if steps.is_step(node, steps.activate) and can_absorb(node, node.kwargs["x"], effects, *kinds):
            absorb(node, node.kwargs["x"], effects, activation=node.kwargs["activation"])
