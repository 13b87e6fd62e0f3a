"""Where tasks run: in this process, or on a Dask cluster."""

import contextlib
import uuid
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, Generic, Protocol, TypeVar

Task = TypeVar("Task")
Result = TypeVar("Result")
Value = TypeVar("Value")
Report = Callable[[float], None]  # the share of a task that is done. It raises if the task is no longer wanted.


class Workers(Protocol):
    is_cluster: bool

    def count(self) -> int: ...

    def memory(self) -> float:
        """The bytes that each may use."""

    def run(
        self,
        function: Callable[[Task, Report], Result],
        tasks: Sequence[Task],
        progress: Callable[[int, float], None],
        name: Callable[[Task], str],
    ) -> Iterator[tuple[int, Result]]:
        """The results with their tasks' numbers, as they come. A task may run more than once.

        `progress` gets a task's number and its report. `name` is for the message if one is lost.
        """


class Here:
    is_cluster = False

    def count(self) -> int:
        return 1

    def memory(self) -> float:
        return float("inf")

    def run(
        self,
        function: Callable[[Task, Report], Result],
        tasks: Sequence[Task],
        progress: Callable[[int, float], None],
        name: Callable[[Task], str],
    ) -> Iterator[tuple[int, Result]]:
        for number, task in enumerate(tasks):
            yield number, function(task, lambda share, number=number: progress(number, share))  # type: ignore[misc]


@contextlib.contextmanager
def connected(scheduler: Any, warn: Callable[[str], None]) -> Iterator[Workers]:
    """`scheduler` is None, a `dask.distributed.Client`, or the address or the file of a scheduler."""
    if scheduler is None:
        yield Here()
        return
    from voxboost.blocks import cluster

    with cluster.client_of(scheduler) as client:
        yield cluster.Cluster(client, warn)


def results(
    workers: Workers,
    function: Callable[[Task, Report], Result],
    tasks: Sequence[Task],
    weights: Sequence[float],
    progress: Report,
    name: Callable[[Task], str],
) -> list[Result]:
    """In the tasks' order. `progress` gets the share of all, in which each task counts by its weight."""
    shares, done, total, made = [0.0] * len(tasks), 0.0, sum(weights) or 1, dict[int, Result]()

    def advance(number: int, share: float) -> None:
        nonlocal done
        if share > shares[number]:
            done, shares[number] = done + (share - shares[number]) * weights[number], share
            progress(min(done / total, 1))

    running: Any = workers.run(function, tasks, advance, name)
    with contextlib.closing(running):
        for number, made[number] in running:
            advance(number, 1)
    return [made[number] for number in range(len(tasks))]


def result(workers: Workers, function: Callable[[Report], Result], progress: Report, name: str) -> Result:
    """Of a single task."""
    return results(workers, _alone, [function], [1], progress, lambda _: name)[0]


def _alone(function: Callable[[Report], Result], report: Report) -> Result:
    return function(report)


class Resident(Generic[Value]):
    """Something costly, such as a model. A worker makes it once, and keeps it until it needs another."""

    _kept: ClassVar[dict[str, Any]] = {}

    def __init__(self, value: Value | None, make: Callable[[], Value] | None = None, key: str | None = None) -> None:
        """Without `make`, workers get a copy. Those with one `key` are alike."""
        self._value, self._make, self._key = value, make, key or uuid.uuid4().hex

    def __reduce__(self) -> tuple[Any, ...]:
        if not self._make:
            from voxboost.blocks import cluster

            self._make = cluster.copier(self._value)
        return Resident, (None, self._make, self._key)

    def get(self) -> Value:
        if self._value is not None:
            return self._value
        if self._key not in self._kept:
            assert self._make
            self._kept.clear()
            self._kept[self._key] = self._make()
        return self._kept[self._key]
