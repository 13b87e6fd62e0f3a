"""Reads a module's code for signs that it depends on layout, or on ties between pooled values."""

import dis
import functools
import inspect
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

_LAYOUT_DEPENDENT = frozenset(
    {
        *("view", "view_as", "view_as_complex", "local_response_norm", "resize_"),  # raise or misread
        *("as_strided", "as_strided_", "data", "data_ptr", "is_contiguous", "storage", "untyped_storage"),
        *("batch_norm", "group_norm", "native_batch_norm", "native_group_norm"),  # lose accuracy
        "instance_norm",  # mishandles a channels-last gradient
        *("rand_like", "randn_like"),  # draw other numbers from the same seed
    }
)
_FOREIGN_KERNEL = "<autograd function>"  # which may hand its tensors to code that assumes they are contiguous
_MAY_COPY = frozenset({"flatten", "ravel", "rearrange", "reshape", "reshape_as"})  # a view only in some layouts
_ITEM_ASSIGNMENT = "<item assignment>"
_ENTRIES = ("forward", "_conv_forward", "_apply_instance_norm")
_DEEPEST_CALL = 6


def names_used(module: nn.Module, replaced: type | None) -> set[str]:
    """The names in `forward` and all that it calls, apart from `replaced` and other modules."""
    classes = [
        base for base in type(module).__mro__ if base is not nn.Module and not (replaced and issubclass(replaced, base))
    ]
    # A module may call its descendants' other methods, which no boundary of theirs then guards.
    inner = {base for each in module.modules() if each is not module for base in type(each).__mro__}
    helpers = [vars(base) for base in inner if not base.__module__.startswith(("torch.", "builtins"))]
    names, seen = set(_ENTRIES), set()

    def visit(thing: Any, depth: int) -> None:
        if id(thing) in seen or depth > _DEEPEST_CALL or isinstance(thing, nn.Module):
            return
        seen.add(id(thing))
        kept.append(thing)
        if isinstance(thing, type):
            if issubclass(thing, torch.autograd.Function):
                names.add(_FOREIGN_KERNEL)
        elif isinstance(thing, (staticmethod, classmethod, types.MethodType)):
            visit(thing.__func__, depth)
        elif isinstance(thing, functools.partial):
            visit(thing.func, depth)
        elif isinstance(thing, torch.jit.ScriptFunction):
            names.add(_FOREIGN_KERNEL)
        elif isinstance(thing, (types.BuiltinFunctionType, types.MethodDescriptorType)):
            names.add(thing.__name__)
            visit(getattr(thing, "__self__", None), depth)
        elif isinstance(thing, types.FunctionType):
            if _is_library_function(thing):
                names.add(thing.__name__)
                visit(getattr(thing, "__wrapped__", None), depth)  # a decorator, such as `torch.no_grad`
                return
            own = set(_names_in(thing.__code__))
            names.update(own)
            for callee in (*_referenced(thing, own), *members(own)):
                visit(callee, depth + 1)

    def members(wanted: set[str]) -> Iterator[Any]:
        for namespace in (vars(module), *map(vars, classes)):
            yield from (namespace[name] for name in wanted - {"__init__"} if name in namespace)
        for namespace in helpers:
            yield from (namespace[name] for name in wanted - {"__init__", *_ENTRIES} if name in namespace)

    kept: list[Any] = []  # so that no id is reused
    for entry in list(members(names)):
        visit(entry, 0)
    return names


def depends_on_layout(names: set[str]) -> bool:
    writes = _ITEM_ASSIGNMENT in names or any(name.endswith("_") and not name.startswith("_") for name in names)
    if writes and not names.isdisjoint(_MAY_COPY):
        return True
    return _FOREIGN_KERNEL in names or not names.isdisjoint(_LAYOUT_DEPENDENT)


def layout_dependent(names: set[str]) -> list[str]:
    """Those of the names that alone make a module strict."""
    return sorted(names & _LAYOUT_DEPENDENT)


def recomputes(names: set[str]) -> bool:
    return not names.isdisjoint({"checkpoint", "checkpoint_sequential"})


def uses_pooling_indices(module: nn.Module, names: set[str]) -> bool:
    if isinstance(module, (nn.MaxPool3d, nn.AdaptiveMaxPool3d)) and module.return_indices:
        return True
    pools = not names.isdisjoint({"max_pool3d", "adaptive_max_pool3d"})
    return (pools and "return_indices" in names) or not names.isdisjoint({"max_unpool3d", "max_pool3d_with_indices"})


def _is_library_function(function: types.FunctionType) -> bool:
    """Whether its name says all that we need to know. Stock modules' methods are read like any others."""
    home = function.__globals__.get("__name__", "")
    return home.split(".")[0] in ("torch", "einops", "voxboost") and not home.startswith("torch.nn.modules.")


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    if any(dis.opname[operation] in ("STORE_SUBSCR", "STORE_SLICE") for operation in code.co_code[::2]):
        yield _ITEM_ASSIGNMENT
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)
        elif isinstance(constant, tuple) and "return_indices" in constant:  # the keywords of a call
            yield "return_indices"


def _referenced(function: types.FunctionType, names: set[str]) -> Iterator[Any]:
    """Closed-over values, globals, and attributes of those that are Python modules or classes."""
    pending = [function.__globals__[name] for name in names if name in function.__globals__]
    for cell in function.__closure__ or ():
        try:
            pending.append(cell.cell_contents)
        except ValueError:  # not assigned yet
            continue
    opened = set()
    while pending:
        thing = pending.pop()
        yield thing
        if (inspect.ismodule(thing) or (inspect.isclass(thing) and thing is not nn.Module)) and id(thing) not in opened:
            opened.add(id(thing))
            pending.extend(vars(thing)[name] for name in names if name in vars(thing))
