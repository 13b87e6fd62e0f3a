"""The edits that several passes make."""

from typing import Any

from torch.fx import Node

from voxboost.graph import facts, steps
from voxboost.graph.effects import Effects


def become(node: Node, step: Any, **arguments: Any) -> None:
    """The node keeps its users and its facts."""
    node.op, node.target, node.args, node.kwargs = "call_function", step, (), arguments


def bypass(node: Node, source: Node) -> None:
    node.replace_all_uses_with(source)
    node.graph.erase_node(node)


def can_absorb(node: Node, producer: Any, effects: Effects, *kinds: Any) -> bool:
    """Whether `producer` is a step of these kinds that ends in no activation, and only `node` reads it."""
    if not steps.is_step(producer, *kinds) or "activation" in producer.kwargs:
        return False
    return len(producer.users) == 1 and effects.can_wait(producer, node)


def absorb(node: Node, producer: Node, effects: Effects, **extra: Any) -> None:
    """Runs `producer` in the place of `node`, whose work the extra arguments describe."""
    become(node, producer.target, **producer.kwargs, **extra)
    node.meta["origin"] = facts.origin(producer)
    effects.writes[node] = effects.writes[producer]
    node.graph.erase_node(producer)


def reads_on_the_fly(user: Node, node: Node) -> bool:
    """Whether `user` is a convolution that could take `node` as a deferred input."""
    if not steps.is_step(user, steps.convolution) or user.kwargs["groups"] != 1:
        return False
    return [name for name, argument in user.kwargs.items() if argument is node] == ["x"]
