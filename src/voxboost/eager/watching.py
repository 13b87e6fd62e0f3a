"""The way into a session, for modules, graphs and windows."""

import contextlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from voxboost.core import kinds, ledger, recorder, torch_storage, torch_versions
from voxboost.core.settings import Settings
from voxboost.eager import rehearsal
from voxboost.eager.session import Session, state
from voxboost.pending import placeholders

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


def is_covered(settings: Settings) -> bool:
    """Whether the caller may simply run its code."""
    return torch.compiler.is_compiling() or ((watcher := state.watcher) is not None and watcher.covers(settings))


def is_on() -> bool:
    return isinstance(state.watcher, Session)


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
) -> Any:
    """Runs a model's code in a session of its own. `finish` sees the result while it may still hold placeholders.

    `model` is the module whose code it is.
    """
    with unwatched():
        if torch_versions.is_intercepted():
            return finish(function(*args, **kwargs))
        kind = None if unhelped is None or recorder.is_on() else _kind_of(args, kwargs)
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
        session = Session(settings, is_lone_layer, minds_ties)
        try:
            result = finish(_within(session, function, args, kwargs))
        finally:
            placeholders.reveal_all()
            placeholders.stop_borrowing()
        ledger.note_call("" if model is None else kinds.name_of(model), session.calls.has_used_kernel)
        if unhelped is not None and kind is not None and not session.calls.has_helped:
            if len(unhelped) >= _REMEMBERED:
                unhelped.clear()
            unhelped[kind] = _CALLS_BEFORE_LOOKING_AGAIN
        return result


def _within(session: Session, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    session.start()
    try:
        return function(*args, **kwargs)
    except RuntimeError as error:
        if torch_storage.UNREADABLE in str(error) and _ADVICE not in str(error):
            error.args = (f"{error}\n{_ADVICE}",)
        raise
    finally:
        session.stop()


def _kind_of(args: Sequence[Any], kwargs: dict[str, Any]) -> Hashable | None:
    """All that usually decides which calls a model makes. None if an argument is too complex to tell."""
    kind: list[Any] = [torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"), *kwargs]
    for each in (*args, *kwargs.values()):
        if isinstance(each, torch.nn.Module):
            kind.append(each.training)
        elif isinstance(each, torch.Tensor) and each.layout is torch.strided and not each.is_nested:
            kind += each.shape, each.stride(), each.dtype, each.is_cpu, each.requires_grad
        elif isinstance(each, _PLAIN_VALUES):
            kind.append(each)
        else:
            return None
    return tuple(kind)
