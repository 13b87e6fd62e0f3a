"""Keeps Winograd's rounding, which tells equal values apart, away from the calls that would notice.

Such a call comes after the convolutions have run. So the first time, stock computes its operands again. From then on,
the model's convolutions that led to it are direct.
"""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from voxboost.core import ledger, recorder, torch_versions
from voxboost.core.messages import cause
from voxboost.core.trees import tensors_in
from voxboost.eager import blind, lineage, readers
from voxboost.eager.lineage import Lineage, Lost, Result, Step, View
from voxboost.pending import fusion, placeholders

# By how much of the largest value rounding may move any one. A write that nobody saw would differ by more.
_TOLERANCE, _HALF_TOLERANCE = 1e-3, 5e-2


class Ties:
    """For one forward pass, with all the sessions inside it."""

    def __init__(self, direct_convolutions: set[int]) -> None:
        """That set is the model's, and grows."""
        self._direct, self._convolutions, self._lineage = direct_convolutions, 0, Lineage()
        self.has_rounded, self._tolerance = False, _TOLERANCE

    @property
    def is_direct(self) -> bool:
        """Of the convolution that has begun."""
        return self._convolutions in self._direct

    def is_any_rounded(self, tensors: Sequence[torch.Tensor]) -> bool:
        results = map(self._lineage.result_in, tensors)
        return any(each is not None and each.is_rounded for each in results)

    def begin(
        self, function: Any, arguments: blind.Arguments, tensors: Sequence[torch.Tensor], minds_indices: bool
    ) -> Step | None:
        """Before a call. Without `minds_indices`, a look at a graph has shown that none are read too late."""
        name, kind = blind.classify(function)
        if name is None or kind is blind.Kind.METADATA or not tensors or not tensors[0].is_cpu:
            return None
        targets = _targets(name, arguments)
        if not lineage.is_repeatable(name):
            self._lineage.forget(targets)
            return None
        step = self._lineage.begin(name, function, arguments, targets)
        self._convolutions += readers.is_convolution(name)
        if step.is_rounded and readers.reads_ties(step, tensors[0], minds_indices):
            self._make_exact(tensors, name)
            step.is_rounded = False
        return step

    def note_winograd(self, step: Step, is_half: bool) -> None:
        """The convolution that has begun may use it."""
        step.convolution, step.is_rounded, self.has_rounded = self._convolutions, True, True
        if is_half:
            self._tolerance = _HALF_TOLERANCE

    def end(self, step: Step, tensors: Sequence[torch.Tensor], returned: Any) -> None:
        self._lineage.end(step, tensors, returned)

    def _make_exact(self, tensors: Sequence[torch.Tensor], reader: str) -> None:
        for x in tensors:
            if (result := self._lineage.result_in(x)) is None or not result.is_rounded:
                continue
            result.is_rounded, steps = False, lineage.ancestors(result)
            self._direct.update(step.convolution for step in steps if step.convolution is not None)
            if any(step.function is None for step in steps):  # so some are not known
                self._direct.update(range(1, self._convolutions + 1))
            try:
                _overwrite(x, result, self._tolerance)
            except (RuntimeError, TypeError, ValueError, IndexError) as error:
                ledger.warn(
                    f"could not compute the input of {reader} again without Winograd's method, so in this one call it "
                    f"may have told equal values apart. Later calls will not. The cause: {cause(error)}"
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


def is_at_risk() -> bool:
    """Whether Winograd may have run in this pass, so that every call must be followed."""
    return _state.ties is not None and _state.ties.has_rounded


def are_at_risk_in(tensors: Sequence[torch.Tensor]) -> bool:
    return _state.ties is not None and _state.ties.has_rounded and _state.ties.is_any_rounded(tensors)


@contextlib.contextmanager
def kept(direct_convolutions: set[int]) -> Iterator[None]:
    """For a model's forward pass, unless it is part of another's."""
    is_outermost = _state.ties is None and not _state.is_paused
    if is_outermost:
        _state.ties = Ties(direct_convolutions)
    try:
        yield
    finally:
        if is_outermost:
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
