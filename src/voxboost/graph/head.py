"""Cuts a traced network before its final 1×1×1 convolution, if it ends in one."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule

from voxboost.graph import calls, facts
from voxboost.graph.effects import ANY_LAYOUT
from voxboost.graph.optimiser import Optimised, Settings


class Head(NamedTuple):
    weight: torch.Tensor  # [classes, features]
    bias: torch.Tensor


def find(traced: GraphModule) -> Head | None:
    """The linear map that gives the first result."""
    if (arguments := _final_convolution(traced)) is None:
        return None
    weight, bias = (
        node and getattr(traced, node.target).detach().float() for node in (arguments["weight"], arguments["bias"])
    )
    return Head(weight.flatten(1), weight.new_zeros(len(weight)) if bias is None else bias)


def first_result(traced: GraphModule, settings: Settings, headless: bool) -> Callable[[torch.Tensor], torch.Tensor]:
    """Optimises the graph, which it takes over, to give that result alone, in any layout."""
    output: Any = traced.graph.find_nodes(op="output")[0]
    result, arguments = output.args[0][0], _final_convolution(traced)
    output.args, output.meta[ANY_LAYOUT] = (arguments["input"] if headless and arguments else result,), True
    for node in reversed(traced.graph.nodes):  # the head, and those for deep supervision
        if not node.users and calls.name_of(node) in calls.CONVOLUTIONS:
            traced.graph.erase_node(node)
    return Optimised(traced, settings)


def _final_convolution(traced: GraphModule) -> dict[str, Any] | None:
    output: Any = traced.graph.find_nodes(op="output")[0]
    node = output.args[0][0]
    if not facts.is_volume(node) or calls.name_of(node) not in calls.CONVOLUTIONS:
        return None
    given = calls.arguments_of(node)
    if not given or len(node.users) > 1 or given["transposed"] or given["groups"] != 1:
        return None
    later = [each for each in traced.graph.nodes if each > node]
    is_fixed = all(each is None or each.op == "get_attr" for each in (given["weight"], given["bias"]))
    is_undisturbed = not any(map(calls.is_in_place, later))
    if not (is_fixed and is_undisturbed) or getattr(traced, given["weight"].target).shape[2:].numel() != 1:
        return None
    keeps_size = facts.example(node).shape[2:] == facts.example(given["input"]).shape[2:]
    return given if keeps_size and set(given["stride"]) == {1} else None
