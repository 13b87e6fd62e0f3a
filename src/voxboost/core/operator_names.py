"""Stock operators by name, whether they were called as functions, methods or symbols."""

import functools
from typing import Any

import torch

from voxboost.core import torch_graphs, torch_versions

_SYMBOLS = {"truediv": "div", "floordiv": "floor_divide", "mod": "remainder", "invert": "bitwise_not", "not_": "not"}
_SYMBOLS |= {symbol + end: f"bitwise_{symbol}" for symbol in ("and", "or", "xor") for end in ("", "_")}
_BINARY = (
    "add",
    "sub",
    "mul",
    "div",
    "truediv",
    "floordiv",
    "mod",
    "pow",
    "matmul",
    "and",
    "or",
    "xor",
    "lshift",
    "rshift",
)
SYNONYMS = {"concat": "cat", "concatenate": "cat", "setitem": "setitem_", "setattr": "setattr_"}
_TORCH_MODULES = ("torch", "torch.functional", "torch.nn.functional", *torch_versions.NATIVE_OPERATOR_MODULES)
_MAY_RETURN_THEIR_INPUT = {"positive", "conj_physical"}
_ALSO_REDUCE = {"max", "min", "equal"}  # though some of their overloads are tagged
_UNTAGGED = {"prelu", "gelu", "elu", "leaky_relu", "hardswish", "mish"}  # in some versions of torch


def of_symbol(name: str) -> str:
    """aten's name for one from `operator`, or a special method's without its underscores. In place ends in one."""
    if name[1:] in _BINARY and name[0] in "ir":
        return f"{of_symbol(name[1:])}_" if name[0] == "i" else of_symbol(name[1:])
    return _SYMBOLS.get(name, SYNONYMS.get(name, name))


def of_function(function: Any) -> str | None:
    """As aten names it, so an in-place call ends in an underscore. None if it is not one of torch's."""
    if schema := torch_graphs.schema_of(function):
        namespace, name = schema.name.split("::")
        is_torch = namespace == "aten"
    else:
        if getattr(function, "__name__", "") == "__get__":  # of an attribute
            function = function.__self__
        name = getattr(getattr(function, "fget", function), "__name__", "")
        is_method = getattr(torch.Tensor, name, None) is function
        is_torch = is_method or getattr(function, "__module__", None) in _TORCH_MODULES
    if not is_torch:
        return None
    return of_symbol(name[2:-2] if name.startswith("__") else name)


@functools.cache
def is_elementwise(name: str) -> bool:
    """One that draws random numbers is not, since it draws them in the order of memory."""
    if name in _MAY_RETURN_THEIR_INPUT | _ALSO_REDUCE or is_random(name):
        return False
    return name in _UNTAGGED or _has_tag(name, torch.Tag.pointwise)


@functools.cache
def is_random(name: str) -> bool:
    return _has_tag(name, torch.Tag.nondeterministic_seeded)


def _has_tag(name: str, tag: torch.Tag) -> bool:
    packet: Any = getattr(torch.ops.aten, name, None)
    return torch_graphs.is_operator_packet(packet) and any(tag in getattr(packet, x).tags for x in packet.overloads())
