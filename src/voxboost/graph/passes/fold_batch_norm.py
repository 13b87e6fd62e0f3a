"""Folds a norm with fixed statistics into the convolution before it.

Its scale joins the convolution's output, not its weights, which may change between calls.
"""

from torch.fx import Graph

from voxboost.core.fusion import FixedNorm
from voxboost.graph import steps
from voxboost.graph.effects import Effects
from voxboost.graph.passes.editing import absorb, can_absorb


def run(graph: Graph) -> None:
    effects = Effects(graph)
    for node in list(graph.nodes):
        if not steps.is_step(node, steps.norm) or node.kwargs["own_statistics"] is not False:
            continue
        producer, (mean, variance) = node.kwargs["x"], node.kwargs["running"]
        is_free = can_absorb(node, producer, effects, steps.convolution) and "fixed_norm" not in producer.kwargs
        if is_free and mean is not None and variance is not None:
            fixed = FixedNorm(mean, variance, node.kwargs["weight"], node.kwargs["bias"], node.kwargs["eps"])
            absorb(node, producer, effects, fixed_norm=fixed)
