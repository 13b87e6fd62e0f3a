"""Writes all that is made of one scan's labels."""

import pickle
from pathlib import Path

import numpy

from voxboost.scans import formats, previews, records, structures, tables
from voxboost.scans.cases import Case
from voxboost.scans.formats import names
from voxboost.scans.recipes import NnunetExport
from voxboost.scans.results import Results
from voxboost.scans.scan import Grid, Scan
from voxboost.windows.probabilities import OnDisk


def check(case: Case) -> None:
    """For use before the work."""
    if case.labels.name.lower().endswith(names.DICOM_SEG):
        from voxboost.scans.formats.dicom import segmentation

        segmentation.check_source(case.sources[0])


def write(results: Results, scan: Scan, labels: numpy.ndarray, record: records.Record) -> list[str]:
    """Gives notes for the user."""
    # The labels are made first, since that may fail, and take their place last.
    with results.writing("labels") as partial:
        notes = _write_labels(partial, results.case, labels, scan.grid, record)
        _write_companions(results, scan, labels, record._replace(notes=[*record.notes, *notes]))
    return [*notes, *results.finish()]


def _write_companions(results: Results, scan: Scan, labels: numpy.ndarray, record: records.Record) -> None:
    case, found = results.case, record.structures
    with results.writing("volumes") as partial:
        tables.write_volumes(partial, found)
    with results.writing("preview") as partial:
        previews.write(partial, case.name, scan, labels, found)
    with results.writing("record") as partial:
        records.write(partial, record)
    if results.wants("masks"):
        with results.writing("masks") as folder:
            ending = names.ending(case.labels) or ".nii.gz"
            for each in (each for each in found if each.voxels):
                formats.write_labels(
                    folder / (each.file_name + ending), (labels == each.label).view(numpy.uint8), scan.grid
                )


def _write_labels(path: Path, case: Case, labels: numpy.ndarray, grid: Grid, record: records.Record) -> list[str]:
    if case.labels.name.lower().endswith(names.DICOM_SEG):
        from voxboost.scans.formats.dicom import segmentation

        return segmentation.write(path, labels, case.sources[0], record.structures, record.method["voxboost"])
    if case.labels.name.lower().endswith(names.SLICER):
        from voxboost.scans.formats import itk

        itk.write(path, labels, grid, structures.slicer_fields(record.structures, grid.size))
    else:
        formats.write_labels(path, labels, grid)
    return []


def write_for_nnunet(results: Results, grid: Grid, probabilities: OnDisk, export: NnunetExport) -> None:
    properties, orientation = export.properties(grid)
    with results.writing("npz") as partial:
        probabilities.write_npz(partial, grid.turning(orientation))
    with results.writing("pkl") as partial:
        partial.write_bytes(pickle.dumps(properties))
