"""What a model's earlier calls have shown. It is kept beside the model, whose attributes stay as they were."""

import weakref
from collections.abc import Hashable
from dataclasses import dataclass, field

from torch import nn


@dataclass
class Memory:
    # Kinds of call in which everything went to stock, and how many more of each may run unwatched.
    unhelped: dict[Hashable, int] = field(default_factory=dict)
    # The convolutions whose ties the model reads, by their order in a call.
    direct_convolutions: set[int] = field(default_factory=set)


_memories: dict[int, Memory] = {}  # by the id of each owner


def of(model: object) -> Memory:
    owner = _owner(model)
    if (found := _memories.get(id(owner))) is None:
        found = _memories[id(owner)] = Memory()
        weakref.finalize(owner, _memories.pop, id(owner), None).atexit = False
    return found


def forget(model: object) -> None:
    _memories.pop(id(_owner(model)), None)


def _owner(model: object) -> object:
    """`nn.DataParallel` makes new replicas at every step. They share their original's table of hooks."""
    return vars(model).get("_forward_hooks", model) if isinstance(model, nn.Module) else model
