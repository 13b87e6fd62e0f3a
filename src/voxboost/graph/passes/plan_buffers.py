"""Finds each buffer's last reader, which may then overwrite it or give it back piece by piece."""

from torch.fx import Graph, Node

from voxboost.graph import steps
from voxboost.graph.effects import Effects, allocates


def run(graph: Graph) -> None:
    effects = Effects(graph)
    last_reader = {owner: node for node in graph.nodes for owner in effects.memory(node.all_input_nodes)}

    def is_spent(node: Node, name: str) -> bool:
        memory = effects.memory([node.kwargs[name]])
        others = effects.memory(argument for key, argument in node.kwargs.items() if key != name)
        return all(
            isinstance(owner, Node)
            and (allocates(owner) or steps.is_step(owner))
            and last_reader[owner] is node
            and owner not in effects.escaped | others
            for owner in memory
        )

    for node in graph.nodes:
        if steps.is_step(node, steps.add) and not is_spent(node, "x") and is_spent(node, "other"):
            node.kwargs = {**node.kwargs, "x": node.kwargs["other"], "other": node.kwargs["x"]}
        if steps.is_step(node, steps.convolution, steps.norm, steps.activate, steps.add) and is_spent(node, "x"):
            node.update_kwarg("spent", True)
