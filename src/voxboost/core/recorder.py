"""Records one thread's steps: which reached a kernel, what they fused, and why the others went to PyTorch."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from voxboost.core import ledger


class Origin(NamedTuple):
    """Where in the model a step comes from."""

    layer: str = ""
    file: str = ""
    line: int = 0


class Conversion(NamedTuple):
    to: str
    bytes: int


@dataclass(eq=False)
class PlanSummary:
    """Of one run."""

    launches: int
    arena_bytes: int


@dataclass
class Step:
    operator: str
    origin: Origin
    start: float
    seconds: float = 0.0
    kernels: list[tuple[str, float]] = field(default_factory=list)  # each launch's name and seconds
    method: str = ""
    fused: list[str] = field(default_factory=list)
    conversions: list[Conversion] = field(default_factory=list)
    fallback: str | None = None  # why PyTorch ran an operator that we have kernels for
    is_uncovered: bool = False  # we have no kernel for it
    products: int = 0  # of a convolution, counted as the direct method's; tests weigh a network's coverage by it

    plan: PlanSummary | None = None  # that its launches belong to

    def note_launch(self, name: str, seconds: float, method: str, conversion: Conversion | None) -> None:
        self.kernels.append((name, seconds))
        self.method = method or self.method
        self.conversions += [conversion] if conversion else []

    @property
    def runs_on(self) -> str:
        return "PyTorch, not covered" if self.is_uncovered else "PyTorch" if self.fallback else "voxboost"


@dataclass
class _Recorder:
    locate: Callable[[], Origin] | None  # of the code that is running now
    wait: Callable[[], None]  # for a GPU to finish
    keep: Callable[[Step], None]
    open: Step | None = None

    @contextlib.contextmanager
    def step(self, operator: str, origin: Origin) -> Iterator[Step]:
        self.open = step = Step(operator, origin, time.perf_counter())
        try:
            yield step
        finally:
            self.wait()
            step.seconds, self.open = time.perf_counter() - step.start, None
            self.keep(step)


class _Current(threading.local):
    def __init__(self) -> None:
        self.recorder = _Recorder(Origin, lambda: None, _count) if ledger.WANTS_TOTALS else None


def _count(step: Step) -> None:
    ledger.count(step.operator, step.runs_on, step.seconds)


_current = _Current()
_NOTHING = contextlib.nullcontext()
NOWHERE = Origin()


@contextlib.contextmanager
def recording(
    locate: Callable[[], Origin] | None = None, wait: Callable[[], None] = lambda: None
) -> Iterator[list[Step]]:
    """With `locate`, steps get their origins, and calls that we have no kernels for are steps too."""
    steps: list[Step] = []
    before, _current.recorder = _current.recorder, _Recorder(locate, wait, steps.append)
    try:
        yield steps
    finally:
        _current.recorder = before


def is_on() -> bool:
    return _current.recorder is not None


def wants_every_call() -> bool:
    return _current.recorder is not None and _current.recorder.locate is not None


def here() -> Origin:
    recorder = _current.recorder
    return recorder.locate() if recorder and recorder.locate else NOWHERE


def step(operator: str, origin: Origin | None = None) -> contextlib.AbstractContextManager[Any]:
    """Gives None if nothing records it. A step inside another counts as part of that one."""
    recorder = _current.recorder
    return recorder.step(operator, origin or here()) if recorder and not recorder.open else _NOTHING


def open_step() -> Step | None:
    return _current.recorder.open if _current.recorder else None


def note_fallback(reason: str) -> None:
    if step := open_step():
        step.fallback = reason


def conversion(channels_first: bool, size: int) -> Conversion:
    return Conversion("channels-first" if channels_first else "channels-last", size)


def note_conversion(channels_first: bool, size: int) -> None:
    if step := open_step():
        step.conversions.append(conversion(channels_first, size))
