"""The modes that are active while one forward pass is watched."""

import contextlib
import sys
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from voxboost.core import recorder, streams, torch_versions
from voxboost.core.settings import Settings
from voxboost.core.trees import tensors_in
from voxboost.eager import blind, guard, ties
from voxboost.eager.calls import Calls
from voxboost.ops.gpu.networks import Network
from voxboost.ops.table import knows
from voxboost.pending import aliases, placeholders


class _State(threading.local):
    watcher: Any = None  # of the model's code that is running now; None while ours or torch's is


state = _State()


class Context(NamedTuple):
    """Checkpoints and custom autograd functions change it. They keep or repeat work unseen by a session."""

    saved_tensor_hooks: Any
    is_outside_function: bool
    is_inference: bool


def context() -> Context:
    hooks = torch_versions.saved_tensor_hooks()
    return Context(hooks, torch_versions.is_outside_autograd_function(), torch.is_inference_mode_enabled())


class Session(TorchFunctionMode):
    def __init__(self, settings: Settings, is_lone_layer: bool, minds_ties: bool, network: Network | None) -> None:
        super().__init__()
        self.settings, self.calls = settings, Calls(settings, is_lone_layer, minds_ties, network)
        self._context: Any = context()
        self._stream = streams.current()  # Python does not report that a `with torch.Stream()` begins
        self._profile = sys.getprofile()
        # Placeholders need the guard, whose place a profiler may have taken.
        is_free = self._profile is None or isinstance(getattr(self._profile, "__self__", None), Session)
        self._guard = self._on_event if is_free and not is_lone_layer else self._profile
        self._is_private = settings.channels_last and self._guard is not self._profile
        self._below_python = torch_versions.DispatchWatcher(self._reveal_from_below) if self._is_private else None
        self._compiled_frame: FrameType | None = None
        self._function_frame: FrameType | None = None  # which is calling a custom function that records nothing
        self._context_outside: Any = None

    def covers(self, settings: Settings) -> bool:
        """Whether a module that is called now needs no session of its own."""
        return self._context == context() and (settings is self.settings or settings == self.settings)

    def start(self) -> None:
        self._push()
        if self._guard is not self._profile:
            sys.setprofile(self._guard)
        state.watcher = self

    def stop(self) -> None:
        state.watcher = None
        if self._guard is not self._profile and sys.getprofile() is self._guard:
            sys.setprofile(self._profile)
        self._pop()

    def _push(self) -> None:
        torch_versions.push_function_mode(self)
        if self._below_python:
            torch_versions.push_dispatch_mode(self._below_python)

    def _pop(self) -> None:
        if self._below_python:
            torch_versions.pop_dispatch_mode()
        torch_versions.pop_function_mode()

    def _is_alone(self) -> bool:
        """Whether the model's code has entered no mode of its own."""
        dispatch_modes = torch_versions.dispatch_mode_count()
        return torch_versions.function_mode_count() == 1 and dispatch_modes == (self._below_python is not None)

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        state.watcher = None
        is_alone = self._is_alone()
        if is_alone:
            self.stop()
        try:
            self._reveal()
            yield
        finally:
            if is_alone:
                self.start()
            state.watcher = self

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        outer, state.watcher, kwargs = state.watcher, None, kwargs or {}
        is_on_top = self._below_python and torch_versions.dispatch_mode_count() == 1
        if is_on_top:
            torch_versions.pop_dispatch_mode()
        try:
            if outer is not self:  # torch calls us from code that is not the model's
                placeholders.reveal(tensors_in((args, kwargs)))
            elif knows(function) or self._is_needed(function, kwargs):
                return self._answer(function, types, (args, kwargs))
            return function(*args, **kwargs)
        finally:
            if is_on_top and self._below_python:
                torch_versions.push_dispatch_mode(self._below_python)
            state.watcher = outer

    @staticmethod
    def _is_needed(function: Any, kwargs: dict[str, Any]) -> bool:
        """For a call outside the table."""
        if placeholders.unrevealed or recorder.wants_every_call() or ties.must_see(function):
            return "out" in kwargs or not blind.is_metadata(function)
        return function == aliases.SET_DATA

    def _answer(self, function: Any, types: Any, arguments: blind.Arguments) -> Any:
        is_guarded = self._guard is not self._profile and sys.getprofile() is self._guard
        if is_guarded:
            sys.setprofile(None)
        try:
            if self._context == context() and self._stream == streams.current():
                return self.calls.answer(function, types, arguments, self._is_private and is_guarded)
            self._reveal()
            return self.calls.pass_on(function, arguments)
        finally:
            if is_guarded:
                sys.setprofile(self._guard)

    def _reveal(self) -> None:
        if placeholders.unrevealed:
            with (
                torch_versions.without_function_modes(),
                torch_versions.without_dispatch_modes(),
                streams.using(self._stream),
            ):
                placeholders.reveal_all()

    def _records_nothing(self) -> bool:
        """Then a custom autograd function, such as a hand-written Swish, is plain Python."""
        return self._context == context() and not (torch.is_grad_enabled() or torch_versions.is_transformed())

    def _reveal_from_below(self) -> None:
        outer, state.watcher = state.watcher, None
        try:
            self._reveal()
        finally:
            state.watcher = outer

    def _on_event(self, frame: FrameType, event: str, function: Any) -> None:
        """Python reports every call and return of this thread here."""
        if frame is self._function_frame:  # it runs again, so the custom function has ended
            self._function_frame, self._context = None, self._context_outside
        if event == "c_call":
            if state.watcher is self and guard.is_foreign(function):
                self._before_foreign(frame, function)
        elif frame.f_code is torch_versions.BEFORE_BACKWARD_HOOKS:  # the old kind gets the operands of stock's node
            self._reveal_from_below()
        elif frame is self._compiled_frame and event == "return":
            self._compiled_frame = None
            self._push()
            state.watcher = self

    def _before_foreign(self, frame: Any, function: Any) -> None:
        if self._function_frame:
            self._context = None  # until that returns, since this call may be a function that does record
        elif guard.applies_custom_function(function) and self._records_nothing():
            self._function_frame, self._context_outside = frame, self._context
            self._context = self._context._replace(is_outside_function=False)
            return
        self._reveal_from_below()
        name = function.__name__
        if name == "set_eval_frame" and self._is_alone():  # Dynamo would trace our modes, or give up on seeing them
            self._compiled_frame = frame.f_back if frame.f_code.co_name == "_maybe_set_eval_frame" else frame
            state.watcher = None
            self._pop()
        elif name == "_push_saved_tensors_default_hooks" and self._may_mistake_hooks():
            self._context = None

    def _may_mistake_hooks(self) -> bool:
        """New ones, for those under which it began."""
        return not torch_versions.TELLS_HOOKS_APART and self._context and self._context.saved_tensor_hooks is not None
