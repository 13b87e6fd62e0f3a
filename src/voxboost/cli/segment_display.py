"""What `voxboost segment` prints."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence

from rich import box, progress
from rich.console import Console
from rich.table import Column, Table

from voxboost.cli.printing import note, say
from voxboost.core.messages import printable
from voxboost.scans.batch import Outcome
from voxboost.scans.cases import Case

_SPEED_MEMORY = 3600  # seconds; a window may take minutes


@contextlib.contextmanager
def progress_bar(cases: Sequence[Case], is_shown: bool) -> Iterator[Callable[[Case, int, int], None]]:
    console, places = Console(stderr=True), {case.name: place for place, case in enumerate(cases)}
    with progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeRemainingColumn(),
        console=console,
        transient=True,
        redirect_stdout=sys.stdout.isatty(),
        speed_estimate_period=_SPEED_MEMORY,
        disable=not (is_shown and console.is_terminal),
    ) as bar:
        task = bar.add_task("reading", total=len(cases))

        def advance(case: Case, done: int, total: int) -> None:
            label = printable(f"{case.name} ({places[case.name] + 1} of {len(cases)})")
            bar.update(task, description=label, completed=places[case.name] + done / total)

        yield advance


def report(outcome: Outcome, with_table: bool) -> None:
    if outcome.error:
        return note(outcome.error)
    for text in outcome.notes:
        note(text)
    if with_table:
        table = Table(Column("label", justify="right"), "name", Column("mL", justify="right"), box=box.SIMPLE_HEAD)
        for label, name, _, millilitres in (row for row in outcome.volumes if row.voxels):
            table.add_row(str(label), printable(name), f"{millilitres:,.2f}")
        Console(markup=False, highlight=False, emoji=False).print(table)
    say(f"Wrote {outcome.case.labels}")
