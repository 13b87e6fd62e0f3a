"""Looks up torch's private names, any of which a release may drop or change. A lookup never raises.

Once there is a fault, every call goes to stock, on a path that uses none of the needed names.
"""

import functools
import importlib
import threading
from collections.abc import Callable
from typing import Any

import torch

from voxboost.core.messages import cause

_ABSENT = object()

faults: list[str] = []  # reasons not to run our own code on this torch; only the first is shown


class _Checking(threading.local):
    is_on = False  # in the thread that is checking this torch


checking = _Checking()


class _Missing:
    """Stands in for a missing name. It can be a base class or a key, and nothing is an instance of it."""

    def __init__(self, *_: Any, **__: Any) -> None:
        raise RuntimeError("voxboost used a part of torch that this version lacks")


def needed(path: str, *, tried_with: tuple[Any, ...] | None = None) -> Any:
    """What `torch.<path>` names. Its absence is a fault.

    A function that may be called before the check at first use is `tried_with` some arguments now.
    """
    found = _find(path)
    if found is _ABSENT:
        faults.append(f"torch.{path} is missing")
        return _Missing
    if tried_with is not None and (error := _error_of(found, tried_with)):
        faults.append(f"torch.{path} fails ({error})")
        return _Missing
    return found


def optional(path: str, otherwise: Any = None, *, tried_with: tuple[Any, ...] | None = None) -> Any:
    """What `torch.<path>` names, or `otherwise`. For a name without which results are just as right."""
    found = _find(path)
    if found is _ABSENT or (tried_with is not None and _error_of(found, tried_with)):
        return otherwise
    return found


def needed_variable(path: str) -> Callable[[], Any]:
    """A function that reads the present value of a name that torch assigns to."""
    needed(path)
    return optional_variable(path, None)


def optional_variable(path: str, otherwise: Any) -> Callable[[], Any]:
    owner, _, name = path.rpartition(".")
    return functools.partial(getattr, _find(owner), name, otherwise)


def needed_name(path: str) -> str:
    """The last part of a needed path, for what is reached through an instance or recognised by its name."""
    needed(path)
    return path.rpartition(".")[2]


def needed_attribute(example: object, name: str) -> str:
    """The name of an attribute that only instances have. Its absence from the example is a fault."""
    if not hasattr(example, name):
        faults.append(f"{type(example).__name__}.{name} is missing")
    return name


def unchecked_name(name: str) -> str:
    """Marks a name that cannot be looked up ahead. Its users must cope with never meeting it."""
    return name


def _find(path: str) -> Any:
    found: Any = torch
    try:
        for name in path.split("."):
            found = getattr(found, name) if hasattr(found, name) else _submodule(found, name)
    except Exception:  # importing one of torch's modules can raise anything
        return _ABSENT
    return found


def _submodule(package: Any, name: str) -> Any:
    return importlib.import_module(f"{package.__name__}.{name}") if hasattr(package, "__path__") else _ABSENT


def _error_of(function: Callable[..., Any], arguments: tuple[Any, ...]) -> str | None:
    try:
        function(*arguments)
    except Exception as error:
        return cause(error)
    return None
