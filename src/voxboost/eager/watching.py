"""The way into a session, for modules, graphs and windows."""

import contextlib
import functools
import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from voxboost.core import devices, kinds, ledger, recorder, torch_storage, torch_versions
from voxboost.core.settings import Settings
from voxboost.core.trees import tensors_in
from voxboost.eager import interrupts, memory, ties, torch_check
from voxboost.eager.calls import Code
from voxboost.eager.session import Session, state
from voxboost.mps import gaps
from voxboost.ops import autocast
from voxboost.ops.gpu.networks import Network
from voxboost.pending import aliases, borrowing, placeholders

_CALLS_BEFORE_LOOKING_AGAIN = 100  # since the model may have changed
_REMEMBERED = 64
_CLOSED_LAYERS = *kinds.PLAIN_LAYERS, "voxboost.integrations.onnx."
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
    is_closed: bool = False,
    unhelped: Unhelped | None = None,
    model: torch.nn.Module | None = None,
    network: Network | None = None,
) -> Any:
    """Runs a model's code in a session of its own. `finish` sees the result while it may still hold placeholders.

    `model` is the module whose code it is. A caller that runs it many times on CUDA may keep its `network`.
    """
    code = Code(is_lone_layer, minds_ties, is_closed)
    run = functools.partial(_call, function, args, kwargs, settings, finish, code, unhelped, model)
    if state.watcher is not None:
        with state.watcher.suspended():
            return run(network)
    if not is_torch_supported():
        return finish(function(*args, **kwargs))
    before = interrupts.Snapshot()
    try:
        return run(
            Network() if network is None and not is_lone_layer and _may_choose_layout((args, kwargs)) else network
        )
    except BaseException as error:
        before.restore(error)
        if isinstance(error, SystemError) and isinstance(error.__cause__, KeyboardInterrupt):
            raise error.__cause__ from None  # torch's C code went on after it
        raise


def _call(
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    settings: Settings,
    finish: Callable[[Any], Any],
    code: Code,
    unhelped: Unhelped | None,
    model: torch.nn.Module | None,
    network: Network | None,
) -> Any:
    owner = function if model is None else model
    if needs_stock(owner):
        return finish(function(*args, **kwargs))
    unhelped = None if recorder.is_on() else unhelped
    kind = None if code.is_lone_layer and unhelped is None else kind_of(args, kwargs)
    if unhelped and unhelped.get(kind):
        unhelped[kind] -= 1
        try:
            state.watcher = _Unwatched()
            result = function(*args, **kwargs)
        finally:
            state.watcher = None
        return finish(result)

    if model is not None and not code.is_lone_layer:
        is_closed = code.is_closed or (not torch.is_grad_enabled() and _is_closed(model, args, kwargs))
        code = code._replace(is_closed=is_closed, light_layers=memory.light_layers_of(model))
    session = Session(settings, code, network)
    ties_kept = contextlib.nullcontext() if code.is_lone_layer else keeping_ties(owner, kind, (args, kwargs), settings)
    if network:
        network.begin()
    try:
        with ties_kept, aliases.followed():
            result = finish(_within(session, function, args, kwargs))
        placeholders.reveal_all()
    except BaseException as error:
        placeholders.reveal_what_can_be(is_urgent=isinstance(error, KeyboardInterrupt))
        raise
    finally:
        borrowing.stop()
    prefers_stock = network is not None and network.end()
    has_gained = session.calls.has_used_kernel and not prefers_stock
    ledger.note_call("" if model is None else kinds.name_of(model), has_gained)
    if unhelped is not None and (prefers_stock or not session.calls.helps):
        _skip(unhelped, kind, sys.maxsize if prefers_stock else _CALLS_BEFORE_LOOKING_AGAIN)
    return result


def call_unless_unhelped(
    function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], unhelped: Unhelped
) -> Any:
    """Inside a session with nothing waiting. It steps out for a part whose last such call gained nothing."""
    if recorder.is_on() or torch_versions.may_be_in_checkpoint():
        return function(*args, **kwargs)
    with torch_versions.without_function_modes():
        calls, kind = state.watcher.calls, kind_of(args, kwargs)
    if unhelped.get(kind):
        unhelped[kind] -= 1
        with unwatched():
            return function(*args, **kwargs)
    before, result = calls.helps, function(*args, **kwargs)
    if calls.helps == before:
        _skip(unhelped, kind, _CALLS_BEFORE_LOOKING_AGAIN)
    return result


def _skip(unhelped: Unhelped, kind: Hashable | None, calls: int) -> None:
    if len(unhelped) >= _REMEMBERED:
        unhelped.clear()
    if kind is not None:
        unhelped[kind] = calls


def _is_closed(model: torch.nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """A tensor subclass would bring code of its own."""
    are_plain = all(type(each) is torch.Tensor or each is model for each in (*args, *kwargs.values()))
    return are_plain and kinds.is_made_of(model, _CLOSED_LAYERS)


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
    try:
        return session.run(function, args, kwargs)
    except RuntimeError as error:
        if torch_storage.UNREADABLE in str(error) and _ADVICE not in str(error):
            error.args = (f"{error}\n{_ADVICE}",)
        gaps.add_advice(error)
        raise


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
