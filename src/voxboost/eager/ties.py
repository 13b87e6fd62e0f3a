"""Keeps Winograd's noise, the rounding error that tells equal values apart, away from calls that would notice.

Such a call comes after the convolutions have run. So the first time, stock computes its operands again. From then on,
the model's convolutions that led to it are direct.

That needs each tensor's lineage, which costs time. It is kept in the first call of each kind, and later calls only
check that they read what that one did.
"""

import contextlib
import threading
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch

from voxboost.core import ledger, torch_versions
from voxboost.core.messages import cause
from voxboost.core.trees import tensors_in
from voxboost.eager import blind, lineage, overwriting, plateaus, readers
from voxboost.eager.lineage import Lineage, LoggedCall
from voxboost.eager.memory import Memory
from voxboost.ops import checks
from voxboost.pending import placeholders

_REMEMBERED_KINDS = 64
_MOST_REPAIRS = 3  # each computes all that came before, so the last mends every tensor and ends Winograd's use


class Ties:
    """For one forward pass, with all the sessions inside it."""

    def __init__(self, memory: Memory, kind: Hashable | None, is_all_direct: bool, inputs: list[torch.Tensor]) -> None:
        """Calls of one `kind` are expected to take one path. `inputs` are those whose gradient is wanted."""
        self._unexamined_inputs = inputs
        self._memory, self._kind, self._is_all_direct = memory, kind, is_all_direct
        self._expected_readers = None if memory.is_erratic else memory.readers.get(kind)
        self._readers: set[tuple[str, int]] = set()
        self._lineage = Lineage() if self._expected_readers is None and not is_all_direct else None
        self.made_direct = self._convolutions = self._repairs = 0
        self._has_noise = self._is_half = False

    def makes_direct(self) -> bool:
        """Whether the convolution that has just begun must do without Winograd's method."""
        if self._unexamined_inputs:
            self._is_all_direct |= _is_any_flat(self._unexamined_inputs)
            self._unexamined_inputs = []
        is_direct = self._is_all_direct or self._convolutions in self._memory.direct_convolutions
        self.made_direct += is_direct
        return is_direct

    def must_see(self, function: Any) -> bool:
        """Whether a call outside the table has to be shown to `begin`."""
        if self._lineage:
            return True
        return self._has_noise and readers.may_read_ties(blind.classify(function)[0] or "")

    def follows_any(self, tensors: Sequence[torch.Tensor]) -> bool:
        if not self._lineage:
            return False
        with torch_versions.without_function_modes():
            return any(map(self._lineage.result_in, tensors))

    def begin(
        self, function: Any, arguments: blind.Arguments, tensors: Sequence[torch.Tensor], minds_ties: bool
    ) -> LoggedCall | None:
        """Before a call. Without `minds_ties`, a look at a graph has shown that no indices are read too late."""
        name, kind = blind.classify(function)
        if name is None or not tensors:
            return None
        self._convolutions += readers.is_convolution(name)
        may_read = readers.may_read_ties(name) and (minds_ties or not readers.is_pooling_with_indices(name))
        if may_read:
            self._note_reader(name, tensors)
        if self._lineage is None or kind is blind.Kind.METADATA or blind.is_always_a_view(name):
            return None
        with torch_versions.without_function_modes(), torch_versions.without_dispatch_modes():
            if not tensors[0].is_cpu or torch_versions.is_transformed():
                return None
            targets = _targets(name, arguments)
            if not lineage.is_repeatable(name, arguments):
                self._lineage.forget(targets)
                return None
            step = self._lineage.begin(name, function, arguments, targets)
            if may_read and step.is_noisy and self._is_harmed(step, arguments):
                self._repair(self._lineage, tensors, name)
                step.is_noisy = False
        return step

    def note_winograd(self, step: LoggedCall | None, is_half: bool) -> None:
        """The convolution that has just begun may use it."""
        self._has_noise, self._is_half = True, self._is_half or is_half
        if step:
            step.convolution, step.is_noisy = self._convolutions, True

    def end(self, step: LoggedCall, tensors: Sequence[torch.Tensor], returned: Any) -> None:
        if self._lineage:
            with torch_versions.without_function_modes():
                self._lineage.end(step, tensors, returned)

    def finish(self) -> None:
        """After a pass that ran to its end."""
        if self._lineage and self._kind is not None and not self._is_all_direct:
            if len(self._memory.readers) >= _REMEMBERED_KINDS:
                self._memory.readers.clear()
            self._memory.readers[self._kind] = self._readers

    def _note_reader(self, name: str, tensors: Sequence[torch.Tensor]) -> None:
        self._readers.add(reader := (name, self._convolutions))
        if self._has_noise and self._expected_readers is not None and reader not in self._expected_readers:
            self._memory.is_erratic = True
            if readers.is_pooling_with_indices(name) or readers.compares_volumes(name, tensors):
                warn(name, "the model took a path that its earlier calls did not")

    def _is_harmed(self, step: LoggedCall, arguments: blind.Arguments) -> bool:
        harm = readers.harm(step, arguments)
        if isinstance(harm, bool) or self._is_half:  # whose noise is too large to tell from chance
            return bool(harm)
        is_harmed = False
        # Stock is to raise its own error, if the arguments do not fit.
        with placeholders.current.holdings.lock, torch.no_grad(), contextlib.suppress(RuntimeError):
            is_harmed = harm()
        self._memory.is_erratic |= not is_harmed  # the next call's values may have ties
        return is_harmed

    def _repair(self, kept: Lineage, tensors: Sequence[torch.Tensor], reader: str) -> None:
        self._repairs += 1
        is_last = self._repairs >= _MOST_REPAIRS
        noisy = kept.noisy_results(None if is_last else tensors)
        steps = lineage.ancestors(noisy)
        self._memory.direct_convolutions.update(step.convolution for step in steps if step.convolution is not None)
        if is_last or any(step.function is None for step in steps):  # then some are not known
            self._is_all_direct = self._memory.is_all_direct = True
        for result in noisy:
            result.is_noisy = False
        try:
            overwriting.with_stocks_values(noisy, self._is_half)
        except (RuntimeError, TypeError, ValueError, IndexError) as error:
            warn(reader, cause(error))


