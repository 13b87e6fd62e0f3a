"""Removes what does nothing: idle dropout and unused questions about shapes."""

from torch.fx import Graph

from voxboost.graph import calls
from voxboost.graph.effects import asks_only_for_shape
from voxboost.graph.passes.editing import bypass

_DROPOUTS = {"dropout", "dropout3d", "feature_dropout", "alpha_dropout", "feature_alpha_dropout"}


def run(graph: Graph) -> None:
    for node in reversed(graph.nodes):
        if not node.users and (asks_only_for_shape(node) or calls.name_of(node) == "getitem"):
            graph.erase_node(node)
    for node in list(graph.nodes):
        arguments = calls.arguments_of(node) if (calls.name_of(node) or "").removesuffix("_") in _DROPOUTS else None
        if arguments and (arguments.get("train", arguments.get("training")) is False or arguments["p"] == 0):
            bypass(node, arguments["input"])
