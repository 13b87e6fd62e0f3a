"""Writes the outputs that belong to a whole run. Like a scan's own, one that was edited is never replaced."""

import contextlib
import functools
import json
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from voxboost.core import files
from voxboost.scans import cohort, cohort_page, receipts, structures
from voxboost.scans.cases import COHORT, Case
from voxboost.scans.receipts import Receipt

_LABEL_TABLE, _ROLE = "labels.txt", "shared"
_REMEMBERED = 8  # versions of a file, since several runs may write to one folder at once


class Run(NamedTuple):
    output: Path
    is_one_file: bool
    method: Mapping[str, Any]
    own_settings: Collection[str]  # what the records of comparable results may give as their settings
    names: Mapping[int, str]
    documents: Mapping[str, Any]  # further JSON files, by their names
    overwrite: bool


class _Keep(Exception):
    """The file that is there stays."""


def write(
    run: Run, done: Sequence[Case], failed: Sequence[Case], failures: Sequence[str]
) -> tuple[list[Path], list[str]]:
    """Gives the cohort's files that are up to date, and notes for the user."""
    folder, writers = run.output.parent if run.is_one_file else run.output, dict[Path, Callable[[Path], object]]()
    if run.is_one_file:
        entries, notes = list(map(cohort.Entry, done)), list[str]()
    else:
        entries, notes = cohort.entries_in(folder, run.own_settings, run.names, done, failed)
    found = cohort.Cohort(entries)
    if found.entries:
        table = done[0].beside(f".{_LABEL_TABLE}") if run.is_one_file else folder / f"voxboost-{_LABEL_TABLE}"
        writers[table] = _writing(structures.itk_snap_table(found.structures))
        writers |= {folder / name: _writing(json.dumps(content, indent=2)) for name, content in run.documents.items()}
    page = folder / f"{COHORT}.html"
    if not run.is_one_file and ((found.entries and len(found.entries) + len(failures) > 1) or page.exists()):
        writers[page.with_suffix(".csv")] = found.write_table
        writers[page] = functools.partial(cohort_page.write, cohort=found, method=run.method, failures=failures)
    left = [path for path, writer in writers.items() if not _replace(path, writer, run.overwrite)]
    notes += [
        f"{path} was edited, or not written by voxboost, and is left as it is: move it to get a new one"
        for path in left
    ]
    return [path for path in writers if path.stem == COHORT and path not in left], notes


def _writing(text: str) -> Callable[[Path], object]:
    return lambda path: path.write_text(text, "utf-8", errors="backslashreplace")


def _replace(path: Path, writer: Callable[[Path], object], overwrite: bool) -> bool:
    """False if somebody else's file is in the way."""
    owner = Case("", [], path)
    ours = receipt.outputs.get(_ROLE, []) if (receipt := receipts.read(owner)) else []
    with contextlib.suppress(_Keep), files.replacing(path) as partial:
        writer(partial)
        new, old = receipts.mark(_ROLE, partial), receipts.mark(_ROLE, path) if os.path.exists(path) else None
        is_free = overwrite or old in (None, new, *ours)
        if new == old or not is_free:
            raise _Keep
        receipts.write(owner, Receipt("", {_ROLE: [*ours, new][-_REMEMBERED:]}))
    return is_free
