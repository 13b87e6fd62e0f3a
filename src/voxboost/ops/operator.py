"""`Operator`, which runs a call on a kernel or falls back to stock, and the table of them all."""

import collections
import functools
import importlib
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import torch
from torch.overrides import handle_torch_function, has_torch_function_unary

from voxboost.core import devices, ledger, recorder, torch_versions
from voxboost.core.geometry import is_channels_last
from voxboost.jit.machine import KernelUnavailable
from voxboost.mps import gaps
from voxboost.ops import checks, conversions, handover
from voxboost.ops.checks import Declined
from voxboost.ops.gpu.networks import Place
from voxboost.pending import history, placeholders
from voxboost.pending.placeholders import Shown

aten = torch.ops.aten

Call = Any  # a named tuple of one operator's arguments, defaults included. It knows its `operator`.
_Function = TypeVar("_Function", bound=Callable[..., Any])


class How(NamedTuple):
    """What an operator is told beyond its arguments."""

    winograd: bool = True
    leaves: bool = False  # the result will be given its input's layout at once
    is_half: bool = False  # inference may multiply and store in 16 bits
    place: Place | None = None  # in a network that keeps its volumes channels-last on CUDA
    light_layers: int = 0  # of a model that has reached no kernel so far. Watching them has to be repaid.
    # Cost rules must ignore this, since it may differ between the two runs of a checkpoint.
    keeps_ties: bool = False

    @property
    def may_use_winograd(self) -> bool:
        return self.winograd and not self.keeps_ties


_ALONE = How(leaves=True)


class Decision(NamedTuple):
    """How a call becomes a node. The tape keeps `run` for all calls alike, so it holds none of their tensors."""

    run: Callable[..., torch.Tensor]  # takes a `Shown` and then the operands, in any rank. It may raise `Declined`.
    operands: Sequence[torch.Tensor | None]


class Outcome(NamedTuple):
    result: Any
    has_stocks_layout: bool  # because stock ran on the arguments as they were given
    is_ours: bool = False  # a kernel gave it


OPERATORS: dict[str, "Operator"] = {}
# For each stock callable, what turns its arguments into a call. That gives None for a use that no operator covers.
BINDERS: dict[Any, Callable[..., Call | None]] = {}


def follows_input(call: Call) -> bool:
    return torch_versions.suggests_channels_last(call.input)


def always_channels_first(call: Call) -> bool:
    return False


