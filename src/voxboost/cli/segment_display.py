"""What `voxboost segment` prints."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator, Sequence

from rich import box, progress
from rich.console import Console
from rich.table import Column, Table

from voxboost.cli import segment_plan
from voxboost.cli.printing import note, say, tell
from voxboost.core.messages import duration, printable
from voxboost.scans import structures
from voxboost.scans.batch import Outcome
from voxboost.scans.cases import Case
from voxboost.scans.prediction import Stage
from voxboost.scans.records import Record
from voxboost.segmenter.method import Method
from voxboost.segmenter.runs import Watcher

_SPEED_MEMORY = 3600  # seconds; a window may take minutes
_BETWEEN_LINES = 10  # seconds


class _Meter:
    """A bar on a terminal, or else a line now and then."""

    def __init__(self, label: str, is_shown: bool, may_be_short: bool = False) -> None:
        console = Console(stderr=True)
        self._has_lines = is_shown and not console.is_terminal
        self._first: tuple[float, float] | None = None  # the time and the share done, once kernels are compiled
        self._last_line = time.monotonic() if may_be_short else -float("inf")
        self._bar = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.TaskProgressColumn(),
            progress.TimeRemainingColumn(),
            console=console,
            transient=True,
            redirect_stdout=sys.stdout.isatty(),
            speed_estimate_period=_SPEED_MEMORY,
            disable=not (is_shown and console.is_terminal),
        )
        self._task = self._bar.add_task(printable(label), total=1)

    def __enter__(self) -> "_Meter":
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.stop()

    def show(self, label: str, share: float, detail: str | None) -> None:
        """Without a `detail` it prints no line."""
        now = time.monotonic()
        self._bar.update(self._task, description=printable(label), completed=share)
        if not self._has_lines or not detail:
            return
        (since, before) = self._first = self._first or (now, share)
        if now - self._last_line >= _BETWEEN_LINES:
            left = f"; about {duration((now - since) / (share - before) * (1 - share))} left" if share > before else ""
            tell(f"{label}: {detail}{left}")
            self._last_line = now


class _Progress:
    """The plan for some scans, and then how far they are."""

    def __init__(self, cases: Sequence[Case], method: Method, meter: _Meter, is_shown: bool) -> None:
        self._places, self._method = {case.name: place for place, case in enumerate(cases)}, method
        self._meter, self._has_plan = meter, not is_shown

    def announce(self, case: Case, stages: Sequence[Stage]) -> None:
        if not self._has_plan:
            scans = len(self._places) - self._places[case.name]
            for line in segment_plan.lines(case.name, stages, scans, self._method.device.type, self._method.precision):
                tell(line)
        self._has_plan = True

    def advance(self, case: Case, done: int, total: int) -> None:
        place, count = self._places[case.name], len(self._places)
        detail = f"window {done} of {total}, {done / total:.0%}" if done else None
        self._meter.show(f"{case.name} ({place + 1} of {count})", (place + done / total) / count, detail)


class Display(Watcher):
    def __init__(self, shows_progress: bool) -> None:
        super().__init__(note)
        self._shows_progress = shows_progress

    def inform(self, text: str) -> None:
        note(text)

    @contextlib.contextmanager
    def working_on(self, own: Sequence[Case], method: Method) -> Iterator[None]:
        with _Meter("reading", self._shows_progress) as meter:
            self._progress = _Progress(own, method, meter, self._shows_progress)
            yield

    @contextlib.contextmanager
    def stage(self, subject: str, title: str) -> Iterator[Callable[[float], None]]:
        label = f"{subject}, {title}"
        with _Meter(label, self._shows_progress, may_be_short=True) as meter:
            yield lambda share: meter.show(label, share, f"{share:.0%}" if share < 1 else None)

    def announce(self, case: Case, stages: Sequence[Stage]) -> None:
        self._progress.announce(case, stages)

    def advance(self, case: Case, done: int, total: int) -> None:
        self._progress.advance(case, done, total)

    def report(self, outcome: Outcome, is_only: bool) -> None:
        super().report(outcome, is_only)
        if outcome.record:
            if is_only:
                _print_table(outcome.record)
            say(f"Wrote {outcome.case.labels}")


def _print_table(record: Record) -> None:
    has_size = all(each.millilitres is not None for each in record.structures)
    unit = structures.unit_for(record.structures)
    size = Column(unit.symbol if has_size else "voxels", justify="right")
    table = Table(Column("label", justify="right"), "name", size, box=box.SIMPLE_HEAD)
    for each in (each for each in record.structures if each.voxels):
        table.add_row(
            str(each.label),
            printable(each.name),
            _volume((each.millilitres or 0) / unit.millilitres) if has_size else f"{each.voxels:,}",
        )
    Console(markup=False, highlight=False, emoji=False).print(table)
    if record.confidence:
        say(f"Confidence {record.confidence:.3f}")


def _volume(value: float) -> str:
    return f"{value:,.2f}" if value >= 0.1 else f"{value:.3g}"
