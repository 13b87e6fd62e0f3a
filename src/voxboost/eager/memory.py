"""What a model's earlier calls have shown. It is kept beside the model, whose attributes stay as they were."""

import contextlib
import inspect
import weakref
from collections.abc import Hashable
from dataclasses import dataclass, field

from torch import nn

from voxboost.core import kinds, torch_private


@dataclass
class Memory:
    # Kinds of call in which everything went to stock, and how many more of each may run unwatched.
    unhelped: dict[Hashable, int] = field(default_factory=dict)
    # The convolutions whose ties the model reads, by their order in a call.
    direct_convolutions: set[int] = field(default_factory=set)
    is_all_direct: bool = False
    was_made_direct: bool = False  # by the model around it, which a checkpoint's second run does not pass through
    was_intercepted: bool = False  # in a checkpoint's first run, by a mode that may have ended before the second
    # For each kind of call, the steps that might have read ties: their names, and how many convolutions came before.
    readers: dict[Hashable, set[tuple[str, int]]] = field(default_factory=dict)
    is_erratic: bool = False  # calls of one kind differ in those
    light_layers: int | None = None  # as its first call found them


_memories: dict[int, Memory] = {}  # by the id of each owner


def of(model: object) -> Memory:
    """Of a module, a function or a bound method."""
    owner = _owner(model)
    if (found := _memories.get(id(owner))) is None:
        found = Memory()
        with contextlib.suppress(TypeError):  # it has slots, and so no weak references
            weakref.finalize(owner, _memories.pop, id(owner), None).atexit = False
            _memories[id(owner)] = found
    return found


def light_layers_of(model: nn.Module) -> int:
    if (memory := of(model)).light_layers is None:
        memory.light_layers = kinds.light_layers(model)
    return memory.light_layers


def forget(model: object) -> None:
    if found := _memories.get(id(_owner(model))):
        vars(found).update(vars(Memory()))


def _owner(model: object) -> object:
    """`nn.DataParallel` makes new replicas at every step. They share their original's table of hooks."""
    if inspect.ismethod(model):
        model = model.__self__
    return vars(model).get(torch_private.FORWARD_HOOKS, model) if isinstance(model, nn.Module) else model
