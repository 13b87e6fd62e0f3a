"""Runs a TorchScript module in a session, by interpreting its graph. Nothing is traced, so a first call is quick."""

import functools
import operator
from collections.abc import Iterator
from typing import Any

import torch

from voxboost.core import torch_versions
from voxboost.core.settings import Settings
from voxboost.eager import watching
from voxboost.graph.interpreter import Interpreter, all_nodes
from voxboost.graph.script_operators import Unsupported
from voxboost.ops import checks

_PYTHON_TYPES = {"IntType": int, "BoolType": bool, "StringType": str, "NoneType": type(None)}


class Script:
    def __init__(self, module: Any, settings: Settings) -> None:
        self._module = module
        self._graph, self._parameters = self._module.inlined_graph, self._module.forward.schema.arguments[1:]
        uses_indices = any(map(_gives_pooling_indices, all_nodes(self._graph)))
        self._settings = settings.minding_ties(0) if uses_indices else settings
        self._unhelped: watching.Unhelped = {}
        self._obstacle = ""
        if not watching.is_torch_supported():
            return
        try:
            self._interpreter = Interpreter(self._graph)
            self._attributes = list(map(operator.attrgetter, self._interpreter.attribute_paths))
        except Unsupported as reason:
            self._obstacle = str(reason)

    def prepare(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The call, ready to be made. This must run outside any session, and may raise `Unsupported`."""
        if self._obstacle or torch_versions.forward_hooks(self._module):
            raise Unsupported(self._obstacle or "it has hooks")
        if not isinstance(self._module.forward, torch.ScriptMethod):
            raise Unsupported("its forward has been replaced")
        subclasses = {type(each) for each in (*args, *kwargs.values()) if isinstance(each, torch.Tensor)} - checks.PLAIN
        if len(subclasses) == 1 and checks.only_carries_metadata(kind := subclasses.pop()):
            # TorchScript shows such a class the whole call, and no step of it.
            result = kind.__torch_function__(self._call_without_metadata, (kind,), args, kwargs)
            return lambda: result
        inputs, attributes = list(self._bound(args, kwargs)), [get(self._module) for get in self._attributes]
        return functools.partial(self._call, inputs, attributes)

    def interpret(self, x: torch.Tensor) -> Any:
        """Step by step if it can, so that each step has an origin and TorchScript fuses none."""
        if self._obstacle or torch_versions.forward_hooks(self._module) or len(self._parameters) != 1:
            return self._module(x)
        return self._interpreter([x], [get(self._module) for get in self._attributes], self._interpreter.constants)

    def _call_without_metadata(self, *args: Any, **kwargs: Any) -> Any:
        def plain(value: Any) -> Any:
            return value.as_subclass(torch.Tensor) if isinstance(value, torch.Tensor) else value

        return self.prepare(tuple(map(plain, args)), {name: plain(value) for name, value in kwargs.items()})()

    def _call(self, inputs: list[Any], attributes: list[Any]) -> Any:
        def run(*inputs: Any) -> Any:
            if not watching.is_on():  # no kernel would run, and TorchScript is quicker than we are
                return self._module.forward(*inputs)
            return self._interpreter(inputs, attributes, self._interpreter.constants)

        if watching.is_covered(self._settings):
            return run(*inputs)
        options: Any = {"minds_ties": False, "is_closed": True, "unhelped": self._unhelped, "model": self._module}
        return watching.call(run, inputs, {}, self._settings, **options)

    def _bound(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[Any]:
        names = [each.name for each in self._parameters]
        defaults = {each.name: each.default_value for each in self._parameters if each.has_default_value()}
        given = {**defaults, **dict(zip(names, args, strict=False)), **kwargs}
        if len(args) > len(names) or kwargs.keys() - names[len(args) :] or len(given) < len(names):
            raise Unsupported("the arguments do not fit")
        return (_converted(given[each.name], each.type) for each in self._parameters)

    @property
    def was_saved_in_training(self) -> bool:
        return any(map(_always_trains, self._graph.nodes()))


def _converted(value: Any, wanted: Any) -> Any:
    """As TorchScript takes an argument: containers are copied, and whole numbers may stand for floats."""
    kind = wanted.kind()
    if kind == "OptionalType":
        return None if value is None else _converted(value, wanted.getElementType())
    if type(value) is _PYTHON_TYPES.get(kind) or (kind == "TensorType" and type(value) in checks.PLAIN):
        return value
    if kind == "FloatType" and type(value) in (int, float):
        return float(value)
    if kind == "ListType" and type(value) in (list, tuple):
        return [_converted(each, wanted.getElementType()) for each in value]
    if kind == "TupleType" and type(value) is tuple and len(value) == len(wanted.elements()):
        return tuple(map(_converted, value, wanted.elements()))
    if kind == "DictType" and type(value) is dict:
        return {_converted(k, wanted.getKeyType()): _converted(v, wanted.getValueType()) for k, v in value.items()}
    raise Unsupported(f"it is given a {type(value).__name__} for a {wanted}")


def _gives_pooling_indices(node: Any) -> bool:
    if "max_pool" in node.kind() and node.outputsSize() == 2:
        return _is_read(node.outputsAt(1))
    return bool(node.kind().startswith("aten::max_unpool"))


def _is_read(value: Any) -> bool:
    """A scripted pooling packs its two results, even if only the first is ever taken out."""
    for use in value.uses():
        if use.user.kind() != "prim::TupleConstruct":
            return True
        for taker in (each.user for each in use.user.output().uses()):
            if taker.kind() != "prim::TupleIndex" or taker.inputsAt(1).toIValue() != 0:
                return True
    return False


def _always_trains(node: Any) -> bool:
    if "dropout" in node.kind() and node.inputsSize() == 3:  # the input, the share to drop, and whether it trains
        return bool(node.inputsAt(1).toIValue() and node.inputsAt(2).toIValue())
    if node.kind() == "aten::batch_norm":
        return node.inputsAt(3).type().kind() != "NoneType" and node.inputsAt(5).toIValue() is True
    return False
