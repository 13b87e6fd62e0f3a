"""What `voxboost segment` prints."""

import argparse
import sys
import time
from collections.abc import Sequence

from rich import box, progress
from rich.console import Console
from rich.table import Column, Table

from voxboost.cli import segment_plan
from voxboost.cli.printing import note, say, tell
from voxboost.core.messages import duration, printable
from voxboost.scans.batch import Outcome
from voxboost.scans.cases import Case
from voxboost.scans.prediction import Stage

_SPEED_MEMORY = 3600  # seconds; a window may take minutes
_BETWEEN_LINES = 10  # seconds


class Progress:
    """The plan, and then a bar on a terminal, or else a line now and then."""

    def __init__(self, cases: Sequence[Case], options: argparse.Namespace, is_shown: bool) -> None:
        self._places, self._options = {case.name: place for place, case in enumerate(cases)}, options
        console = Console(stderr=True)
        self._has_plan, self._has_lines = not is_shown, is_shown and not console.is_terminal
        self._first: tuple[float, float] | None = None  # the time and the scans done, once kernels are compiled
        self._last_line = -float("inf")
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
        self._task = self._bar.add_task("reading", total=len(cases))

    def __enter__(self) -> "Progress":
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.stop()

    def announce(self, case: Case, stages: Sequence[Stage]) -> None:
        if not self._has_plan:
            scans = len(self._places) - self._places[case.name]
            for line in segment_plan.lines(case.name, stages, scans, self._options.device, self._options.precision):
                tell(line)
        self._has_plan = True

    def advance(self, case: Case, done: int, total: int) -> None:
        place, now = self._places[case.name], time.monotonic()
        label, scans = printable(f"{case.name} ({place + 1} of {len(self._places)})"), place + done / total
        self._bar.update(self._task, description=label, completed=scans)
        if self._has_lines and done and now - self._last_line >= _BETWEEN_LINES:
            left = ""
            if self._first and scans > self._first[1]:
                pace = (now - self._first[0]) / (scans - self._first[1])
                left = f"; about {duration(pace * (len(self._places) - scans))} left"
            tell(f"{label}: window {done} of {total}, {done / total:.0%}{left}")
            self._first, self._last_line = self._first or (now, scans), now


def report(outcome: Outcome, with_table: bool) -> None:
    if outcome.error:
        return note(outcome.error)
    for text in outcome.notes:
        note(text)
    if with_table:
        table = Table(Column("label", justify="right"), "name", Column("mL", justify="right"), box=box.SIMPLE_HEAD)
        for each in (each for each in outcome.volumes if each.voxels):
            table.add_row(str(each.label), printable(each.name), f"{each.millilitres:,.2f}")
        Console(markup=False, highlight=False, emoji=False).print(table)
    say(f"Wrote {outcome.case.labels}")
