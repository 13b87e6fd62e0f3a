"""One name and one set of arguments for a call, whether it is a function, a method or an aten operator."""

import inspect
from typing import Any

import torch
from torch.fx import Node

from voxboost.core import torch_tracing, torch_versions
from voxboost.core.operator_names import SYNONYMS, of_symbol

CONVOLUTIONS = ("conv3d", "conv_transpose3d", "convolution", "_convolution")
_OPERATOR_MODULES = ("_operator", "operator", "builtins", "math")
_TORCH_MODULES = ("torch", "torch.functional", "torch.nn.functional")
_OVERLOADS = {"add": "Tensor", "add_": "Tensor", "conv_transpose3d": "input"}


def name_of(node: Node) -> str | None:
    """As aten names it, so an in-place call ends in an underscore. None if it is not one of torch's."""
    target = node.target
    if node.op == "call_method":
        name = str(target)
        return of_symbol(name[2:-2]) if name.startswith("__") else name
    if node.op != "call_function":
        return None
    if schema := torch_tracing.schema_of(target):
        namespace, name = schema.name.split("::")
        return of_symbol(name[2:-2]) if name.startswith("__") else name if namespace == "aten" else None
    name, module = getattr(target, "__name__", ""), getattr(target, "__module__", None) or ""
    if module in _OPERATOR_MODULES:
        return of_symbol(name)
    if torch_tracing.is_operator_packet(target):
        return name if getattr(torch.ops.aten, name, None) is target else None
    is_torch = module in _TORCH_MODULES or module in torch_versions.NATIVE_OPERATOR_MODULES
    return SYNONYMS.get(name, name) if is_torch else None


def arguments_of(node: Node) -> dict[str, Any] | None:
    """Every argument by name, defaults included, with the first called `input`. None if they do not fit.

    Every kind of convolution has `transposed` and `output_padding`.
    """
    parameters = _parameters(node)
    if not parameters or len(node.args) > len(parameters):
        return None
    first = next(iter(parameters))
    bound = {**parameters, **dict(zip(parameters, node.args, strict=False))}
    for name, value in node.kwargs.items():
        bound[first if name == "input" else name] = value
    if len(bound) > len(parameters) or any(value is inspect.Parameter.empty for value in bound.values()):
        return None
    named = {"input" if name == first else name: value for name, value in bound.items()}
    if (kind := name_of(node)) in CONVOLUTIONS:
        return {"transposed": kind == "conv_transpose3d", "output_padding": 0, **named}
    return named


def _parameters(node: Node) -> dict[str, Any]:
    name, empty = name_of(node) or "", inspect.Parameter.empty
    if inspect.isfunction(node.target) and "args" not in (own := inspect.signature(node.target).parameters):
        return {parameter.name: parameter.default for parameter in own.values()}
    overload = getattr(getattr(torch.ops.aten, name, None), _OVERLOADS.get(name, "default"), None)
    if not (schema := torch_tracing.schema_of(node.target) or torch_tracing.schema_of(overload)):
        return {}
    found = {each.name: each.default_value if each.has_default_value() else empty for each in schema.arguments}
    return {**found, "return_indices": False} if name.endswith("max_pool3d") else found


def is_in_place(node: Node) -> bool:
    """Whether the call writes to its first argument."""
    if (name_of(node) or "").endswith("_") or node.kwargs.get("inplace"):
        return True
    return inspect.isfunction(node.target) and bool((arguments_of(node) or {}).get("inplace"))
