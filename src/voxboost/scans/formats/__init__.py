"""Reads scans, and writes labels on their grids. nibabel does NIfTI, and SimpleITK the rest."""

from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

import numpy

from voxboost.core import files
from voxboost.scans.formats import nifti
from voxboost.scans.scan import BadScan, Grid, Scan, Series, check_size

NIFTI = (".nii.gz", ".nii")
WRITTEN_AS = {
    ".nii.gz": ".nii.gz",
    ".nii": ".nii.gz",
    ".nrrd": ".nrrd",
    ".nhdr": ".nrrd",
    ".mha": ".mha",
    ".mhd": ".mha",
}
WRITABLE = (*NIFTI, ".nrrd", ".mha")
Source = Path | Series


def ending(path: Path) -> str | None:
    return next((each for each in WRITTEN_AS if path.name.lower().endswith(each)), None)


def _format(source: Source) -> ModuleType:
    """The module that reads and writes it. SimpleITK is slow to import, so NIfTI does without."""
    if isinstance(source, Path) and ending(source) in NIFTI:
        return nifti
    from voxboost.scans.formats import itk

    return itk


def read(sources: Sequence[Source], most_voxels: int) -> Scan:
    """One source, or one for each channel."""
    first, *others = (_read_one(source, most_voxels) for source in sources)
    for source, other in zip(sources[1:], others, strict=True):
        if not first.grid.matches(other.grid):
            raise BadScan(source, f"it is not on the same grid as {sources[0]}")
    turned = [other.grid.turning(first.grid.orientation)(other.voxels) for other in others]
    return first._replace(voxels=numpy.concatenate([first.voxels, *turned])) if others else first


def _read_one(source: Source, most_voxels: int) -> Scan:
    try:
        scan = _format(source).read(source, most_voxels)
    except (BadScan, ModuleNotFoundError):
        raise
    except MemoryError:
        raise BadScan(source, "it does not fit in memory") from None
    except Exception as error:  # each library has its own ways to say this
        detail = str(error).strip().splitlines() or [type(error).__name__]
        raise BadScan(source, f"it is cut short or damaged ({detail[-1].strip()[-160:]})") from None
    if not numpy.isfinite([scan.voxels.min(), scan.voxels.max()]).all():
        raise BadScan(source, f"{numpy.count_nonzero(~numpy.isfinite(scan.voxels)):,} voxels are NaN or infinite")
    if not (numpy.isfinite(scan.grid.affine).all() and abs(numpy.linalg.det(scan.grid.affine)) > 0):
        raise BadScan(source, "its header gives no valid voxel size")
    return scan


def read_grid(path: Path) -> Grid:
    return _format(path).read_grid(path)


def write_labels(path: Path, labels: numpy.ndarray, grid: Grid) -> None:
    with files.replacing(path) as partial:
        _format(path).write(partial, labels, grid)


__all__ = ["BadScan", "Grid", "Scan", "Series", "Source", "check_size", "ending", "read", "read_grid", "write_labels"]
