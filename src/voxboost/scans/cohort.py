"""All comparable results in a folder, and their table."""

import csv
import os
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy

from voxboost.scans import receipts, records, stored_labels, structures, tables
from voxboost.scans.cases import Case
from voxboost.scans.formats.names import ANY_LABELS, UNFINISHED, WRITABLE, ZARR
from voxboost.scans.receipts import Receipt
from voxboost.scans.records import Record
from voxboost.scans.structures import Structure


class Entry(NamedTuple):
    case: Case
    remeasured: Record | None = None  # if its own files no longer describe its labels

    def record(self) -> Record | None:
        """A result with a version 1 receipt has only its table."""
        if record := self.remeasured or records.read(self.case.outputs["record"]):
            return record
        found = tables.read_volumes(self.case.volumes)
        return None if found is None else Record(self.case.name, {}, found)


class Summary(NamedTuple):
    confidence: float | None
    doubts: Sequence[str]
    is_edited: bool

    @classmethod
    def of(cls, record: Record) -> "Summary":
        """The network's confidence says nothing of labels that somebody has edited."""
        return cls(None if record.edited else record.confidence, record.doubts, record.edited)


class Cohort:
    """It reads each record again when it is needed, and holds little more than the volumes."""

    def __init__(self, entries: Sequence[Entry]) -> None:
        self.entries: list[Entry] = []
        self.summaries: list[Summary] = []
        self.channels, known, measured, units = 1, dict[int, Structure](), [], Counter[structures.Unit]()
        for entry in entries:
            if record := entry.record():
                self.entries.append(entry)
                self.summaries.append(Summary.of(record))
                own = {each.label: each for each in record.structures}
                known = own | known if record.edited else known | own  # an editor's names are one scan's only
                rows = [(each.label, each.millilitres, each.voxels) for each in record.structures]
                measured.append(numpy.array(rows, float).reshape(-1, 3))
                if any(each.millilitres for each in record.structures):
                    units[structures.unit_for(record.structures)] += 1
                self.channels = max([self.channels, *(len(each.means) for each in record.structures)])
        self.structures = [known[label] for label in sorted(known)]
        has_size = numpy.array([not numpy.isnan(each).any() for each in measured], bool)
        in_voxels = 2 * has_size.sum() < len(has_size)
        self._unit = unit = max(units, key=units.__getitem__, default=structures.MILLILITRE)
        self.unit, self.sizes = "voxels" if in_voxels else unit.symbol, numpy.zeros((len(measured), len(known)))
        self.is_comparable = has_size | in_voxels  # or else its row is in voxels, among millilitres
        for row, table, in_millilitres in zip(self.sizes, measured, has_size & ~in_voxels, strict=True):
            places = numpy.searchsorted(sorted(known), table[:, 0])
            row[places] = table[:, 1] / unit.millilitres if in_millilitres else table[:, 2]

    def records(self) -> Iterator[tuple[Entry, Record]]:
        return ((entry, record) for entry in self.entries if (record := entry.record()))

    def write_table(self, path: Path) -> None:
        means = ["mean_intensity", *(f"mean_intensity_{channel}" for channel in range(1, self.channels))]
        with open(path, "w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(["case", *tables.HEADINGS, *means, "confidence", *tables.further_heading(self._unit)])
            for entry, record in self.records():
                own = {each.label: each for each in record.structures}
                confidence = tables.as_number(Summary.of(record).confidence)
                for known in self.structures:
                    each = own.get(known.label) or Structure(known.label, known.name, 0, 0.0)
                    values = [*map(tables.as_number, each.means), *[""] * (len(means) - len(each.means))]
                    values += [confidence, *tables.further_cell(each, self._unit)]
                    writer.writerow([tables.as_text(entry.case.name), *tables.row_of(each), *values])


def entries_in(
    folder: Path, settings: Collection[str], names: Mapping[int, str], done: Sequence[Case], failed: Sequence[Case]
) -> tuple[list[Entry], list[str]]:
    """These results, and those that earlier runs made there with such `settings`; and notes for the user."""
    cases, entries, notes = {case.name: case for case in done}, [], []
    failed = [case for case in failed if not _is_anothers_place(case)]
    taken, excluded = {case.beside("") for case in (*done, *failed)}, {case.name for case in failed}
    for path in sorted(_records_in(folder)):
        stem = path.with_name(path.name.removesuffix(records.ENDING))
        labels = _labels_of(stem) if stem not in taken else None
        record = records.read(path) if labels else None
        if labels and record and record.method.get("settings") in settings and record.case not in excluded:
            cases.setdefault(record.case, Case(record.case, [], labels))
    for name in sorted(cases):
        try:
            entries.append(_as_it_now_is(cases[name], names))
        except ValueError as error:
            notes.append(f"{error}. It is left out of the cohort's files.")
    return entries, notes


def _records_in(folder: Path) -> Iterator[Path]:
    for parent, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if not name.endswith((*ZARR, UNFINISHED))]  # of millions of files
        yield from (Path(parent, name) for name in files if name.endswith(records.ENDING))


def _as_it_now_is(case: Case, names: Mapping[int, str]) -> Entry:
    """Its record is out of date if its scan is not among this run's, or if somebody has edited the record too."""
    receipt, record = receipts.read(case), Entry(case).record()
    if not record:
        return Entry(case)
    is_current = receipt and (receipts.LARGE in receipt.outputs or _is_record_current(case, receipt))
    now = record if is_current else _remeasured(case, record)
    own_names = stored_labels.names_in(case.labels) if now.edited else None
    renamed = [each._replace(name=(own_names or names).get(each.label, each.name)) for each in now.structures]
    return Entry(case, None if (now := now._replace(structures=renamed)) == record else now)


def _is_record_current(case: Case, receipt: Receipt) -> bool:
    if not receipts.are_labels_described(case, receipt):
        return False
    path = case.outputs["record"]
    return not receipt.edit or (path.is_file() and receipts.mark("record", path) in receipt.outputs.get("record", []))


def _remeasured(case: Case, record: Record) -> Record:
    """Without its scan, so with no mean intensities."""
    stored, names = stored_labels.read(case.labels), {each.label: each.name for each in record.structures}
    found = structures.measure(stored.voxels[0], stored._replace(voxels=stored.voxels[:0]), names)
    if {each.label: each.voxels for each in found} == {each.label: each.voxels for each in record.structures}:
        return record
    if sized := next((each for each in record.structures if each.voxels), None):  # as the model's reader took it
        voxel = sized.millilitres and sized.millilitres / sized.voxels
        found = [each._replace(millilitres=voxel and voxel * each.voxels) for each in found]
    return record._replace(structures=found, edited=True, doubts=())


def _is_anothers_place(case: Case) -> bool:
    """Whether another scan of that name left its result there."""
    receipt = receipts.read(case)
    return receipt is not None and receipt.scan != receipts.scan_of(case)


def _labels_of(stem: Path) -> Path | None:
    """A run that was killed may have left a record without them. Of several formats, the latest counts."""
    cases = [Case("", [], stem.with_name(stem.name + ending)) for ending in ANY_LABELS]
    present = [case for case in cases if case.labels.exists()]
    vouched = [case for case in present if receipts.path_of(case).is_file()]
    latest = max(vouched, key=lambda case: receipts.path_of(case).stat().st_mtime_ns, default=None)
    return (
        latest.labels
        if latest
        else next((case.labels for case in present if case.labels.name.endswith(WRITABLE)), None)
    )
