"""Stock's nodes save the very tensor that they were given, and so see a later `x.data = other`. Ours save aliases.

This passes such an assignment on to them.
"""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from voxboost.core import torch_storage

SET_DATA = torch.Tensor.data.__set__  # type: ignore[attr-defined]

Viewing = Callable[[torch.Tensor], torch.Tensor]


class _Alias(NamedTuple):
    original: weakref.ref[torch.Tensor]
    alias: weakref.ref[torch.Tensor]
    view: Viewing | None


class _State(threading.local):
    aliases: list[_Alias] | None = None  # those made in this forward pass


_state = _State()


@contextlib.contextmanager
def followed() -> Iterator[None]:
    """For a model's forward pass, unless it is part of another's."""
    before = _state.aliases
    _state.aliases = [] if before is None and torch.is_grad_enabled() else before
    try:
        yield
    finally:
        _state.aliases = before


def note(original: torch.Tensor, alias: torch.Tensor, view: Viewing | None = None) -> None:
    if _state.aliases is not None and not original.is_inference():
        _state.aliases.append(_Alias(weakref.ref(original), weakref.ref(alias), view))


def set_data(x: torch.Tensor, data: torch.Tensor) -> None:
    """Once both are revealed. Data of another shape only frees the memory, until the model puts it back."""
    before = x.detach() if any(each.original() is x for each in _state.aliases or ()) else None
    x.data = data
    if before is not None and (before.shape, before.dtype, before.device) == (x.shape, x.dtype, x.device):
        _pass_on(x)


def _pass_on(x: torch.Tensor) -> None:
    """An alias that has died may still have aliases of its own."""
    values = {id(weakref.ref(x)): x.detach()}  # by weak reference, of which each tensor has only one
    for original, reference, view in _state.aliases or ():
        if id(original) in values:
            values[id(reference)] = view(values[id(original)]) if view else values[id(original)]
            if (alias := torch_storage.follow(reference)) is not None:
                alias.data = values[id(reference)]
