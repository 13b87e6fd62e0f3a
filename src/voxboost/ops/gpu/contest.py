"""One trial: candidates are compared with stock on noise in a call's shapes, and then all are timed."""

import enum
import math
import os
import shutil
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from voxboost.core import devices
from voxboost.core.messages import cause
from voxboost.ops import autocast, conversions
from voxboost.ops.checks import Declined
from voxboost.ops.gpu.networks import MARGIN
from voxboost.pending import history

Run = Callable[..., Any]  # of the operands. It changes no state, and gives a tensor or a tuple that starts with one.
Operands = Sequence[torch.Tensor | None]
_Results = tuple[Sequence[torch.Tensor], Sequence[torch.Tensor]]  # outputs and gradients

TRITON = "Triton"
_TOLERANCES = {torch.float32: 5e-3, torch.float16: 2e-2, torch.bfloat16: 5e-2}  # float32 may be TensorFloat-32
_UNEQUAL_INTEGERS = 1e-3  # labels at a near tie
_ROUNDS, _CALLS = 3, 3
_OPERANDS_SEED, _GRADIENT_SEED = 1, 2  # they differ, since a norm all but cancels a gradient that equals its input

_warned: set[str] = set()


class Setting(enum.IntEnum):
    ALONE = enum.auto()  # its result must have its input's layout
    FOR_FIRST = enum.auto()  # in a channels-last network, in place of a layer that would have been channels-first
    FOR_LAST = enum.auto()  # the same, where the user has chosen channels-last


class Verdict(NamedTuple):
    winner: str | None  # None for stock
    reason: str
    ours: float = 0.0  # the seconds of whatever will run
    stocks: float = 0.0  # those that the user would have had


class Contest(NamedTuple):
    candidates: Mapping[str, Run]
    stock: Run
    operands: Operands
    keeps_layout: bool = False  # in a network, stock may not run in their place, since it would end channels-last

    def on_noise(self) -> "Contest":
        """A user's first values, such as the air in a scan's corner, may prove nothing or be all rounding error."""
        generator = _generator(next(x.device for x in self.operands if x is not None), _OPERANDS_SEED)

        def like(x: torch.Tensor) -> torch.Tensor:
            return torch.empty_like(x).normal_(generator=generator).requires_grad_(history.needs_gradient(x))

        return self._replace(operands=[None if x is None else like(x) for x in self.operands])

    def hold(self, name: str, setting: Setting) -> tuple[Verdict, bool]:
        """And whether every candidate was right."""
        x, *others = self.operands
        assert x is not None
        users = _Attempt(self.stock, [x.contiguous() if setting is Setting.FOR_FIRST else x, *others])
        expected = _expected(users)

        def attempt(run: Run) -> _Attempt:
            return _Attempt(_with_conversion(run, setting), self.operands, users.gradient)

        failures = {label: _failure(name, label, attempt(run), expected) for label, run in self.candidates.items()}
        del expected
        times = {label: _time(attempt(self.candidates[label])) for label, failure in failures.items() if not failure}
        stocks = _time(users)
        if setting is Setting.ALONE:
            otherwise = stocks
        else:
            otherwise = math.inf if self.keeps_layout and times else _time(attempt(self.stock))
        if not times:
            return Verdict(None, str(failures.popitem()[1]), otherwise, stocks), False
        best = min(times, key=times.__getitem__)
        wins, reason = times[best] * MARGIN < otherwise, f"trial: {stocks / times[best]:.2f}× stock's speed"
        verdict = Verdict(best, reason, times[best], stocks) if wins else Verdict(None, reason, otherwise, stocks)
        return verdict, len(times) == len(self.candidates)

    def failure(self, name: str, label: str) -> str | None:
        """Why this candidate does not run at all."""
        return _failure(name, label, _Attempt(self.candidates[label], self.operands), ((), ()))


