"""A Python function for each node of a TorchScript graph. Containers are Python's own; the rest is torch's operator."""

import collections
import functools
import operator
import re
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch

from voxboost.core import torch_dispatch, torch_graphs, torch_private, torch_versions
from voxboost.pending import placeholders

Function = Callable[..., Sequence[Any]]  # from a node's inputs to its outputs


class Unsupported(Exception):
    """The message says why TorchScript must run the model itself."""


_CHANGES_ITSELF = "it changes its own attributes"
_OBSTACLES = {
    "prim::SetAttr": _CHANGES_ITSELF,
    "prim::Print": "it prints",
    "prim::PythonOp": "it calls Python",
    "prim::CallMethod": "it calls a method that TorchScript cannot inline",
    "prim::ModuleContainerIndex": "it picks a submodule while it runs",
    "prim::fork": "it forks",
    "prim::ConstantMKLDNNTensor": "it is optimised for oneDNN",
}
_READ_NO_VALUES = {"size", "dim", "len", "numel", "dtype", "device", "layout", "is_cuda", "is_nested", "requires_grad"}
_DTYPES = {5: torch.float16, 6: torch.float32, 15: torch.bfloat16}  # a graph has numbers for them
_TYPE_VARIABLE = re.compile(r"\b(t|Any)\w*\b")
_ARITHMETIC = ("aten::add.Tensor(", "aten::sub.Tensor(", "aten::mul.Tensor(", "aten::div.Tensor(")


def _raise(message: str, kind: str | None = None) -> None:
    raise torch.jit.Error(f"{kind or 'Exception'}: {message}")


def _format(template: str, *values: Any) -> str:
    first, *parts = template.split("{}", len(values))
    return first + "".join(f"{value}{part}" for value, part in zip(values, parts, strict=False))


def _is(left: Any, right: Any) -> bool:
    return left is right or (type(left) is type(right) and type(left) in (int, float) and left == right)


def _in_place(edit: Callable[..., Any]) -> Callable[..., Any]:
    def run(container: Any, *rest: Any) -> Any:
        edit(container, *rest)
        return container

    return run


_BUILT_IN: dict[str, Callable[..., Any]] = {
    "prim::ListConstruct": lambda *items: list(items),
    "prim::TupleConstruct": lambda *items: items,
    "prim::DictConstruct": lambda *items: dict(zip(items[::2], items[1::2], strict=True)),
    "prim::TupleIndex": operator.getitem,
    "prim::Uninitialized": lambda: None,
    "prim::unchecked_cast": lambda value: value,
    "prim::RaiseException": _raise,
    "prim::data": operator.attrgetter("data"),
    "prim::NumToTensor": lambda number: torch.tensor(number, dtype=torch.float64 if type(number) is float else None),
    "aten::__is__": _is,
    "aten::__isnot__": lambda left, right: not _is(left, right),
    "aten::format": _format,
    "aten::warn": lambda message, *_: warnings.warn(message, stacklevel=2),
}
_READS: dict[str, Callable[..., Any]] = {
    "aten::__getitem__": operator.getitem,
    "aten::__contains__": operator.contains,
    "aten::len": len,
    "aten::add": operator.add,
    "aten::mul": operator.mul,
    "aten::list": list,
    "aten::copy": lambda container: container.copy(),
    "aten::slice": lambda items, *bounds: items[slice(*bounds)],
    "aten::keys": list,
    "aten::values": lambda table: list(table.values()),
    "aten::items": lambda table: list(table.items()),
    "aten::get": dict.get,
}
_EDITS: dict[str, Callable[..., Any]] = {
    "aten::append": _in_place(list.append),
    "aten::add_": _in_place(list.extend),
    f"aten::{torch_private.SET_ITEM}": _in_place(operator.setitem),
    "aten::extend": list.extend,
    "aten::insert": list.insert,
    "aten::reverse": list.reverse,
    "aten::pop": lambda container, *rest: container.pop(*rest),
}


def constant(node: Any) -> Any:
    kind = node.output().type().kind()
    if kind == "FunctionType":  # left over from inlining
        return None
    return node.t("value") if kind == "TensorType" else node.output().toIValue()


def check_edits(nodes: Sequence[Any]) -> None:
    """Python gets only a copy of a module's lists and dictionaries, so an edit to one would be lost."""
    held = (str(node.output().type()) for node in nodes if node.kind() == "prim::GetAttr")
    edited = (node.inputsAt(0) for node in nodes if node.kind() in _EDITS and _takes_container(node))
    is_own = all(value.node().kind() in ("prim::ListConstruct", "prim::DictConstruct") for value in edited)
    if not is_own and any("List[" in kind or "Dict[" in kind for kind in held):
        raise Unsupported(_CHANGES_ITSELF)


