"""What becomes of one watched call: a pending value, a kernel, stock on the values as they lie, or plain stock."""

import contextlib
import math
import threading
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from voxboost.core import devices, ledger, recorder, torch_versions
from voxboost.core.geometry import is_channels_last
from voxboost.core.settings import Settings
from voxboost.core.trees import may_hide_tensors, tensors_in
from voxboost.eager import blind, readers, tape, ties
from voxboost.eager.lineage import LoggedCall
from voxboost.jit.machine import KernelUnavailable
from voxboost.ops import attention, checks, conversions, handover, images, tokens
from voxboost.ops.checks import Declined
from voxboost.ops.gpu.networks import Network
from voxboost.ops.operator import Call, How
from voxboost.ops.table import bound, knows
from voxboost.pending import aliases, borrowing, history, placeholders, ranks
from voxboost.pending.placeholders import Shown

_lent = threading.local()


def _call_lent(*_: Any, **__: Any) -> Any:
    """MONAI caches every function that it is given, so a closure would keep its tensors alive for ever."""
    return _lent.function()


class Code(NamedTuple):
    """What is known of the code that a session watches."""

    is_lone_layer: bool = False
    minds_ties: bool = True  # if not, the caller has seen to it that no pooling's indices are read after Winograd
    is_closed: bool = False  # it calls only torch's operators, so nothing reads or writes unseen
    light_layers: int = 0  # as `kinds.light_layers` counts them, if it is a module's


class _Asked(NamedTuple):
    """One call, and how it is to be run."""

    function: Any
    arguments: blind.Arguments
    tensors: list[torch.Tensor]
    how: How
    is_private: bool  # results may be placeholders
    key: Hashable  # on the tape, or None