def warn(reader: str, reason: str) -> None:
    ledger.warn(
        f"could not compute the input of {reader} again without Winograd's method, so in this one call it may have "
        f"told equal values apart. Later calls will not. The cause: {reason}"
    )


def _targets(name: str, arguments: blind.Arguments) -> list[torch.Tensor]:
    args, kwargs = arguments
    if kwargs.get("out") is not None:
        return tensors_in(kwargs["out"])
    return tensors_in((*args, *kwargs.values())[0]) if name.endswith("_") or kwargs.get("inplace") else []


class _State(threading.local):
    ties: Ties | None = None
    is_paused = False


_state = _State()


def current() -> Ties | None:
    return _state.ties


def must_see(function: Any) -> bool:
    return _state.ties is not None and _state.ties.must_see(function)


def follows_any(tensors: Sequence[torch.Tensor]) -> bool:
    return _state.ties is not None and _state.ties.follows_any(tensors)


@contextlib.contextmanager
def kept(memory: Memory, kind: Hashable | None, arguments: Any) -> Iterator[None]:
    """For a model's forward pass, unless it is part of another's."""
    if _state.is_paused:
        yield
        return
    if outer := _state.ties:
        before = outer.made_direct
        try:
            yield
        finally:
            memory.was_made_direct = outer.made_direct > before
        return
    is_repeated = memory.was_made_direct and torch_versions.may_be_in_checkpoint()
    own = _state.ties = Ties(memory, kind, memory.is_all_direct or is_repeated, _inputs_with_gradients(arguments))
    try:
        yield
        own.finish()
    finally:
        _state.ties = None


def _inputs_with_gradients(arguments: Any) -> list[torch.Tensor]:
    """If one is flat, the pass is direct: a pooling, a maximum or a kink shares out its gradient by its ties.

    Equal values come from equal windows, so the weights' gradients do not depend on that. The input's does.
    """
    if not torch.is_grad_enabled() or torch_versions.may_be_in_checkpoint():
        return []
    return [x for x in tensors_in(arguments) if x.requires_grad and type(x) is not torch.nn.Parameter]


def _is_any_flat(inputs: Sequence[torch.Tensor]) -> bool:
    with torch_versions.without_function_modes(), torch.no_grad():
        return any(x.dim() > 2 and checks.is_plain(x) and plateaus.has_flat_region(x) for x in inputs)


@contextlib.contextmanager
def ignored() -> Iterator[None]:
    """For a pass whose values mean nothing."""
    before = _state.ties, _state.is_paused
    _state.ties, _state.is_paused = None, True
    try:
        yield
    finally:
        _state.ties, _state.is_paused = before