def function(node: Any) -> Function:
    kind, outputs = node.kind(), node.outputsSize()
    if kind in _OBSTACLES:
        raise Unsupported(_OBSTACLES[kind])
    if kind == "aten::format" and not _formats_as_python_does(node):
        raise Unsupported("it formats a value as text")
    if kind in ("prim::ListUnpack", "prim::TupleUnpack"):
        return lambda items: items
    if kind == "prim::TupleConstruct" and node.output().type().str().startswith("NamedTuple("):
        call = _named_tuple(node.output().type())
    else:
        own = _BUILT_IN.get(kind) or (_takes_container(node) and (_READS.get(kind) or _EDITS.get(kind)))
        call = own or _torchs(node)
    if outputs == 1:
        return lambda *inputs: (call(*inputs),)
    return call if outputs else lambda *inputs: (call(*inputs),)[:0]


def _formats_as_python_does(node: Any) -> bool:
    """Or else only makes a message, where 2. for 2.0 does no harm."""
    is_message = all(use.user.kind() in ("prim::RaiseException", "aten::warn") for use in node.output().uses())
    return is_message or all(value.type().kind() in ("IntType", "StringType") for value in node.inputs())


def _named_tuple(kind: Any) -> Callable[..., Any]:
    """Python can get at its fields only through their description, `NamedTuple(a : Tensor, b : (int, int))`."""
    fields = kind.str().partition("(")[2][:-1]
    while "(" in fields:
        fields = re.sub(r"\([^()]*\)", "", fields)
    return collections.namedtuple(kind.annotation_str.rpartition(".")[2], re.findall(r"(\w+) : ", fields))


def _takes_container(node: Any) -> bool:
    return node.inputsSize() > 0 and node.inputsAt(0).type().kind() in ("ListType", "DictType")


def _torchs(node: Any) -> Callable[..., Any]:
    has_tensors = any("Tensor" in str(value.type()) for value in (*node.inputs(), *node.outputs()))
    if (call := _operator(node.schema(), has_tensors)) is None:
        raise Unsupported(f"it uses {node.kind()}")
    # A saved trace holds each Python number as a tensor. TorchScript makes it a number again, which promotes no dtype.
    if node.schema().startswith(_ARITHMETIC) and node.inputsAt(1).node().kind() == "prim::Constant":
        operand = constant(node.inputsAt(1).node())
        if operand.dim() == 0:
            number = operand.item()
            return lambda first, _, *rest: call(first, number, *rest)
    return call


@functools.cache
def _operator(signature: str, has_tensors: bool) -> Callable[..., Any] | None:
    """None if a call from Python would differ, as when it edits a list, which Python passes as a copy."""
    overload = torch_graphs.overload_with(signature)
    if overload is None or "..." in signature:
        return None
    schema = torch_graphs.schema_of(overload)
    for parameter in schema.arguments:
        is_container = parameter.type.kind() in ("ListType", "DictType")
        is_edited = is_container and parameter.alias_info is not None and parameter.alias_info.is_write
        if is_edited or _TYPE_VARIABLE.search(str(parameter.type)):
            return None
    call = _with_keywords(overload, schema.arguments)
    if has_tensors and schema.name.partition("::")[2] not in _READ_NO_VALUES:
        return call

    def unwatched(*inputs: Any) -> Any:
        torch_dispatch.set_trap(False)
        try:
            with torch_versions.without_function_modes():
                return call(*inputs)
        finally:
            torch_dispatch.set_trap(bool(placeholders.current.holdings.cells))

    return unwatched


def _with_keywords(overload: Any, parameters: Sequence[Any]) -> Callable[..., Any]:
    """Calls it as Python code would, which is the form that sessions know: with dtypes, and with no needless option."""
    positional = sum(not each.kwarg_only for each in parameters)
    dtypes = [place for place, each in enumerate(parameters) if "ScalarType" in str(each.real_type)]
    options = [(each.name, each.default_value if each.has_default_value() else ...) for each in parameters[positional:]]
    if not dtypes and not options:
        return overload

    def call(*inputs: Any) -> Any:
        given = [_DTYPES.get(value, value) if place in dtypes else value for place, value in enumerate(inputs)]
        keywords = {
            name: value
            for (name, default), value in zip(options, given[positional:], strict=True)
            if type(value) is not type(default) or value != default
        }
        return overload(*given[:positional], **keywords)

    return call
