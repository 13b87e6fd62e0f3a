"""Watches stock run a model once, and makes a node of each operator that depends on the input."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from voxboost.core import operator_names, torch_graphs, torch_versions
from voxboost.core.messages import printable
from voxboost.core.settings import Settings
from voxboost.core.trees import tensors_in
from voxboost.exporting.capture.decompositions import DECOMPOSITIONS
from voxboost.exporting.capture.rules import RULES, THRESHOLDS, Step
from voxboost.exporting.capture.tensors import Tensors, fills_its_storage, storage_of
from voxboost.graph import entrance as graphs
from voxboost.graph import origins
from voxboost.ir.nodes import Node
from voxboost.ops.checks import Declined, require

_READ_NO_VALUES = {"zero", "new_empty", "new_empty_strided", "new_full", "new_ones", "new_zeros"}
_READ_NO_VALUES |= {f"{name}_like" for name in ("empty", "full", "ones", "zeros")}
_ESCAPES = ("numpy", "tolist", "item", "__array__", "__dlpack__", "__bool__", "__float__", "__int__")


class Unsupported(ValueError):
    """The model has a step that no kernel can take."""


class Trace(NamedTuple):
    tensors: Tensors
    result: Node  # its shape may have more or fewer axes of size 1
    shape: tuple[int, ...]
    other_results: int  # that the model gives after its first


class _Tracer:
    """A dispatch mode. In inference mode it sees calls such as `instance_norm` before torch takes them apart."""

    def __init__(self, model: nn.Module, x: torch.Tensor, settings: Settings) -> None:
        self.tensors, self._settings = Tensors(x), settings
        self.refusal: Unsupported | None = None  # kept, since the model's code or TorchScript may catch it
        self._names = origins.names_in(model)
        self._state = {storage_of(each) for each in (*model.parameters(), *model.buffers())}
        self._is_nested = False

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        torch_versions.push_dispatch_mode(self)
        try:
            yield
        finally:
            torch_versions.pop_dispatch_mode()

    def refuse(self, what: str) -> Unsupported:
        layer, file, line = origins.locate(self._names, trace.__code__)
        place, source = f"the layer {layer}" if layer else "the model's forward", f" ({file}:{line})" if file else ""
        self.refusal = self.refusal or Unsupported(printable(f"there is no kernel for {what}, in {place}{source}"))
        return self.refusal

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_nested, self._is_nested = self._is_nested, True
        try:
            with torch_versions.without_function_modes():
                return self._answer(operator, args, kwargs or {})
        except Declined as reason:
            if is_nested:  # the user knows only the outermost call
                raise
            raise self.refuse(f"{_name(operator)} {reason}".strip()) from None
        finally:
            self._is_nested = is_nested

    def _answer(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name, given = _name(operator), tensors_in((args, kwargs))
        if not any(map(self.tensors.is_traced, given[1:] if name in _READ_NO_VALUES else given)):
            return _constant(operator, name, args, kwargs)
        if "out" in kwargs:
            raise Declined("with out=")
        if name.endswith("_") and torch.Tag.inplace_view not in operator.tags:
            return self._in_place(name.removesuffix("_"), args, kwargs)
        others = {each.dtype for each in given if self.tensors.is_traced(each)} - {torch.float32}
        if others and (name in RULES or name in DECOMPOSITIONS) and name not in ("where", "masked_fill"):
            raise Declined(f"on {others.pop()}")
        if (result := self._decomposed(operator, name, args, kwargs)) is not None:
            return result
        if name in ("batch_norm", "native_batch_norm", "instance_norm") and args[3] is not None and args[5]:
            raise Declined("in training mode: call .eval() before the model is saved")
        return self._by_rule(operator, name, args, kwargs) if name in RULES else _view(operator, args, kwargs)

    def _decomposed(self, operator: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        """By us or by torch, or else None."""
        try:
            with self.watching():
                result = DECOMPOSITIONS[name](*args, **kwargs) if name in DECOMPOSITIONS else None
        except (IndexError, RuntimeError, TypeError):
            operator(*args, **kwargs)  # stock raises its own error, if the call is at fault
            raise Declined("in this form") from None
        if result is None and name not in RULES:
            with self.watching():
                result = operator.decompose(*args, **kwargs)
        return None if result is NotImplemented else result

    def _by_rule(self, operator: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        result = operator(*args, **kwargs)
        first, *others = result if isinstance(result, (tuple, list)) else [result]
        if first.dtype != (torch.bool if name in THRESHOLDS else torch.float32):
            raise Declined(f"with a result in {first.dtype}")
        if first.numel() and storage_of(first) not in map(storage_of, tensors_in(args)):  # or else it has done nothing
            first = first if fills_its_storage(first) else first.clone()  # oneDNN may leave spare room
            self.tensors.hold(first, RULES[name](Step(self.tensors, self._settings, first), *args, **kwargs))
        for each in others:
            self.tensors.hold(each, None)
        return (first, *others) if others else first

    def _in_place(self, name: str, args: Any, kwargs: dict[str, Any]) -> torch.Tensor:
        target: torch.Tensor = args[0]
        if storage_of(target) in self._state:
            raise Declined("on a parameter or a buffer, which would carry values from one call to the next")
        if not hasattr(torch.ops.aten, name):
            raise Declined("")
        with self.watching():
            source = args[1] if name in ("copy", "fill") else getattr(torch.ops.aten, name)(*args, **kwargs)
        source = torch.as_tensor(source).expand_as(target)
        if target.numel():
            self.tensors.write(target, source)
        return target.copy_(source)


def _name(operator: Any) -> str:
    """Unlike `operator_names`, it tells `rsub` from `sub`. Other libraries' operators keep their namespace."""
    return str(torch_graphs.schema_of(operator).name).removeprefix("aten::")


