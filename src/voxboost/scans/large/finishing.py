"""The last step: from finished arrays to the result and the files that describe it, all still in the journal."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from voxboost.blocks import tasks
from voxboost.blocks.boxes import Box
from voxboost.blocks.workers import Report
from voxboost.scans import records, tables
from voxboost.scans.cases import Case
from voxboost.scans.formats import names
from voxboost.scans.large import flat_output, ome_output
from voxboost.scans.large.measuring import Keeper
from voxboost.scans.records import Record


class Made(NamedTuple):
    result: Path
    descriptions: dict[str, Path]  # by their roles
    record: Record


def finish(
    keeper: Keeper, blocks: Sequence[Box], case: Case, label_names: Mapping[int, str], record: Record, report: Report
) -> Made:
    """The record has yet to get its measurements."""
    journal, arrays, scan = keeper
    journal.check_wanted()
    if journal.drop_damaged() or not all(map(keeper.has, blocks)):
        raise OSError("some of its finished blocks have gone from the disk: the same command makes them again")
    folder, measured = journal.folder, keeper.measured(blocks, label_names)
    notes = [*record.notes, *(f"{case.title}: {each}" for each in measured.notes())]
    confidence = measured.confidence and round(measured.confidence, 4)
    record = record._replace(structures=measured.structures, confidence=confidence, notes=notes)
    paths = {"volumes": folder / "volumes.csv", "preview": folder / "preview.png", "record": folder / "record.json"}
    with tasks.blaming(f"cannot write {case.labels}"):
        tables.write_volumes(paths["volumes"], record.structures)
        keeper.write_preview(paths["preview"], case.name, measured)
        records.write(paths["record"], record)
        if case.labels.name.lower().endswith(names.ZARR):
            arrays.clear_partial()
            ome_output.write(arrays, scan, case.name, record.structures)
            return Made(arrays.folder, paths, record)
        result = folder / f"result{case.labels.suffix.lower()}"
        flat_output.write(result, arrays, scan, max((each.label for each in record.structures), default=0), report)
        return Made(result, paths, record)
