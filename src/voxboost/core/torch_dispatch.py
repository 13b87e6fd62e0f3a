"""A trap for the next operator that this thread dispatches, even from TorchScript or C++.

A dispatch mode would do that too, but it hands every result to Python, after which `Subclass(data)` cannot give it
its own class. A dispatch key can let such operators pass.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from voxboost.core import torch_private, torch_versions

# What a tensor's constructor runs. None of them reads or writes values, unless through another operator.
_PASSING = "alias", "lift_fresh", "empty.memory_format", "to.device", "to.dtype", "to.dtype_layout"
_notices: list[Callable[[], None]] = []


def when_sprung(notice: Callable[[], None]) -> None:
    """It is called before the operator runs, once the trap is off again."""
    _notices.append(notice)


def set_trap(is_set: bool) -> None:
    torch_private.include_key(_key()[0], is_set)


def _spring(operator: Any, *args: Any, **kwargs: Any) -> Any:
    set_trap(False)
    with torch_versions.without_function_modes():
        for notice in _notices:
            notice()
        return operator(*args, **kwargs)


@functools.cache
def _key() -> tuple[Any, ...]:
    """With the libraries, whose registrations last as long as they do."""
    everything, aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    everything.fallback(_spring, torch_private.SPARE_KEY)
    for name in _PASSING:
        aten.impl(name, torch.library.fallthrough_kernel, torch_private.SPARE_KEY)
    return torch_private.parse_key(torch_private.SPARE_KEY), everything, aten