class Calls:
    """Those of one forward pass."""

    def __init__(self, settings: Settings, code: Code, network: Network | None) -> None:
        self.network, self._takes_gpus = network, settings.gpu
        self._how = How(
            settings.winograd, code.is_lone_layer, settings.precision == "half", light_layers=code.light_layers
        )
        self._minds_ties, self._index_pools_left = code.minds_ties, settings.index_pools
        self._holdings = placeholders.current.holdings
        self._step: LoggedCall | None = None  # of the call in hand
        self.helps = 0  # calls that did not simply go to stock
        self.has_used_kernel = False

    def answer(self, function: Any, types: Sequence[type], arguments: blind.Arguments, is_private: bool) -> Any:
        if len(placeholders.unrevealed) > len(self._holdings.cells):
            placeholders.reveal_those_of_other_threads(tensors_in(arguments))
        is_taped = knows(function) and not torch_versions.is_intercepted()
        description, tensors = tape.describe(function, *arguments) if is_taped else (None, tensors_in(arguments))
        followed, how = ties.current(), self._how
        step = self._step = followed.begin(function, arguments, tensors, self._minds_ties) if followed else None
        if followed and readers.is_convolution(blind.classify(function)[0] or "") and followed.makes_direct():
            how = how._replace(keeps_ties=True)
        network_state = self.network.advance() if is_taped and self.network else None
        key = description and (description, how, is_private, self._takes_gpus, network_state)
        try:
            with self._holdings.lock:
                is_plain = checks.PLAIN.issuperset(types)
                result = self._from_tape(key, tensors) if is_plain else None
                if result is None:
                    asked = _Asked(function, arguments, tensors, how, is_private, key)
                    result = self._answer(asked) if is_plain else self._through_subclass(asked, types)
        finally:
            self._step = None
        if followed and step:
            followed.end(step, tensors, result)
        if self._index_pools_left and isinstance(result, tuple) and "max_pool" in (blind.classify(function)[0] or ""):
            self._index_pools_left -= 1
            self._how = self._how._replace(winograd=not self._index_pools_left)
        return result

    def pass_on(self, function: Any, arguments: blind.Arguments) -> Any:
        """To stock, in a checkpoint or a custom autograd function. Ties are followed through those too."""
        tensors, followed = tensors_in(arguments), ties.current()
        step = followed and followed.begin(function, arguments, tensors, self._minds_ties)
        result = function(*arguments[0], **arguments[1])
        if followed and step:
            followed.end(step, tensors, result)
        return result

    def _from_tape(self, key: Hashable, tensors: Sequence[torch.Tensor]) -> torch.Tensor | None:
        entry = tape.entries.get(key)
        try:
            with torch_versions.without_subclass_handling():  # a mask's code would only cost time
                return self._replay(entry, tensors) if isinstance(entry, tape.Replay) else None
        except (Declined, KernelUnavailable):
            return None

    def _replay(self, entry: tape.Replay, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        result = self._helped(entry(tensors))
        if entry.is_noisy and (followed := ties.current()):
            followed.note_winograd(self._step, entry.is_half)
        return result

    def _helped(self, result: torch.Tensor) -> torch.Tensor:
        if not self.has_used_kernel:
            self._how, self.has_used_kernel = self._how._replace(light_layers=0), True
        self.helps += 1
        return result

    def _through_subclass(self, asked: _Asked, types: Sequence[type]) -> Any:
        function, (args, kwargs), tensors, *_ = asked
        held, (kind, *others) = _held(tensors), [kind for kind in types if kind not in checks.PLAIN]
        if _only_views(asked, held):
            return function(*args, **kwargs)
        may_help = knows(function) or (held and blind.may_run(function))
        if others or not (may_help and checks.only_carries_metadata(kind)):
            return _on_stock(asked)

        def as_subclass() -> Any:
            result = self._from_tape(asked.key, tensors)
            result = self._answer(asked) if result is None else result
            if placeholders.cell_of(result):
                result.__class__ = kind  # or else the subclass would make a view of it
            return result

        _lent.function = as_subclass
        try:
            return kind.__torch_function__(_call_lent, (kind,), args, kwargs)  # type: ignore[attr-defined]
        finally:
            _lent.function = None

    def _answer(self, asked: _Asked) -> Any:
        function, arguments, tensors, _, is_private, key = asked
        if tape.entries.get(key) is tape.ON_STOCK and not recorder.is_on():
            return _on_stock(asked)
        if _only_views(asked, held := _held(tensors)):
            return function(*arguments[0], **arguments[1])
        if not self._takes_gpus and any(map(devices.is_on_gpu, tensors)):
            ledger.note_gpu_call()
            return _on_stock(asked)
        if (held or knows(function)) and not torch_versions.is_intercepted():
            with contextlib.suppress(Declined):
                return self._by_an_operator(asked, held)
        if is_private and blind.may_run(function) and any(map(placeholders.cell_of, tensors)):
            with contextlib.suppress(Declined):
                return self._helped(blind.deferred(function, arguments, tensors))
            with contextlib.suppress(Declined), _uncovered(function, arguments, tensors):
                return blind.run(function, arguments, tensors)
        if not held:
            tape.keep(key, tape.ON_STOCK)
        return _on_stock(asked)

    def _by_an_operator(self, asked: _Asked, held: list[torch.Tensor]) -> Any:
        """Raises `Declined` for a call that is to be treated like one outside the table."""
        function, arguments, tensors, how, is_private, key = asked
        if is_private and tokens.concerns(function, held):
            with contextlib.suppress(Declined, KernelUnavailable):
                return self._helped(tokens.answer(function, *arguments, tensors, how))
        if is_private and attention.concerns(function, held):
            with contextlib.suppress(Declined, KernelUnavailable):
                return self._helped(attention.answer(function, blind.classify(function)[0], *arguments))
        call, image = _bound(function, arguments, held)
        operator = call.operator
        checks.require(operator.covers(call))
        if self.network and is_private and operator.ranks:
            how = how._replace(place=self.network.place_of(call[0]))
        placeholders.reveal(tensors_in(call[1:] if operator.ranks else call if operator.kernels else ()))
        if len(_held(held)) < len(held):
            key = None  # since a replay would not reveal them
        if how.is_half and operator.label == "convolution" and _stays_float32(call):
            ledger.warn(
                "has half precision only for inference on a CPU, and keeps float32 wherever gradients are recorded"
            )
        is_held = placeholders.cell_of(call[0]) is not None
        if operator.ranks and not is_held and operator.is_stock_faster(call, how) and operator.is_stock_safe(call):
            tape.keep(None if held else key, tape.ON_STOCK)
            with recorder.step(operator.label) as step:
                result = _on_stock(asked)
                if step:
                    step.fallback, step.products = handover.REASON, operator.products(call, result)
            return result
        with contextlib.suppress(Declined, KernelUnavailable):
            entry = _decided(call, image, how, is_private, tensors)
            if len(set(entry.operands) - {None}) == len(set(map(id, tensors))):  # or else one was read as a number
                tape.keep(key, entry)
            return self._replay(entry, tensors)
        checks.require((operator.kernels or operator.ranks) and not getattr(call, "inplace", False))
        if image is None:
            return self._run_at_once(call, how, is_private)
        with images.declining_errors():
            return image.lowered(self._run_at_once(call, how, is_private))

    def _run_at_once(self, call: Call, how: How, is_private: bool) -> Any:
        """On a kernel, or on stock with the values as they lie."""
        operator, x = call.operator, call[0]
        is_held = placeholders.cell_of(x) is not None
        if operator.label.endswith("norm"):  # which may update its running statistics
            borrowing.stop([each for each in call[1:] if isinstance(each, torch.Tensor)])
        result, has_stocks_layout, is_ours = operator.run(operator.bind(history.opened(x), *call[1:]), how)
        if is_ours:
            self._helped(result)
        self.helps += not has_stocks_layout
        if is_ours and _is_noisy(call, how) and (followed := ties.current()):
            followed.note_winograd(self._step, _is_half(call, how))
        if (has_stocks_layout and not is_held) or not operator.ranks:
            return result
        if how.leaves or x.dim() != 5 or not devices.uses_channels_last(x):
            return conversions.like_input(result, x)
        channels_first = not operator.layout(call)
        if isinstance(result, tuple):
            return tuple(blind.delivered(each, channels_first, is_private) for each in result)
        return blind.delivered(result, channels_first, is_private)


def _held(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return [each for each in tensors if placeholders.cell_of(each)] if placeholders.unrevealed else []


def _only_views(asked: _Asked, held: Sequence[torch.Tensor]) -> bool:
    args, kwargs = asked.arguments
    is_of_first = len(held) == 1 and bool(args) and held[0] is args[0]
    return is_of_first and blind.reads_no_values(blind.classify(asked.function)[0], args, kwargs)


def _on_stock(asked: _Asked) -> Any:
    """It gets exactly the tensors that it would have had, and may do anything with them."""
    function, arguments, tensors, *_ = asked
    if placeholders.unrevealed:
        if blind.classify(function)[0] is None or may_hide_tensors(arguments):  # it may reach more than we see
            placeholders.reveal_all()
        else:
            placeholders.reveal(tensors)
            borrowing.stop(tensors)
    if function == aliases.SET_DATA:
        function = aliases.set_data
    if not recorder.wants_every_call():
        return function(*arguments[0], **arguments[1])
    with _uncovered(function, arguments, []):
        return function(*arguments[0], **arguments[1])


def _bound(function: Any, arguments: blind.Arguments, held: Sequence[Any]) -> tuple[Call, images.Lifted | None]:
    """As a call on volumes, and how it was lifted if it was one on images."""
    if image := images.lifted(function, *arguments, any(map(ranks.is_held_image, held))):
        return image.call, image
    if (call := bound(function, *arguments)) is None:
        raise Declined("no operator covers it")
    return call, None


def _decided(call: Call, image: images.Lifted | None, how: How, waits: bool, tensors: Sequence[Any]) -> tape.Replay:
    """Raises `Declined` unless the call becomes a node."""
    operator, x = call.operator, call[0]
    # Where results cannot wait, an operator that has a kernel of its own runs that.
    checks.require(operator.nodes and (waits or (operator.ranks and devices.back_end(x) not in operator.kernels)))
    with images.declining_errors() if image else contextlib.nullcontext():
        run, operands = operator.chosen(operator.nodes, call, how)(call, how)
        if image and image.channels_first is not None:
            channels_first = image.channels_first
        else:
            channels_first = not (is_channels_last(x) if how.leaves else operator.layout(call))
    positions = tape.positions(list(map(ranks.original, operands)), tensors)
    shown = Shown(channels_first, image.rank if image else 5, waits)
    return tape.Replay(run, shown, positions, _is_noisy(call, how), _is_half(call, how))


def _is_noisy(call: Call, how: How) -> bool:
    is_spatial = call.operator.label == "convolution" and math.prod(call.weight.shape[2:]) > 1
    return is_spatial and how.may_use_winograd and not devices.is_on_gpu(call.input)


def _is_half(call: Call, how: How) -> bool:
    return how.is_half or getattr(call[0], "dtype", None) != torch.float32 or torch.is_autocast_enabled("cpu")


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
