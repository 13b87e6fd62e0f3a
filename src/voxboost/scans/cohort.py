"""The files that describe all results in a folder: one table, one page and the labels' names."""

import csv
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy

from voxboost.scans import receipts, records, tables
from voxboost.scans.cases import Case
from voxboost.scans.formats.names import WRITABLE
from voxboost.scans.records import Record
from voxboost.scans.structures import Structure

_LEAST_TO_COMPARE = 3  # scans
_DEVIATIONS_PER_MEDIAN = 1.4826  # in a normal distribution
_LEAST_SPREAD = 0.05  # of a structure's median volume, so that near-identical scans raise no alarm


class Entry(NamedTuple):
    name: str
    stem: Path  # of its files

    def file(self, ending: str) -> Path:
        return self.stem.with_name(self.stem.name + ending)

    def record(self) -> Record | None:
        """A result with a version 1 receipt has only its table."""
        if record := records.read(self.file(records.ENDING)):
            return record
        found = tables.read_volumes(self.file(".csv"))
        return None if found is None else Record(self.name, {}, found)


class Surprise(NamedTuple):
    """A scan's least usual structure."""

    deviations: float
    structure: Structure
    millilitres: float
    median: float


class Cohort:
    """It reads each record again when it is needed, and holds only the volumes."""

    def __init__(self, entries: Sequence[Entry]) -> None:
        self.entries: list[Entry] = []
        self.channels, known, volumes = 1, dict[int, Structure](), []
        for entry in entries:
            if record := entry.record():
                self.entries.append(entry)
                known |= {each.label: each for each in record.structures}
                volumes.append(
                    numpy.array([(each.label, each.millilitres) for each in record.structures]).reshape(-1, 2)
                )
                self.channels = max([self.channels, *(len(each.means) for each in record.structures)])
        self.structures = [known[label] for label in sorted(known)]
        self.volumes = numpy.zeros((len(volumes), len(known)))
        for row, own in zip(self.volumes, volumes, strict=True):
            row[numpy.searchsorted(sorted(known), own[:, 0])] = own[:, 1]

    def records(self) -> Iterator[tuple[Entry, Record]]:
        return ((entry, record) for entry in self.entries if (record := entry.record()))

    def surprises(self) -> Sequence[Surprise | None]:
        """By the median and its deviation, which the outliers themselves do not move."""
        if len(self.entries) < _LEAST_TO_COMPARE or not self.structures:
            return [None] * len(self.entries)
        medians = numpy.median(self.volumes, 0)
        distances = numpy.abs(self.volumes - medians)
        spreads = numpy.maximum(numpy.median(distances, 0) * _DEVIATIONS_PER_MEDIAN, medians * _LEAST_SPREAD)
        # Where most scans lack a structure, only the mean says what is usual.
        spreads = numpy.where(spreads > 0, spreads, distances.mean(0) + self.volumes.std(0))
        scores = distances / numpy.where(spreads > 0, spreads, 1)
        return [
            Surprise(scores[row, column], self.structures[column], self.volumes[row, column], medians[column])
            for row, column in enumerate(scores.argmax(1))
        ]

    def write_table(self, path: Path) -> None:
        means = ["mean_intensity", *(f"mean_intensity_{channel}" for channel in range(1, self.channels))]
        with open(path, "w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(["case", *tables.HEADINGS, *means])
            for entry, record in self.records():
                own = {each.label: each for each in record.structures}
                for known in self.structures:
                    each = own.get(known.label) or Structure(known.label, known.name, 0, 0.0)
                    values = [f"{mean:.6g}" for mean in each.means] + [""] * (len(means) - len(each.means))
                    writer.writerow([tables.as_text(entry.name), *tables.row_of(each), *values])


def entries_in(folder: Path, method: Mapping[str, Any], done: Sequence[Case], failed: Sequence[Case]) -> list[Entry]:
    """These results, and those that earlier runs made there in the same way."""
    found = {case.beside(""): Entry(case.name, case.beside("")) for case in done}
    failed = [case for case in failed if not _is_anothers_place(case)]
    excluded = {*found, *(case.beside("") for case in failed)}
    names = {case.name for case in (*done, *failed)}
    for path in folder.rglob(f"*{records.ENDING}"):
        stem = path.with_name(path.name.removesuffix(records.ENDING))
        record = records.read(path) if stem not in excluded and _has_labels(stem) else None
        if record and record.method.get("settings") == method["settings"] and record.case not in names:
            found[stem] = Entry(record.case, stem)
            names.add(record.case)
    return sorted(found.values())


def _is_anothers_place(case: Case) -> bool:
    """Whether another scan of that name left its result there."""
    receipt = receipts.read(case)
    return receipt is not None and receipt.scan != receipts.scan_of(case)


def _has_labels(stem: Path) -> bool:
    """A run that was killed may have left a record without them."""
    return any(stem.with_name(stem.name + ending).is_file() for ending in WRITABLE)
