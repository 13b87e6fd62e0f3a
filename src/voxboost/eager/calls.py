"""What becomes of one watched call: a pending value, a kernel, stock on the values as they lie, or plain stock."""

import contextlib
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from voxboost.core import devices, ledger, recorder, torch_versions
from voxboost.core.settings import Settings
from voxboost.core.trees import tensors_in
from voxboost.eager import blind, ties
from voxboost.eager.lineage import Step
from voxboost.jit.machine import KernelUnavailable
from voxboost.ops import attention, checks, handover, images, layout, tokens
from voxboost.ops.checks import Declined
from voxboost.ops.gpu.networks import Network
from voxboost.ops.operator import Call, How
from voxboost.ops.table import bound, knows
from voxboost.pending import aliases, history, placeholders, ranks

_lent = threading.local()


def _call_lent(*_: Any, **__: Any) -> Any:
    """MONAI caches every function that it is given, so a closure would keep its tensors alive for ever."""
    return _lent.function()


class Calls:
    """Those of one forward pass."""

    def __init__(self, settings: Settings, is_lone_layer: bool, minds_ties: bool, network: Network | None) -> None:
        """Without `minds_ties`, the caller has seen to it that no pooling's indices are read after Winograd."""
        self.network, self._takes_gpus = network, settings.gpu
        self._how = How(settings.winograd, is_lone_layer, settings.precision == "half")
        self._minds_ties, self._index_pools_left = minds_ties, settings.index_pools
        self._step: Step | None = None  # of the call in hand
        self.has_helped = False  # some call did not simply go to stock
        self.has_used_kernel = False

    def answer(self, function: Any, types: Sequence[type], arguments: blind.Arguments, is_private: bool) -> Any:
        """With `is_private`, results may be placeholders."""
        result = self._following_ties(
            function, arguments, lambda tensors: self._through_subclass(function, types, arguments, tensors, is_private)
        )
        if self._index_pools_left and isinstance(result, tuple) and "max_pool" in (blind.classify(function)[0] or ""):
            self._index_pools_left -= 1
            self._how = self._how._replace(winograd=not self._index_pools_left)
        return result

    def pass_on(self, function: Any, arguments: blind.Arguments) -> Any:
        """To stock, in a checkpoint or a custom autograd function. Ties are followed through those too."""
        return self._following_ties(function, arguments, lambda _: function(*arguments[0], **arguments[1]))

    def _following_ties(
        self, function: Any, arguments: blind.Arguments, run: Callable[[list[torch.Tensor]], Any]
    ) -> Any:
        """`run` makes the call, and is given its tensors."""
        tensors, followed = tensors_in(arguments), ties.current()
        step = self._step = followed.begin(function, arguments, tensors, self._minds_ties) if followed else None
        try:
            result = run(tensors)
        finally:
            self._step = None
        if followed and step:
            followed.end(step, tensors, result)
        return result

    def _through_subclass(
        self,
        function: Any,
        types: Sequence[type],
        arguments: blind.Arguments,
        tensors: list[torch.Tensor],
        is_private: bool,
    ) -> Any:
        args, kwargs = arguments
        placeholders.reveal_those_of_other_threads(tensors)
        with placeholders.current.holdings.lock:
            held = [each for each in tensors if placeholders.cell_of(each)]
            name, _ = blind.classify(function)
            if len(held) == 1 and args and held[0] is args[0] and blind.reads_no_values(name, args, kwargs):
                return function(*args, **kwargs)
            subclasses = [kind for kind in types if kind not in checks.PLAIN]
            if not subclasses:
                return self._answer(function, arguments, tensors, held, is_private)
            kind: Any = subclasses[0]
            if len(subclasses) > 1 or not checks.only_carries_metadata(kind) or not self._may_help(function, held):
                return self._on_stock(function, arguments, tensors)

            def as_subclass() -> Any:
                result = self._answer(function, arguments, tensors, held, is_private)
                if placeholders.cell_of(result):
                    result.__class__ = kind  # or else the subclass would make a view of it
                return result

            _lent.function = as_subclass
            try:
                return kind.__torch_function__(_call_lent, types, args, kwargs)
            finally:
                _lent.function = None

    @staticmethod
    def _may_help(function: Any, held: Sequence[torch.Tensor]) -> bool:
        return knows(function) or (bool(held) and blind.may_run(function))

    def _answer(
        self,
        function: Any,
        arguments: blind.Arguments,
        tensors: list[torch.Tensor],
        held: list[torch.Tensor],
        is_private: bool,
    ) -> Any:
        """`held` are those of the tensors that were placeholders as the call began."""
        if not self._takes_gpus and any(map(devices.is_on_gpu, tensors)):
            ledger.note_gpu_call()
            return self._on_stock(function, arguments, tensors)
        if not torch_versions.is_intercepted():
            if is_private and tokens.concerns(function, held):
                with contextlib.suppress(Declined, KernelUnavailable):
                    return self._helped(tokens.answer(function, *arguments, tensors, self._how))
            if is_private and attention.concerns(function, held):
                with contextlib.suppress(Declined, KernelUnavailable):
                    return self._helped(attention.answer(function, blind.classify(function)[0], *arguments))
            with contextlib.suppress(Declined):
                if image := images.lifted(function, *arguments, any(map(ranks.is_held_image, held))):
                    return self._operate_on_image(image, function, arguments, is_private)
                if (call := bound(function, *arguments)) is not None:
                    return self._operate(call, function, arguments, is_private)
        if is_private and blind.may_run(function) and any(map(placeholders.cell_of, tensors)):
            with contextlib.suppress(Declined):
                return self._helped(blind.deferred(function, arguments, tensors))
            with contextlib.suppress(Declined), _uncovered(function, arguments, tensors):
                return blind.run(function, arguments, tensors)
        return self._on_stock(function, arguments, tensors)

    def _helped(self, result: torch.Tensor) -> torch.Tensor:
        self.has_helped = self.has_used_kernel = True
        return result

    def _operate_on_image(
        self, image: images.Lifted, function: Any, arguments: blind.Arguments, is_private: bool
    ) -> Any:
        with images.declining_errors():
            return image.lowered(self._operate(image.call, function, arguments, is_private))

    def _operate(self, call: Call, function: Any, arguments: blind.Arguments, is_private: bool) -> Any:
        """Raises `Declined` for a call that is to be treated like one outside the table."""
        operator, x = call.operator, call[0]
        how = self._how
        if operator.label == "convolution" and (followed := ties.current()) and followed.makes_direct():
            how = how._replace(keeps_ties=True)
        checks.require(operator.covers(call))
        if self.network and is_private and operator.ranks:
            how = how._replace(place=self.network.next_place(x))
        if operator.kernels:
            placeholders.reveal(call[1:] if operator.ranks else call)
        if how.is_half and operator.label == "convolution" and _stays_float32(call):
            ledger.warn(
                "has half precision only for inference on a CPU, and keeps float32 wherever gradients are recorded"
            )
        is_held = placeholders.cell_of(x) is not None
        if operator.ranks and not is_held and operator.is_stock_faster(call, how) and operator.is_stock_safe(call):
            with recorder.step(operator.label) as step:
                result = self._on_stock(function, arguments, [x] if getattr(call, "inplace", False) else [])
                if step:
                    step.fallback, step.products = handover.REASON, operator.products(call, result)
            return result
        if is_private and operator.roles:
            with contextlib.suppress(Declined, KernelUnavailable):
                result = operator.chosen(operator.roles, call, how)(call, how)
                self._note_help(call, how)
                self.has_used_kernel = True
                return result
        checks.require(operator.kernels and not getattr(call, "inplace", False))
        self._note_help(call, how)
        result, has_stocks_layout, is_ours = operator.run(operator.bind(history.opened(x), *call[1:]), how)
        self.has_used_kernel |= is_ours
        if (has_stocks_layout and not is_held) or not operator.ranks:
            return result
        if how.leaves or x.dim() != 5 or not devices.uses_channels_last(x):
            return layout.like_input(result, x)
        channels_first = not operator.layout(call)
        if isinstance(result, tuple):
            return tuple(blind.delivered(each, channels_first, is_private) for each in result)
        return blind.delivered(result, channels_first, is_private)

    def _note_help(self, call: Call, how: How) -> None:
        self.has_helped = True
        is_spatial = call.operator.label == "convolution" and math.prod(call.weight.shape[2:]) > 1
        if is_spatial and how.may_use_winograd and not devices.is_on_gpu(call.input) and (followed := ties.current()):
            is_half = how.is_half or call.input.dtype != torch.float32 or torch.is_autocast_enabled("cpu")
            followed.note_winograd(self._step, is_half)

    @staticmethod
    def _on_stock(function: Callable[..., Any], arguments: blind.Arguments, tensors: list[torch.Tensor]) -> Any:
        """It gets exactly the tensors that it would have had, and may do anything with them."""
        if blind.classify(function)[0] is None:  # it may reach more than its arguments
            placeholders.reveal_all()
            placeholders.stop_borrowing()
        elif tensors:
            placeholders.reveal(tensors)
            placeholders.stop_borrowing(tensors)
        if function == aliases.SET_DATA:
            function = aliases.set_data
        with _uncovered(function, arguments, []):
            return function(*arguments[0], **arguments[1])


def _stays_float32(call: Call) -> bool:
    """Though half precision was asked for. On a GPU, that is autocast's business."""
    x = call.input
    return history.needs_gradient(*call[:3]) if x.is_cpu else not torch.is_autocast_enabled(x.device.type)


@contextlib.contextmanager
def _uncovered(function: Any, arguments: blind.Arguments, inputs: Sequence[torch.Tensor]) -> Iterator[None]:
    """Records a call that we have no kernel for, apart from the work that its inputs still need."""
    if not recorder.wants_every_call() or not any(each.dim() > 1 for each in tensors_in(arguments)):
        yield
        return
    placeholders.compute(inputs)
    with recorder.step(blind.classify(function)[0] or getattr(function, "__name__", "call")) as step:
        if step:
            step.is_uncovered = True
        yield
