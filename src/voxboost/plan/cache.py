"""The plans that have been made, up to a bound, and a decorator that makes one from a function."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, ParamSpec, TypeVar

import torch

from voxboost.core.fusion import Activation, Epilogue, Source
from voxboost.plan import buffers, draft, threads
from voxboost.plan.buffers import Buffer
from voxboost.plan.plans import Plan

_MOST_LAUNCHES = 20_000  # in all the plans that are kept, at about a kilobyte each
_P = ParamSpec("_P")
_R = TypeVar("_R")

_plans: dict[Hashable, tuple[Any, int]] = {}  # the oldest first
_HOLDERS: set[type] = {list, tuple, Activation, Epilogue, Source}


def holds_memory(kind: type[_R]) -> type[_R]:
    """Marks a named tuple in which `planned` is to look for tensors."""
    _HOLDERS.add(kind)
    return kind


def remembered(key: Hashable, make: Callable[[], tuple[_R, int]]) -> _R:
    """What `make` gave for this key and this many threads. It also gives the number of launches in that."""
    key = key, threads.count()
    if (found := _plans.get(key)) is None:
        found = _plans[key] = make()
        kept = list(_plans.items())  # which no other thread can change
        total = sum(launches + 1 for _, (_, launches) in kept)
        for oldest, (_, launches) in kept[:-1]:
            if total <= _MOST_LAUNCHES:
                break
            total -= launches + 1
            _plans.pop(oldest, None)
    return found[0]


def forget() -> None:
    _plans.clear()


def planned(emit: Callable[_P, _R]) -> Callable[_P, _R]:
    """Lets a function on buffers be called on tensors too, by running its plan for their shapes.

    Its arguments are hashable, or buffers, in lists and tuples. It gives one buffer, or a tuple of buffers and None.
    """

    @functools.wraps(emit)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> Any:
        if draft.current.launches is not None:
            return emit(*args, **kwargs)
        tensors: list[torch.Tensor] = []
        key = emit, tuple(kwargs), _described((*args, *kwargs.values()), tensors)
        plan, present = remembered(key, functools.partial(_plan, emit, args, kwargs))
        results = iter(plan(tensors))
        return next(results) if present is None else tuple(next(results) if each else None for each in present)

    return call


def _described(tree: Any, tensors: list[torch.Tensor]) -> Hashable:
    if isinstance(tree, torch.Tensor):
        tensors.append(tree)
        return tree.shape, tree.stride(), tree.dtype
    if type(tree) in _HOLDERS:
        return type(tree), *[_described(each, tensors) for each in tree]
    return tree


def _plan(emit: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Plan, Any], int]:
    """The plan, and which of a tuple's members are buffers."""
    given: list[Buffer] = []

    def with_buffers(tree: Any) -> Any:
        if isinstance(tree, torch.Tensor):
            given.append(buffers.given(len(given), tree.shape, tree.stride(), tree.dtype))
            return given[-1]
        if type(tree) not in _HOLDERS:
            return tree
        return getattr(tree, "_make", type(tree))(map(with_buffers, tree))

    args, kwargs, present = with_buffers(args), {name: with_buffers(each) for name, each in kwargs.items()}, None

    def results() -> list[Buffer]:
        nonlocal present
        returned = emit(*args, **kwargs)
        if isinstance(returned, Buffer):
            return [returned]
        present = [each is not None for each in returned]
        return [each for each in returned if each is not None]

    plan = Plan(results, len(given))
    return (plan, present), len(plan)
