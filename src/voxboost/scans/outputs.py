"""Writes all that is made of one scan's labels."""

import contextlib
import pickle
from collections.abc import Iterator
from pathlib import Path

import numpy

from voxboost.core import files
from voxboost.scans import formats, previews, records, structures, tables
from voxboost.scans.cases import Case
from voxboost.scans.formats import names, nifti
from voxboost.scans.pipeline import Labelled
from voxboost.scans.recipes import NnunetExport
from voxboost.scans.results import Results
from voxboost.scans.scan import Grid
from voxboost.windows.probabilities import OnDisk

DESCRIPTIONS = ("volumes", "preview", "record", "masks", "for_itk")  # the outputs that follow from the labels


def check(case: Case) -> None:
    """For use before the work."""
    if case.labels.name.lower().endswith(names.DICOM_SEG):
        from voxboost.scans.formats.dicom import segmentation

        if not case.sources:
            raise ValueError("DICOM SEG must refer to DICOM files, but the scan was given in memory")
        segmentation.check_source(case.sources[0])


def write(results: Results, labelled: Labelled) -> list[str]:
    """Gives notes for the user."""
    scan, labels, record = labelled
    # The labels are made first, since that may fail, and take their place last.
    with results.writing("labels") as partial:
        notes = [*_write_labels(partial, results.case, labels, scan.grid, record), *_tilt_notes(results, scan.grid)]
        labelled = labelled._replace(record=record._replace(notes=[*record.notes, *notes]))
        for role in filter(results.wants, DESCRIPTIONS):
            with results.writing(role) as description:
                describe(description, role, results.case, labelled)
    return [*notes, *results.finish()]


def _is_sheared_anew(grid: Grid) -> bool:
    """Whether ITK would refuse it in NIfTI. Labels of a NIfTI scan get its header, and open wherever it does."""
    return bool(grid.tilt) and grid.header is None


def _tilt_notes(results: Results, grid: Grid) -> list[str]:
    """It also asks for the second file that a tilted scan needs."""
    case = results.case
    if not _is_sheared_anew(grid) or names.ending(case.labels) not in names.NIFTI:
        return []
    remedy = f"open {case.outputs['for_itk']}" if results.want_if_free("for_itk") else "write .nrrd"
    return [
        f"{case.title}: its slices are tilted by {grid.tilt:.2g}°, as by a gantry. NIfTI "
        f"holds that only in its sform, which nibabel reads and ITK refuses; for ITK or 3D Slicer, {remedy}"
    ]


def describe(path: Path, role: str, case: Case, labelled: Labelled) -> None:
    """Writes one of the `DESCRIPTIONS`."""
    scan, labels, record = labelled
    if role == "volumes":
        tables.write_volumes(path, record.structures)
    elif role == "preview":
        previews.write(path, case.name, scan, labels, record.structures)
    elif role == "record":
        records.write(path, record)
    elif role == "for_itk":
        formats.write_labels(path, labels, scan.grid)
    else:
        ending = names.any_ending(case.labels) or ".nii.gz"
        ending = ".nrrd" if ending in names.NIFTI and _is_sheared_anew(scan.grid) else ending
        for each in (each for each in record.structures if each.voxels):
            formats.write_labels(path / (each.file_name + ending), (labels == each.label).view(numpy.uint8), scan.grid)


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


@contextlib.contextmanager
def probabilities_file(results: Results, grid: Grid, export: NnunetExport | None) -> Iterator[OnDisk]:
    """To stream them to. It becomes whichever outputs are wanted of it."""
    is_kept = results.wants("probabilities")
    with results.writing("probabilities") if is_kept else files.scratch_beside(results.case.labels) as partial:
        yield (file := OnDisk(partial, lambda shape: nifti.header_for(grid, shape, numpy.float32)))
        if results.wants("npz") and export:
            _write_for_nnunet(results, grid, file, export)


def _write_for_nnunet(results: Results, grid: Grid, probabilities: OnDisk, export: NnunetExport) -> None:
    properties, orientation = export.properties(grid)
    with results.writing("npz") as partial:
        probabilities.write_npz(partial, grid.turning(orientation))
    with results.writing("pkl") as partial:
        partial.write_bytes(pickle.dumps(properties))
