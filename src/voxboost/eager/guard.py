"""Notices code that could reach a placeholder without going through torch's Python functions."""

import sys
import types
from typing import Any

import torch

from voxboost.core import torch_private, torch_versions

# Of torch's own bindings, those that only ask or switch a mode that we read at each call.
_HARMLESS = (
    *("is_", "get_", "has_", "are_", "len_", "top_", "instancecheck"),
    *("set_grad", "autocast_", "set_autocast", "clear_autocast"),
    *torch_private.HARMLESS_BINDINGS,
)
_TENSOR_METHODS_WITHOUT_MODE = {"as_subclass", torch_private.MAKE_SUBCLASS, torch_private.MAKE_WRAPPER_SUBCLASS, "set_"}
# Any other of torch's objects may order or redirect work, as a stream or an event does.
_DESCRIPTIONS = (torch.Size, torch.dtype, torch.device, torch.Generator)
_WAKE_OTHER_CODE = {"_thread", "_queue", "_asyncio", "_lsprof", "_greenlet", "time.sleep", "sys.setprofile"}
_FORKING = {"posix.fork", "posix.forkpty", "_posixsubprocess.fork_exec"}  # nothing can be compiled in their handlers

_verdicts: dict[tuple[Any, ...], bool] = {}


def is_foreign(function: Any) -> bool:
    """Of a function written in C that Python is about to call: an extension's, or one that hands work to a thread."""
    owner = function.__self__
    key = function.__module__, type(owner), function.__name__
    if (verdict := _verdicts.get(key)) is None:
        verdict = _verdicts[key] = _judge(function, owner)
    return verdict


def applies_custom_function(function: Any) -> bool:
    """Whether this is the C part of an autograd function's `apply`. Older torch wraps it in Python."""
    owner = function.__self__
    return function.__name__ == "apply" and isinstance(owner, type) and issubclass(owner, torch.autograd.Function)


def _judge(function: Any, owner: Any) -> bool:
    name = function.__name__
    if isinstance(owner, torch.Tensor) or owner is torch.Tensor:
        return name in _TENSOR_METHODS_WITHOUT_MODE
    if isinstance(owner, _DESCRIPTIONS):
        return False
    if type(owner) is type(torch_versions.without_function_modes()):  # what runs inside it still meets the dispatcher
        return False
    is_method = not (owner is None or isinstance(owner, types.ModuleType) or function.__module__)
    module = _defining_module(owner, name) if is_method else function.__module__ or ""
    package = module.partition(".")[0]
    if package == "torch":
        is_native = module in ("torch", *torch_versions.NATIVE_OPERATOR_MODULES) and not is_method
        is_operator = (is_native and "pybind" not in type(owner).__name__) or module.startswith(
            torch_versions.OPERATOR_NAMESPACES
        )
        return not (is_operator or name.lstrip("_").startswith(_HARMLESS))
    if package in _WAKE_OTHER_CODE or f"{module}.{name}" in _WAKE_OTHER_CODE | _FORKING:
        return True
    return not (package in sys.stdlib_module_names or package == "numpy")


def _defining_module(owner: Any, name: str) -> str:
    classes = (*owner.__mro__, *type(owner).__mro__) if isinstance(owner, type) else type(owner).__mro__
    return next((each.__module__ for each in classes if name in vars(each)), "")
