"""The way into a session, for modules, graphs and windows."""

import contextlib
import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from voxboost.core import devices, kinds, ledger, recorder, torch_storage, torch_versions
from voxboost.core.settings import Settings
from voxboost.core.trees import tensors_in
from voxboost.eager import memory, rehearsal, ties, torch_check
from voxboost.eager.session import Session, state
from voxboost.mps import gaps
from voxboost.ops import autocast
from voxboost.ops.gpu.networks import Network
from voxboost.pending import aliases, placeholders

_CALLS_BEFORE_LOOKING_AGAIN = 100  # since the model may have changed
_REMEMBERED = 64
_PLAIN_VALUES = (bool, int, float, str, type(None))
_ADVICE = (
    "Code that voxboost cannot watch has read one of this model's intermediate tensors before it was computed. "
    "Call voxboost.accelerate(model, channels_last=False)."
)

Unhelped = dict[Hashable, int]  # kinds of call in which everything went to stock, and how often each may yet skip


class _Unwatched:
    """Stands in for a session where watching would only cost time."""

    def __init__(self) -> None:
        self._hooks = torch_versions.saved_tensor_hooks()

    def covers(self, settings: Settings) -> bool:
        # A checkpoint's second run will enter each module by itself, so the first must too.
        return not torch.is_grad_enabled() or self._hooks == torch_versions.saved_tensor_hooks()

    @contextlib.contextmanager
    def suspended(self) -> Any:
        state.watcher = None
        try:
            yield
        finally:
            state.watcher = self


def torch_failure() -> str | None:
    """Why we must not run our own code on this torch, or None. The first call checks."""
    return torch_check.failure(call)


def is_torch_supported() -> bool:
    """Warns once if it is not. An entrance asks this before it uses any private part of torch."""
    if failure := torch_failure():
        ledger.warn_of_stock(failure)
    return not failure


def is_covered(settings: Settings) -> bool:
    """Whether the caller may simply run its code."""
    if torch.compiler.is_compiling():
        return True
    watcher = state.watcher
    return not is_torch_supported() if watcher is None else watcher.covers(settings)


def is_on() -> bool:
    return isinstance(state.watcher, Session)


def in_sessions_precision(settings: Settings) -> Settings:
    """Unchanged outside a session."""
    if isinstance(state.watcher, Session) and state.watcher.settings.precision != settings.precision:
        return settings._replace(precision=state.watcher.settings.precision)
    return settings


def needs_stock(model: object) -> bool:
    """Whether a mode must see stock's operators, or saw them in the first run of the checkpoint that is being repeated.

    The two runs must save the same tensors.
    """
    is_intercepted = torch_versions.is_intercepted()
    if torch_versions.saved_tensors_are_hooked():
        if torch_versions.is_in_backward_pass():
            return is_intercepted or memory.of(model).was_intercepted
        memory.of(model).was_intercepted = is_intercepted
    return is_intercepted


def unwatched() -> contextlib.AbstractContextManager[Any]:
    """For code that must see no mode and no placeholder."""
    return contextlib.nullcontext() if state.watcher is None else state.watcher.suspended()


def call(
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    settings: Settings,
    finish: Callable[[Any], Any] = lambda result: result,
    *,
    is_lone_layer: bool = False,
    minds_ties: bool = True,
    unhelped: Unhelped | None = None,
    model: torch.nn.Module | None = None,
    network: Network | None = None,
) -> Any:
    """Runs a model's code in a session of its own. `finish` sees the result while it may still hold placeholders.

    `model` is the module whose code it is. A caller that runs it many times on CUDA may keep its `network`.
    """
    is_outermost, owner = state.watcher is None, function if model is None else model
    with unwatched():
        if not is_torch_supported() or needs_stock(owner):
            return finish(function(*args, **kwargs))
        unhelped = None if recorder.is_on() else unhelped
        kind = None if is_lone_layer and unhelped is None else kind_of(args, kwargs)
        if unhelped and unhelped.get(kind):
            unhelped[kind] -= 1
            state.watcher = _Unwatched()
            try:
                result = function(*args, **kwargs)
            finally:
                state.watcher = None
            return finish(result)
        if model is not None and rehearsal.is_due(model, args) and rehearsal.has_no_effects(model):
            rehearsal.rehearse(model, lambda given, named: call(function, given, named, settings), (args, kwargs))
        if network is None and is_outermost and not is_lone_layer and _may_choose_layout((args, kwargs)):
            network = Network()
        session = Session(settings, is_lone_layer, minds_ties, network)
        ties_kept = contextlib.nullcontext() if is_lone_layer else keeping_ties(owner, kind, (args, kwargs), settings)
        if network:
            network.begin()
        try:
            with ties_kept, aliases.followed():
                result = finish(_within(session, function, args, kwargs))
            placeholders.reveal_all()
        except BaseException:
            placeholders.reveal_what_can_be()
            raise
        finally:
            placeholders.stop_borrowing()
            session.calls.network = None  # a session lives until the collector runs, and this may hold a GPU's memory
        prefers_stock = network is not None and network.end()
        has_gained = session.calls.has_used_kernel and not prefers_stock
        ledger.note_call("" if model is None else kinds.name_of(model), has_gained)
        if unhelped is not None and kind is not None and (prefers_stock or not session.calls.has_helped):
            if len(unhelped) >= _REMEMBERED:
                unhelped.clear()
            unhelped[kind] = sys.maxsize if prefers_stock else _CALLS_BEFORE_LOOKING_AGAIN
        return result


def keeping_ties(
    model: object, kind: Hashable | None, arguments: Any, settings: Settings
) -> contextlib.AbstractContextManager[None]:
    """Around one call of a module or a function, which may hold several sessions."""
    if not (settings.winograd or settings.index_pools):
        return contextlib.nullcontext()
    return ties.kept(memory.of(model), None if kind is None else (kind, settings), arguments)


def _may_choose_layout(arguments: Any) -> bool:
    """For a whole network on CUDA. The two runs of a checkpoint must be alike, so no choice may fall between them."""
    return any(devices.back_end(x) == "cuda" for x in tensors_in(arguments)) and not _may_be_repeated()


def _may_be_repeated() -> bool:
    return torch.is_grad_enabled() and torch_versions.may_be_in_checkpoint()


def _within(session: Session, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    session.start()
    try:
        return function(*args, **kwargs)
    except RuntimeError as error:
        if torch_storage.UNREADABLE in str(error) and _ADVICE not in str(error):
            error.args = (f"{error}\n{_ADVICE}",)
        gaps.add_advice(error)
        raise
    finally:
        session.stop()


def kind_of(args: Sequence[Any], kwargs: dict[str, Any]) -> Hashable | None:
    """All that usually decides which calls a model makes. None if an argument is too complex to tell."""
    kind: list[Any] = [torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"), *kwargs]
    for each in (*args, *kwargs.values()):
        if isinstance(each, torch.nn.Module):
            kind.append(each.training)
        elif isinstance(each, torch.Tensor) and each.layout is torch.strided and not each.is_nested:
            kind += each.shape, each.stride(), each.dtype, each.is_cpu, each.requires_grad
            if devices.back_end(each) == "cuda":
                kind += autocast.dtype("cuda"), torch_versions.cuda_flags(), _may_be_repeated()
        elif isinstance(each, _PLAIN_VALUES):
            kind.append(each)
        else:
            return None
    return tuple(kind)
