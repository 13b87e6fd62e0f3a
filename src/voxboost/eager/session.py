"""The modes that are active while one forward pass is watched."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from voxboost.core import recorder, streams, torch_dispatch, torch_private, torch_versions
from voxboost.core.settings import Settings
from voxboost.core.trees import tensors_in
from voxboost.eager import blind, guard, ties
from voxboost.eager.calls import Calls, Code
from voxboost.ops.gpu.networks import Network
from voxboost.ops.table import knows
from voxboost.pending import aliases, borrowing, masks, placeholders

# Python reports each call to the profile hook, which slows plain Python fivefold. So the hook goes once it has cost
# about as much as revealing all that waits, and comes back with the next placeholder.
_LEAST_PATIENCE, _PATIENCE_IF_WAITING = 300, 1000  # events
_BYTES_FOR_AN_EVENT = 2000
_PLAIN = (), (torch.Tensor,)  # a subclass's own code may run operators


class _State(threading.local):
    watcher: Any = None  # of the model's code that is running now; None while ours or torch's is
    is_inside = False  # some model's call, even where that is not watched just now


state = _State()


def context() -> tuple[Any, bool, bool]:
    """Checkpoints and custom autograd functions change it. They keep or repeat work unseen by a session.

    It is the hooks for saved tensors, whether this is outside such a function, and whether it is in inference mode.
    """
    hooks = torch_versions.saved_tensor_hooks()
    return hooks, torch_versions.is_outside_autograd_function(), torch.is_inference_mode_enabled()


class Session(TorchFunctionMode):
    def __init__(self, settings: Settings, code: Code, network: Network | None) -> None:
        super().__init__()
        self.settings, self.calls = settings, Calls(settings, code, network)
        self._is_closed = code.is_closed
        self._context: Any = context()
        self._stream = streams.current()  # Python does not report that a `with torch.Stream()` begins
        holdings = placeholders.current.holdings
        self._cells, holdings.taken_bytes = holdings.cells, 0

        self._profile = sys.getprofile()
        # Placeholders need the guard, whose place a profiler may have taken.
        is_free = self._profile is None or isinstance(getattr(self._profile, "__self__", None), Session)
        self._guard: Any = self._on_event if is_free and not (code.is_lone_layer or code.is_closed) else None
        self._events, self._patience = 0, _LEAST_PATIENCE  # since the last result that waits
        self._may_mask, self._is_masking = not code.is_closed, False
        self._compiled_frame: FrameType | None = None
        self._function_frame: FrameType | None = None  # which is calling a custom function that records nothing
        self._context_outside: Any = None

    def covers(self, settings: Settings) -> bool:
        """Whether a module that is called now needs no session of its own."""
        return (settings is self.settings or settings == self.settings) and self._context == context()

    def run(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        was_inside = state.is_inside
        try:
            state.is_inside = True
            self._start()
            return function(*args, **kwargs)
        finally:
            state.is_inside = was_inside
            self._stop()
            self._guard = self.calls.network = None  # a cycle would hold a GPU's memory until the collector runs

    def _start(self) -> None:
        torch_versions.push_function_mode(self)
        if self._guard:
            sys.setprofile(self._guard)
        state.watcher, borrowing.loans.is_trusting = self, self._is_closed

    def _stop(self) -> None:
        state.watcher, borrowing.loans.is_trusting = None, False
        if self._guard and sys.getprofile() is self._guard:
            sys.setprofile(self._profile)
        torch_dispatch.set_trap(False)
        if torch_versions.function_mode_count():  # Ctrl-C may have come while torch had it off
            torch_versions.pop_function_mode()

    @staticmethod
    def _is_alone() -> bool:
        """Whether the model's code has entered no mode of its own."""
        return torch_versions.function_mode_count() == 1 and not torch_versions.dispatch_mode_count()

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        state.watcher = None
        is_alone = self._is_alone()
        if is_alone:
            self._stop()
        try:
            self.reveal()
            yield
        finally:
            if is_alone:
                self._start()
            state.watcher = self

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (function in blind.SIZES and types in _PLAIN) or torch.compiler.is_compiling():
            return function(*args, **kwargs or {})
        if state.watcher is not self:  # torch calls us from code that is not the model's
            placeholders.reveal(tensors := tensors_in((args, kwargs)))
            borrowing.stop(tensors)
            return function(*args, **kwargs or {})
        guard, profile = self._guard, sys.getprofile()
        try:
            state.watcher, kwargs = None, kwargs or {}
            if guard and profile is guard:
                sys.setprofile(self._profile)
            torch_dispatch.set_trap(False)
            if not ((is_known := knows(function)) or self._is_needed(function, kwargs)):
                return function(*args, **kwargs)
            if self._context != context() or self._stream != streams.current():
                self.reveal()
                return self.calls.pass_on(function, (args, kwargs))
            is_guarded = self._is_closed or (guard is not None and (profile is guard or profile is self._profile))
            result = self.calls.answer(function, types, (args, kwargs), is_guarded and self.settings.channels_last)
            if self._cells and is_known:
                self._events, self._patience = 0, _LEAST_PATIENCE
            if self._cells and self._may_mask and threading.active_count() > 1:
                self._mask(result)
            return result
        finally:
            state.watcher = self
            if self._cells:
                torch_dispatch.set_trap(True)
            if guard and (profile is guard or self._cells) and sys.getprofile() is self._profile:
                sys.setprofile(guard)

    @staticmethod
    def _is_needed(function: Any, kwargs: dict[str, Any]) -> bool:
        """For a call outside the table."""
        if placeholders.unrevealed or recorder.wants_every_call() or ties.must_see(function):
            return "out" in kwargs or not blind.is_metadata(function)
        return function == aliases.SET_DATA

    def _mask(self, result: Any) -> None:
        """From now on the guard looks at each function that is called. Those that are running, we look at here."""
        frame: Any = None if self._is_masking else sys._getframe()
        while frame and frame.f_code is not Session.run.__code__:
            self._may_mask, frame = self._may_mask and not masks.would_notice(frame), frame.f_back
        self._is_masking = self._may_mask
        if self._may_mask:
            masks.put_on(result)

    def reveal(self) -> None:
        torch_dispatch.set_trap(False)
        if self._cells:
            outer, state.watcher = state.watcher, None
            try:
                with torch_versions.without_dispatch_modes(), streams.using(self._stream):
                    placeholders.reveal_all()
            finally:
                state.watcher = outer

    def _records_nothing(self) -> bool:
        """Then a custom autograd function, such as a hand-written Swish, is plain Python."""
        return self._context == context() and not (torch.is_grad_enabled() or torch_versions.is_transformed())

    def _on_event(self, frame: FrameType, event: str, function: Any) -> None:
        """Python reports every call and return of this thread here."""
        if frame is self._function_frame:  # it runs again, so the custom function has ended
            self._function_frame, self._context = None, self._context_outside
        if event == "c_call":
            if guard.is_foreign(function) and state.watcher is self:
                self._before_foreign(frame, function)
        elif event == "call":
            if frame.f_code is torch_versions.BEFORE_BACKWARD_HOOKS:  # the old kind gets the operands of stock's node
                self.reveal()
            elif self._is_masking and masks.would_notice(frame):
                self._may_mask = self._is_masking = False
                masks.take_all_off()
        elif frame is self._compiled_frame and event == "return":
            self._compiled_frame = None
            torch_versions.push_function_mode(self)
            state.watcher = self
        self._events += 1
        if self._events > self._patience:
            self._step_back()

    def _step_back(self) -> None:
        """The two runs of a checkpoint must save the same tensors, and their events may differ."""
        is_free = state.watcher is self and not (self._function_frame or torch_versions.may_be_in_checkpoint())
        allowed = _PATIENCE_IF_WAITING + placeholders.waiting_bytes() // _BYTES_FOR_AN_EVENT if self._cells else 0
        if is_free and self._events > allowed:
            self.reveal()
            self._events, self._is_masking = 0, False
            sys.setprofile(self._profile)
        self._patience = self._events + _LEAST_PATIENCE

    def _before_foreign(self, frame: Any, function: Any) -> None:
        if self._function_frame:
            self._context = None  # until that returns, since this call may be a function that does record
        elif guard.applies_custom_function(function) and self._records_nothing():
            self._function_frame, self._context_outside = frame, self._context
            self._context = self._context[0], False, self._context[2]
            return
        self.reveal()
        name = function.__name__
        if name == torch_private.STARTS_DYNAMO and self._is_alone():  # it would trace our mode, or give up at it
            self._compiled_frame = frame.f_back if frame.f_code.co_name == torch_private.MAY_START_DYNAMO else frame
            state.watcher = None
            torch_versions.pop_function_mode()
        elif name == torch_private.PUSHES_SAVED_TENSOR_HOOKS and self._may_mistake_hooks():
            self._context = None

    def _may_mistake_hooks(self) -> bool:
        """New ones, for those under which it began."""
        return not torch_versions.TELLS_HOOKS_APART and self._context and self._context[0] is not None


def _before_unwatched_operator() -> None:
    if isinstance(state.watcher, Session):
        state.watcher.reveal()


torch_dispatch.when_sprung(_before_unwatched_operator)