def _constant(operator: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    before = torch.get_rng_state() if operator_names.is_random(name) else None
    result = operator(*args, **kwargs)
    if before is not None and (kwargs.get("generator") or not torch.equal(before, torch.get_rng_state())):
        raise Declined("with random numbers")
    is_blank = name.startswith(("empty", "new_empty"))
    return result.zero_() if is_blank else result  # or else this process's memory would go into the library


def _view(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """An operator without a rule passes only if it makes no values of its own."""
    if torch_graphs.schema_of(operator).is_mutable and torch.Tag.inplace_view not in operator.tags:
        raise Declined("")
    result, sources = operator(*args, **kwargs), set(map(storage_of, tensors_in(args)))
    for each in result if isinstance(result, (tuple, list)) else [] if result is None else [result]:
        is_plain = isinstance(each, torch.Tensor) and each.layout is torch.strided and not each.is_neg()
        if not (is_plain and storage_of(each) in sources):
            raise Declined("")
    return result


class _Escapes(TorchFunctionMode):
    """Refuses the calls that hand values to Python, which would otherwise become constants."""

    def __init__(self, tracer: _Tracer) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        if name in _ESCAPES and self._tracer.tensors.is_traced(args[0]):
            raise self._tracer.refuse(f"{name.strip('_')}, which hands values that depend on the input to Python")
        return function(*args, **kwargs or {})


def trace(model: nn.Module, x: torch.Tensor, settings: Settings) -> Trace:
    """The model is in evaluation mode. Raises `Unsupported`, or whatever the model raises."""
    run: Callable[[torch.Tensor], Any] = graphs.enter(model, settings).interpret if graphs.accepts(model) else model  # type: ignore[assignment]
    with torch.inference_mode(), torch.random.fork_rng(devices=[]):
        x = x.clone(memory_format=torch.contiguous_format)
        tracer = _Tracer(model, x, settings)
        try:
            with _Escapes(tracer), tracer.watching():
                results = run(x)
        finally:
            if tracer.refusal:
                raise tracer.refusal from None
        y, tensors = torch_graphs.first_leaf(results), tracer.tensors
        if not isinstance(y, torch.Tensor) or not tensors.is_traced(y):
            raise Unsupported("the model's first result is not a tensor that depends on its input")
        with torch_versions.without_function_modes():
            try:
                require(y.dtype == torch.float32)
                result = tensors.whole(y) or tensors.value(y)
            except Declined:
                raise Unsupported(f"there is no kernel for the model's result, which is in {y.dtype}") from None
        return Trace(tensors, result, tuple(y.shape), len(tensors_in(results)) - 1)
