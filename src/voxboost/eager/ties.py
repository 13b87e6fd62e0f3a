"""Keeps Winograd's rounding, which tells equal values apart, away from the calls that would notice.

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

from voxboost.core import ledger, recorder, torch_versions
from voxboost.core.messages import cause
from voxboost.core.trees import tensors_in
from voxboost.eager import blind, lineage, readers
from voxboost.eager.lineage import Lineage, Lost, Result, Step, View
from voxboost.eager.memory import Memory
from voxboost.pending import fusion, placeholders

# By how much of the largest value rounding may move any one. A write that nobody saw would differ by more.
_TOLERANCE, _HALF_TOLERANCE = 1e-3, 5e-2
_REMEMBERED_KINDS = 64


class Ties:
    """For one forward pass, with all the sessions inside it."""

    def __init__(self, memory: Memory, kind: Hashable | None) -> None:
        """Calls of one `kind` are expected to take one path."""
        self._memory, self._kind, self._direct = memory, kind, memory.direct_convolutions
        self._expected_readers = None if memory.is_erratic else memory.readers.get(kind)
        self._readers: set[tuple[str, int]] = set()
        self._lineage = Lineage() if self._expected_readers is None else None
        self._convolutions, self._has_rounded, self._tolerance = 0, False, _TOLERANCE

    @property
    def is_direct(self) -> bool:
        """Of the convolution that has begun."""
        return self._convolutions in self._direct

    def must_see(self, function: Any) -> bool:
        """For a call that nothing else concerns."""
        if not self._has_rounded:
            return False
        return self._lineage is not None or readers.may_read_ties(blind.classify(function)[0] or "")

    def is_any_rounded(self, tensors: Sequence[torch.Tensor]) -> bool:
        results = map(self._lineage.result_in, tensors) if self._lineage and self._has_rounded else ()
        return any(each is not None and each.is_rounded for each in results)

    def begin(
        self, function: Any, arguments: blind.Arguments, tensors: Sequence[torch.Tensor], minds_indices: bool
    ) -> Step | None:
        """Before a call. Without `minds_indices`, a look at a graph has shown that none are read too late."""
        name, kind = blind.classify(function)
        if name is None or not tensors:
            return None
        self._convolutions += readers.is_convolution(name)
        if may_read := readers.may_read_ties(name):
            self._readers.add((name, self._convolutions))
        if self._lineage is None:
            if may_read and self._has_rounded and (name, self._convolutions) not in (self._expected_readers or ()):
                self._note_new_path(name, readers.compares_voxels(name, tensors, minds_indices))
            return None
        if kind is blind.Kind.METADATA or blind.is_always_a_view(name) or not tensors[0].is_cpu:
            return None
        targets = _targets(name, arguments)
        if not lineage.is_repeatable(name):
            self._lineage.forget(targets)
            return None
        step = self._lineage.begin(name, function, arguments, targets)
        if may_read and step.is_rounded:
            self._memory.is_erratic |= readers.depends_on_values(step)
            if readers.reads_ties(step, tensors[0], minds_indices):
                self._make_exact(self._lineage, tensors, name)
                step.is_rounded = False
        return step

    def note_winograd(self, step: Step | None, is_half: bool) -> None:
        """The convolution that has begun may use it."""
        self._has_rounded = True
        if step:
            step.convolution, step.is_rounded = self._convolutions, True
        if is_half:
            self._tolerance = _HALF_TOLERANCE

    def end(self, step: Step, tensors: Sequence[torch.Tensor], returned: Any) -> None:
        if self._lineage:
            self._lineage.end(step, tensors, returned)

    def finish(self) -> None:
        """After a pass that ran to its end."""
        if self._lineage and self._kind is not None:
            if len(self._memory.readers) >= _REMEMBERED_KINDS:
                self._memory.readers.clear()
            self._memory.readers[self._kind] = self._readers

    def _note_new_path(self, reader: str, is_harmed: bool) -> None:
        self._memory.is_erratic = True
        if is_harmed:
            _warn(reader, "the model took a path that its earlier calls did not")

    def _make_exact(self, kept: Lineage, tensors: Sequence[torch.Tensor], reader: str) -> None:
        for x in tensors:
            if (result := kept.result_in(x)) is None or not result.is_rounded:
                continue
            result.is_rounded, steps = False, lineage.ancestors(result)
            self._direct.update(step.convolution for step in steps if step.convolution is not None)
            if any(step.function is None for step in steps):  # so some are not known
                self._direct.update(range(1, self._convolutions + 1))
            try:
                _overwrite(x, result, self._tolerance)
            except (RuntimeError, TypeError, ValueError, IndexError) as error:
                _warn(reader, cause(error))


def _warn(reader: str, reason: str) -> None:
    ledger.warn(
        f"could not compute the input of {reader} again without Winograd's method, so in this one call it may have "
        f"told equal values apart. Later calls will not. The cause: {reason}"
    )


def _targets(name: str, arguments: blind.Arguments) -> list[torch.Tensor]:
    args, kwargs = arguments
    if kwargs.get("out") is not None:
        return tensors_in(kwargs["out"])
    return tensors_in((*args, *kwargs.values())[0]) if name.endswith("_") or kwargs.get("inplace") else []


def _overwrite(x: torch.Tensor, result: Result, tolerance: float) -> None:
    """With stock's values. They differ only by rounding, so autograd need not know."""
    with (
        placeholders.current.holdings.lock,
        torch_versions.without_function_modes(),
        torch_versions.without_dispatch_modes(),
        torch.inference_mode(x.is_inference()),
        torch.no_grad(),
    ):
        with recorder.step("ties"):
            recorder.note_fallback("computed again, to keep equal values equal; later calls use direct convolution")
            exact = lineage.recompute(result)
        if cell := placeholders.cell_of(x):
            ours, view = fusion.compute(cell.value), View(cell.value.dtype, 0, cell.value.shape, cell.strides)
            _check(ours, view.on(exact), tolerance)
            ours.data.copy_(view.on(exact))
        else:
            _check(x, View.of(x).on(exact), tolerance)
            torch_versions.storage_of(x).copy_(exact)


def _check(ours: torch.Tensor, exact: torch.Tensor, tolerance: float) -> None:
    """Differences of equal values may be nothing but rounding, so no tensor counts as very small."""
    ours, exact = (each.float().nan_to_num(0, 0, 0) for each in (ours, exact))
    if ours.numel() and (ours - exact).abs().max() > tolerance * exact.abs().max().clamp_min(0.1):
        raise Lost("something that voxboost cannot watch has changed one of its tensors")


class _State(threading.local):
    ties: Ties | None = None
    is_paused = False


_state = _State()


def current() -> Ties | None:
    return _state.ties


def must_see(function: Any) -> bool:
    return _state.ties is not None and _state.ties.must_see(function)


def are_at_risk_in(tensors: Sequence[torch.Tensor]) -> bool:
    return _state.ties is not None and _state.ties.is_any_rounded(tensors)


@contextlib.contextmanager
def kept(memory: Memory, kind: Hashable | None) -> Iterator[None]:
    """For a model's forward pass, unless it is part of another's."""
    if _state.ties is not None or _state.is_paused:
        yield
        return
    own = _state.ties = Ties(memory, kind)
    try:
        yield
        own.finish()
    finally:
        _state.ties = None


@contextlib.contextmanager
def ignored() -> Iterator[None]:
    """For a pass whose values mean nothing."""
    before = _state.ties, _state.is_paused
    _state.ties, _state.is_paused = None, True
    try:
        yield
    finally:
        _state.ties, _state.is_paused = before
