"""Moves bilinear layers onto our contraction."""

from torch.fx import Graph

from voxboost.graph import calls
from voxboost.ops.trilinear import bilinear


def run(graph: Graph) -> None:
    for node in graph.nodes:
        if calls.name_of(node) == "bilinear" and (arguments := calls.arguments_of(node)):
            node.target, node.args, node.kwargs = bilinear, tuple(arguments.values()), {}
