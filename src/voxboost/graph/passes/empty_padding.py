"""Removes padding by nothing, which U-Nets ask for whenever their sizes are even."""

from torch.fx import Graph

from voxboost.graph import calls
from voxboost.graph.effects import Effects
from voxboost.graph.passes.editing import bypass


def run(graph: Graph) -> None:
    effects = Effects(graph)
    for node in list(graph.nodes):
        if calls.name_of(node) == "pad" and (arguments := calls.arguments_of(node)):
            # It still copies, which matters if either side is changed or handed out.
            is_private = node not in effects.escaped and not effects.is_written(node, arguments["input"])
            if is_private and isinstance(arguments["pad"], (list, tuple)) and not any(arguments["pad"]):
                bypass(node, arguments["input"])
