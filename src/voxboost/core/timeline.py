"""Lets `explain` watch one thread: each step that runs, and what happens inside it."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from voxboost.core.geometry import is_channels_last


class Origin(NamedTuple):
    """Where in the model a step comes from."""

    layer: str = ""
    file: str = ""
    line: int = 0


class Conversion(NamedTuple):
    to: str
    bytes: int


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
    fallback: str | None = None
    is_stock: bool = False  # the model asked PyTorch for it directly
    is_refusal: bool = False  # nothing ran, and stock is next


@dataclass
class Timeline:
    locate: Callable[[], Origin]  # of the code that is running now
    wait: Callable[[], None] = lambda: None  # for a GPU to finish
    steps: list[Step] = field(default_factory=list)
    open: Step | None = None

    @contextmanager
    def step(self, operator: str, origin: Origin | None = None) -> Iterator[Step]:
        """A step inside another counts as part of it."""
        if self.open is not None:
            yield self.open
            return
        self.open = step = Step(operator, origin or self.locate(), time.perf_counter())
        try:
            yield step
        finally:
            self.wait()
            step.seconds, self.open = time.perf_counter() - step.start, None
            self.steps.append(step)

    def run_stock(self, name: str, origin: Origin | None, call: Callable[[], Any], first_argument: Any) -> Any:
        """Runs an operator that the model asked PyTorch for, and notices if it changes a volume's layout."""
        if self.open is not None:
            return call()
        with self.step(name, origin) as step:
            step.is_stock, result = True, call()
            given = first_argument if isinstance(first_argument, (list, tuple)) else [first_argument]
            if _is_volume(result) and (was_last := [is_channels_last(x) for x in given if _is_volume(x)]):
                if is_channels_last(result) and not any(was_last):
                    note_conversion(False, result.nbytes)
                elif result.is_contiguous() and any(was_last):
                    note_conversion(True, result.nbytes)
            return result


def _is_volume(x: Any) -> bool:
    """Of those whose two layouts differ."""
    is_batched = isinstance(x, torch.Tensor) and x.dim() == 5 and x.layout == torch.strided
    return is_batched and x.shape[1] > 1 and x.shape[2:].numel() > 1


class _Watched(threading.local):
    timeline: Timeline | None = None
    modes = 0  # torch function modes that only watch, and so need not see stock operators


watched = _Watched()


def open_step() -> Step | None:
    return watched.timeline.open if watched.timeline else None


def note_conversion(channels_first: bool, size: int) -> None:
    if step := open_step():
        step.conversions.append(Conversion("channels-first" if channels_first else "channels-last", size))


def note_fused(*layers: str) -> None:
    if step := open_step():
        step.fused += [layer for layer in layers if layer and layer != "identity" and layer not in step.fused]
