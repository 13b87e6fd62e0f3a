"""Where tasks run: in this process, or on a Dask cluster."""

import contextlib
import functools
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, ClassVar, Generic, Protocol, TypeVar

Task = TypeVar("Task")
Result = TypeVar("Result")
Value = TypeVar("Value")
Report = Callable[[float], None]  # the share of a task that is done. It raises if the task is no longer wanted.


class Resident(Generic[Value]):
    """Something costly, such as a model. A worker makes its own once, and keeps it until it needs another."""

    _kept: ClassVar[dict[str, Any]] = {}

    def __init__(self, value: Value | None, make: Callable[[], Value] | None = None, key: str = "") -> None:
        """Those with one `key` are alike."""
        self._value, self._make, self._key = value, make, key

    def __reduce__(self) -> tuple[Any, ...]:
        return Resident, (None, self._make, self._key)

    def get(self) -> Value:
        if self._value is not None:
            return self._value
        if self._key not in self._kept:
            assert self._make
            self._kept.clear()
            self._kept[self._key] = self._make()
        return self._kept[self._key]


class Workers(Protocol):
    is_cluster: bool

    def count(self) -> int: ...

    def memory(self) -> float:
        """The bytes that each may use."""

    def sharing(self, model: Value) -> contextlib.AbstractContextManager[Resident[Value]]:
        """Gives each a copy."""

    def run(
        self,
        function: Callable[[Task, Report], Result],
        tasks: Sequence[Task],
        progress: Callable[[int, float], None],
        name: Callable[[Task], str],
    ) -> Generator[tuple[int, Result | ChildProcessError], None, None]:
        """The results with their tasks' numbers, as they come. A task may run more than once.

        One that keeps killing its workers gives an error with its `name`. `progress` gets a task's number and report.
        """


class Here:
    is_cluster = False

    def count(self) -> int:
        return 1

    def memory(self) -> float:
        return float("inf")

    def sharing(self, model: Value) -> contextlib.AbstractContextManager[Resident[Value]]:
        return contextlib.nullcontext(Resident(model))

    def run(
        self,
        function: Callable[[Task, Report], Result],
        tasks: Sequence[Task],
        progress: Callable[[int, float], None],
        name: Callable[[Task], str],
    ) -> Generator[tuple[int, Result | ChildProcessError], None, None]:
        for number, task in enumerate(tasks):
            yield number, function(task, functools.partial(progress, number))


@contextlib.contextmanager
def connected(scheduler: Any, warn: Callable[[str], None]) -> Iterator[Workers]:
    """`scheduler` is None, a `dask.distributed.Client`, or the address or the file of a scheduler."""
    if scheduler is None:
        yield Here()
        return
    try:
        from voxboost.blocks import cluster
    except ModuleNotFoundError as error:
        raise ValueError(f"{error.name} is missing. Install voxboost with its [large] extra.") from None

    with cluster.client_of(scheduler) as client:
        yield cluster.Cluster(client, warn)


def as_completed(
    workers: Workers,
    function: Callable[[Task, Report], Result],
    tasks: Sequence[Task],
    weights: Sequence[float],
    progress: Report,
    name: Callable[[Task], str],
) -> Generator[tuple[int, Result | ChildProcessError], None, None]:
    """As `Workers.run`, but `progress` gets the share of all, in which each task counts by its weight."""
    shares, done, total = [0.0] * len(tasks), 0.0, sum(weights) or 1

    def advance(number: int, share: float) -> None:
        nonlocal done
        if share > shares[number]:
            done, shares[number] = done + (share - shares[number]) * weights[number], share
            progress(min(done / total, 1))

    with contextlib.closing(workers.run(function, tasks, advance, name)) as running:
        for number, made in running:
            advance(number, 1)
            yield number, made


def results(
    workers: Workers,
    function: Callable[[Task, Report], Result],
    tasks: Sequence[Task],
    weights: Sequence[float],
    progress: Report,
    name: Callable[[Task], str],
) -> list[Result]:
    """In the tasks' order. The first failure stops the rest."""
    made: dict[int, Result] = {}
    with contextlib.closing(as_completed(workers, function, tasks, weights, progress, name)) as running:
        for number, each in running:
            if isinstance(each, ChildProcessError):
                raise each
            made[number] = each
    return [made[number] for number in range(len(tasks))]


def result(workers: Workers, function: Callable[[Report], Result], progress: Report, name: str) -> Result:
    """Of a single task."""
    return results(workers, functools.partial(_alone, function), [None], [1], progress, lambda _: name)[0]


def _alone(function: Callable[[Report], Result], _: None, report: Report) -> Result:
    return function(report)
