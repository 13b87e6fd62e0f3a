"""Finds and replaces the tensors in nested arguments and results."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

_LEAVES = {int, float, bool, str, type(None)}


def tensors_in(tree: Any) -> list[torch.Tensor]:
    if type(tree) is torch.Tensor:
        return [tree]
    found: dict[int, torch.Tensor] = {}
    _collect(tree, found, set())
    return list(found.values())


def _collect(node: Any, found: dict[int, torch.Tensor], seen: set[int]) -> None:
    """It runs for every watched call, and so builds nothing."""
    if isinstance(node, torch.Tensor):
        found[id(node)] = node
        return
    if type(node) is not tuple:  # only what can change can hold itself
        if id(node) in seen:
            return
        seen.add(id(node))
    for item in _items(node):
        if type(item) not in _LEAVES:
            _collect(item, found, seen)


def _items(node: Any) -> Iterable[Any]:
    if isinstance(node, (tuple, list)):
        return node
    if isinstance(node, dict):
        return node.values()
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        return [getattr(node, field.name, None) for field in dataclasses.fields(node)]
    return ()


def may_hide_tensors(tree: Any) -> bool:
    """Whether it has a container that `tensors_in` does not open, such as a deque or a class of the user's."""
    if type(tree) in _LEAVES or isinstance(tree, (torch.Tensor, np.ndarray, np.generic, range, bytes)):
        return isinstance(tree, np.ndarray) and tree.dtype == object
    if isinstance(tree, (tuple, list, dict)):
        return any(map(may_hide_tensors, _items(tree)))
    return hasattr(tree, "__getitem__") or hasattr(tree, "__iter__")


def map_tensors(function: Callable[[torch.Tensor], torch.Tensor], tree: Any) -> Any:
    """Lists, dictionaries and dataclasses are updated in place, since a module may fill one for its caller."""
    return function(tree) if type(tree) is torch.Tensor else _Mapper(function).map(tree)


class _Mapper:
    def __init__(self, function: Callable[[torch.Tensor], torch.Tensor]) -> None:
        self._function = function
        self._done: dict[int, tuple[Any, Any]] = {}  # what appears twice stays one object

    def map(self, node: Any) -> Any:
        if id(node) not in self._done:
            self._done[id(node)] = node, node
            self._done[id(node)] = node, self._map_new(node)
        return self._done[id(node)][1]

    def _map_new(self, node: Any) -> Any:
        if isinstance(node, torch.Tensor):
            return self._function(node)
        if isinstance(node, tuple):
            items = [self.map(item) for item in node]
            if all(new is old for new, old in zip(items, node, strict=True)):
                return node
            return type(node)(*items) if hasattr(node, "_fields") else type(node)(items)
        if isinstance(node, (list, dict)):
            for key, item in list(enumerate(node) if isinstance(node, list) else node.items()):
                if (new := self.map(item)) is not item:
                    node[key] = new
        elif dataclasses.is_dataclass(node) and not isinstance(node, type):
            for field in dataclasses.fields(node):
                item = getattr(node, field.name, None)
                if (new := self.map(item)) is not item:
                    object.__setattr__(node, field.name, new)  # it may be frozen
        return node