def _with_conversion(run: Run, setting: Setting) -> Run:
    """To the layout in which a volume is handed on."""

    def converted(x: torch.Tensor, *others: Any) -> Any:
        result = run(x, *others)
        y, *rest = [result] if isinstance(result, torch.Tensor) else result
        if y.dim() == x.dim() == 5:
            y = (
                conversions.like_input(y, x)
                if setting is Setting.ALONE
                else conversions.quickly_as(y, channels_first=False)
            )
        return y, *rest

    return converted


class _Attempt:
    """A run with its backward pass, if this call needs one. The caller's graph and checkpoints see none of it."""

    def __init__(self, run: Run, operands: Operands, gradient: torch.Tensor | None = None) -> None:
        self._run, self._values = run, gradient
        self._operands = [x if x is None else x.detach().requires_grad_(history.needs_gradient(x)) for x in operands]
        self._sources = [x for x in self._operands if x is not None and x.requires_grad]
        self.device = next(x.device for x in operands if x is not None)
        self.gradient: torch.Tensor | None = None  # in its result's layout, from the first call on

    def __call__(self) -> _Results:
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved):
            result = self._run(*self._operands)
        y, *others = [result] if isinstance(result, torch.Tensor) else result
        if not y.requires_grad:
            return [y, *others], []
        if self.gradient is None:
            self.gradient = _noise_like(y) if self._values is None else torch.empty_like(y).copy_(self._values)
        return [y.detach(), *others], torch.autograd.grad(y, self._sources, self.gradient)


def _noise_like(y: torch.Tensor) -> torch.Tensor:
    """Its sum over a channel is about 1, whatever the volume's size, so float16 can hold the parameters' gradients."""
    deviation = math.sqrt(y.shape[1] / y.numel())
    return torch.empty_like(y).normal_(0, deviation, generator=_generator(y.device, _GRADIENT_SEED))


def _generator(device: torch.device, seed: int) -> torch.Generator:
    return torch.Generator(device).manual_seed(seed)


def _expected(stock: _Attempt) -> _Results:
    try:
        expected = stock()
    except (RuntimeError, ValueError) as error:
        if devices.is_out_of_memory(error):
            raise
        raise Declined("arguments that stock rejects") from error
    if not all(each.isfinite().all() for group in expected for each in group):
        raise Declined("values that are not finite would prove nothing in a trial")
    return expected


def _failure(name: str, label: str, candidate: _Attempt, expected: _Results) -> str | None:
    """Warns once for each operator. A candidate may give more outputs than stock does."""
    try:
        if all(all(map(_agrees, *pair)) for pair in zip(candidate(), expected, strict=True)):
            return None
        failure = "disagreed with PyTorch"
    except Exception as error:
        if devices.is_out_of_memory(error):
            raise
        failure = f"failed to build or run ({cause(error)[:200]})"
        if label == TRITON and not any(map(shutil.which, (os.environ.get("CC", "gcc"), "clang"))):
            failure += ". Triton needs a C compiler, such as gcc, and Python's headers"
    if name not in _warned:
        _warned.add(name)
        warnings.warn(f"voxboost is not using its {label} {name}: it {failure}", RuntimeWarning, stacklevel=2)
    return f"our kernel {failure}"


def _agrees(ours: torch.Tensor, theirs: torch.Tensor) -> bool:
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        return False
    if not ours.is_floating_point():
        return bool((ours != theirs).sum() <= _UNEQUAL_INTEGERS * ours.numel())
    return is_near(ours, theirs, _TOLERANCES[autocast.dtype(ours.device.type) or ours.dtype])


def is_near(actual: torch.Tensor, expected: torch.Tensor, tolerance: float) -> bool:
    """By their relative L2 distance. A NaN is near nothing."""
    error, scale = (torch.linalg.vector_norm(each, dtype=torch.float32) for each in (actual - expected, expected))
    return bool(error <= tolerance * scale)


def _time(attempt: _Attempt) -> float:
    attempt()  # which makes its gradient, and lets cuDNN search
    return min(devices.seconds(attempt, attempt.device, _CALLS) for _ in range(_ROUNDS))
