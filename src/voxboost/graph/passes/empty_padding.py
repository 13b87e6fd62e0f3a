"""Removes padding by nothing, which U-Nets ask for whenever their sizes are even."""

from torch.fx import Graph

from voxboost.graph import calls
from voxboost.graph.effects import Effects, allocates
from voxboost.graph.passes.editing import bypass


def run(graph: Graph) -> None:
    effects = Effects(graph)
    for node in list(graph.nodes):
        if calls.name_of(node) == "pad" and (arguments := calls.arguments_of(node)):
            # It still makes a dense copy, which matters if the input is a view, or either is changed or handed out.
            source, amounts = arguments["input"], arguments["pad"]
            is_private = (
                allocates(source)
                and effects.escaped.isdisjoint([node, source])
                and not effects.is_written(node, source)
            )
            if is_private and isinstance(amounts, (list, tuple)) and not any(amounts):
                bypass(node, source)
