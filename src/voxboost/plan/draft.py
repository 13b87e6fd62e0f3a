"""The launches of the plan that this thread is making, with what decides whether each runs and how it is reported."""

import contextlib
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from voxboost.core.recorder import Conversion
from voxboost.jit.routine import Routine
from voxboost.plan.buffers import Buffer
from voxboost.runtime.loop import ALWAYS, IF_CLEAR, IF_SET

_Result = TypeVar("_Result")


@dataclass(eq=False)
class Section:
    """A run of launches that reports show as one step."""

    label: str
    origin: int  # which of a run's origins it has
    fused: list[str] = field(default_factory=list)
    products: int = 0


class Context(NamedTuple):
    when: int = ALWAYS
    flag: Buffer | None = None
    overwritable: tuple[Buffer, Sequence[Buffer]] | None = None  # a result, and operands that it may replace
    section: Section | None = None
    method: str = ""
    conversion: Conversion | None = None


class Launch(NamedTuple):
    routine: Routine | None
    spec: Hashable
    tasks: int
    work: int
    scratch_floats: int
    arguments: dict[str, Any]  # numbers, buffers and None, or a list of the last two for a table of addresses
    context: Context

    def buffers(self) -> Iterator[Buffer]:
        for argument in (*self.arguments.values(), self.context.flag):
            for each in argument if isinstance(argument, list) else [argument]:
                if isinstance(each, Buffer):
                    yield each


class _Current(threading.local):
    launches: list[Launch] | None = None
    context = Context()


current = _Current()


def drafted(emit: Callable[[], _Result]) -> tuple[list[Launch], _Result]:
    """The launches that it adds, and what it gives."""
    before = current.launches, current.context
    try:
        current.launches, current.context = [], Context()
        return current.launches, emit()
    finally:
        current.launches, current.context = before


def add(
    routine: Routine | None, spec: Hashable, tasks: int, work: int, scratch: int, arguments: dict[str, Any]
) -> None:
    assert current.launches is not None
    if tasks:
        current.launches.append(Launch(routine, spec, tasks, work, scratch, arguments, current.context))


def note_fused(*names: str, products: int = 0) -> None:
    """Adds to what reports say of the section in hand."""
    if section := current.context.section:
        section.fused += [each for each in dict.fromkeys(names) if "identity" not in each and each not in section.fused]
        section.products += products


def stop() -> None:
    """A run that gets here raises `Stopped`."""
    add(None, None, 1, 0, 0, {})


@contextlib.contextmanager
def noting(**context: Any) -> Iterator[None]:
    """Sets fields of `Context` for the launches that are added meanwhile."""
    before, current.context = current.context, current.context._replace(**context)
    try:
        yield
    finally:
        current.context = before


def when(flag: Buffer | None) -> contextlib.AbstractContextManager[None]:
    """Each launch that is added meanwhile runs only if this int64 is not zero by then. None stands for always."""
    return _conditionally(IF_SET, flag)


def unless(flag: Buffer | None) -> contextlib.AbstractContextManager[None]:
    return _conditionally(IF_CLEAR, flag)


def _conditionally(when: int, flag: Buffer | None) -> contextlib.AbstractContextManager[None]:
    assert flag is None or current.context.when == ALWAYS, "a launch has one condition"
    return contextlib.nullcontext() if flag is None else noting(when=when, flag=flag)