@dataclass(eq=False)
class Operator:
    """Use it as a decorator on the plain definition, whose signature becomes the operator's.

    Each of its ways takes a call and a `How`, or raises `Declined`. A node's gives a `Decision`, and may look only at
    what `eager/tape.py` compares. A kernel's gives the result at once, in any layout.
    """

    label: str  # in reports
    stock: Sequence[Any] = ()  # the callables of torch that have this signature
    layout: Callable[[Call], bool] = follows_input  # whether stock's result would be channels-last
    cost: Callable[[Call, How], bool] = lambda call, how: False  # whether stock would finish first, on a CPU
    gpu_work: Callable[[Call], float] = lambda call: call[0].numel()  # in elements that could be read in that time
    kernels: dict[str, Callable[[Call, How], Any]] = field(default_factory=dict)  # by back end
    nodes: dict[str, Callable[[Call, How], Decision]] = field(default_factory=dict)
    is_stock_safe: Callable[[Call], bool] = lambda call: True  # if not, stock runs channels-first in both directions
    products: Callable[[Call, Any], int] = lambda call, result: 0  # the multiplications that gave a result
    is_public: bool = True  # in `voxboost.functional`
    ranks: Sequence[int] = (5,)  # of its first argument, a volume. With none, its kernels make all their own checks.
    prefers_channels_last: bool = False  # for an input of one channel, which fits both layouts

    def defined_by(self, definition: Callable[..., Any]) -> "Operator":
        parameters = inspect.signature(definition).parameters
        defaults = [each.default for each in parameters.values() if each.default is not each.empty]
        self.name, self.definition = definition.__name__, definition
        self.bind: Any = collections.namedtuple(self.name, parameters, defaults=defaults)  # type: ignore[misc]
        self.bind.operator = OPERATORS[self.name] = self  # type: ignore[attr-defined]
        BINDERS.update(dict.fromkeys(self.stock, self.bind))
        return self

    def kernel(self, back_end: str) -> Callable[[_Function], _Function]:
        return functools.partial(_enter, self.kernels, [back_end])

    def node(self, back_end: str) -> Callable[[_Function], _Function]:
        return functools.partial(_enter, self.nodes, [back_end])

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Stock's result, in the layout of the input."""
        call = self.bind(*args, **kwargs)
        x = call[0]
        if not self.covers(call) or not self.ranks or torch_versions.is_intercepted():
            return self.run(call, How()).result
        if has_torch_function_unary(x) and checks.only_carries_metadata(type(x)):
            return handle_torch_function(self._for_subclass, (x,), *call)
        return self._in_inputs_layout(call)

    def _for_subclass(self, *arguments: Any) -> Any:
        return self._in_inputs_layout(self.bind(*arguments))

    def _in_inputs_layout(self, call: Call) -> Any:
        return conversions.like_input(self.run(call, _ALONE).result, call[0], self.prefers_channels_last)

    def covers(self, call: Call) -> bool:
        x = call[0]
        is_dense = isinstance(x, torch.Tensor) and x.layout is torch.strided and not x.is_nested
        return not self.ranks or (is_dense and x.dim() in self.ranks and x.numel() > 0)

    def is_stock_faster(self, call: Call, how: How) -> bool:
        if devices.back_end(call[0]) == "cuda":  # in a network, leaving its layout would cost more than a launch
            return how.place is None and handover.is_too_small_to_launch(self.gpu_work(call))
        return self.cost(call, how)

    def run(self, call: Call, how: How) -> Outcome:
        """On a kernel if one takes it, and otherwise on stock, which raises its own errors."""
        with recorder.step(self.label) as step:
            outcome = self._on_kernel(call, how) or self._on_stock(call)
            if step:
                step.products = self.products(call, outcome.result)
            return outcome

    def _on_kernel(self, call: Call, how: How) -> Outcome | None:
        try:
            if self.nodes and self.covers(call) and self._has_only_nodes(call[0]):
                return Outcome(self._as_node(call, how), False, is_ours=True)
            return Outcome(self.chosen(self.kernels, call, how)(call, how), False, is_ours=True)
        except (Declined, KernelUnavailable) as reason:
            note_fallback(reason)
            return None

    def _has_only_nodes(self, x: torch.Tensor) -> bool:
        """The tables have no entries for CUDA until its first call has loaded them."""
        back_end = devices.back_end(x)
        return bool(self.ranks) and back_end not in self.kernels and (back_end == "cuda" or back_end in self.nodes)

    def _as_node(self, call: Call, how: How) -> Any:
        decide, x = self.chosen(self.nodes, call, how), call[0]
        run, operands = decide(self.bind(checks.batched(x), *call[1:]), how)
        channels_first = how.leaves and not (is_channels_last(x) or (self.prefers_channels_last and x.shape[-4] == 1))
        y = run(Shown(channels_first, waits=False), *operands)
        return tuple(checks.batched_like(each, x) for each in y) if isinstance(y, tuple) else checks.batched_like(y, x)

    def _on_stock(self, call: Call) -> Outcome:
        x = call[0]
        is_ours = self.ranks and self.covers(call) and devices.uses_channels_last(x)
        if not is_ours or torch_versions.is_intercepted() or self.is_stock_safe(call):
            try:
                return Outcome(self.definition(*call), True)
            except RuntimeError as error:
                gaps.add_advice(error)
                raise
        y = self.definition(conversions.quickly_as(x, channels_first=True), *call[1:])
        conversions.keep_gradient_channels_first(y)
        return Outcome(y, False)

    def chosen(self, by_back_end: dict[str, _Function], call: Call, how: How) -> _Function:
        """One of the kernels or of the nodes, after the checks that all of them need."""
        if not self.ranks:
            return by_back_end["any"]
        x = call[0]
        if torch_versions.is_intercepted():
            raise Declined("a tracer, mode or transform is active")
        if not self.covers(call):
            raise Declined("the input is empty or not a volume")
        if self.is_stock_faster(call, how):
            raise Declined(handover.REASON)
        checks.check_tensor(x, x)
        back_end = devices.back_end(x)
        if back_end == "cpu":
            checks.check_kernels_work()
        elif back_end:
            _load_kernels(back_end)
        if back_end not in by_back_end:
            raise Declined(f"no kernel for {x.device.type}")
        return by_back_end[back_end]


def operator(label: str, *stock: Any, **rules: Any) -> Callable[[Callable[..., Any]], Operator]:
    return Operator(label, stock, **rules).defined_by


def binds(*stock: Any) -> Callable[[_Function], _Function]:
    """Marks the function that turns these stock callables' arguments into a call, where their signature differs."""
    return functools.partial(_enter, BINDERS, stock)


def _enter(table: dict[Any, Any], keys: Sequence[Any], function: _Function) -> _Function:
    table.update(dict.fromkeys(keys, function))
    return function


def cost_rule(rule: handover.Rule) -> Callable[[Call, How], bool]:
    """From `rule(x, trains, *the other arguments)`, none of which may be a tensor."""

    def is_stock_faster(call: Call, how: How) -> bool:
        is_in_plan = placeholders.cell_of(call[0]) and not history.needs_gradient(call[0])
        return not is_in_plan and handover.applies(rule, *call)

    return is_stock_faster


def note_fallback(reason: Exception) -> None:
    if isinstance(reason, KernelUnavailable):
        ledger.warn_of_stock(str(reason))
    recorder.note_fallback(str(reason))


@functools.cache
def _load_kernels(back_end: str) -> None:
    importlib.import_module(f"voxboost.ops.gpu.{back_end}")
