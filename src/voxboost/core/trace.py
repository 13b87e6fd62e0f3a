"""Records which calls reached a kernel, and why the others did not."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from voxboost.core import timeline


class Record(NamedTuple):
    operator: str
    fallback: str | None = None  # the reason, if the stock operator ran


_recordings: dict[int, list[Record]] = {}


@contextmanager
def recording() -> Iterator[list[Record]]:
    """Collects the records of all threads."""
    records: list[Record] = []
    _recordings[id(records)] = records
    try:
        yield records
    finally:
        del _recordings[id(records)]


def note(operator: str, fallback: str | None = None) -> None:
    if fallback and (watcher := timeline.watched.timeline) and watcher.open:
        watcher.open.fallback = fallback
    if _recordings:
        for records in list(_recordings.values()):
            records.append(Record(operator, fallback))
