"""Lets a convolution gather, while it writes its output, the statistics that a norm will need."""

from torch.fx import Graph

from voxboost.graph import steps
from voxboost.graph.effects import Effects


def run(graph: Graph) -> None:
    effects = Effects(graph)
    for node in list(graph.nodes):
        if not steps.is_step(node, steps.norm) or node.kwargs["own_statistics"] is not True:
            continue
        producer = node.kwargs["x"]
        if steps.is_step(producer, steps.convolution) and not effects.is_written(producer):
            if "moments" not in producer.kwargs:
                with graph.inserting_before(producer):
                    producer.update_kwarg("moments", graph.call_function(steps.moments))
            node.update_kwarg("moments", producer.kwargs["moments"])
