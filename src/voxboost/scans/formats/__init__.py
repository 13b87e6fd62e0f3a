"""Reads scans, and writes labels on their grids. A library does each format."""

import contextlib
import errno
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from types import ModuleType

import numpy

from voxboost.scans.formats import analyze_mgh, assembly, names, nifti, sidecars, text_headers
from voxboost.scans.formats.assembly import Reading, as_stated
from voxboost.scans.scan import BadScan, Grid, Scan, Series, Source

__all__ = ["Reading", "as_stated", "blaming", "companions_of", "members_among", "read", "read_grid", "write_labels"]


def _format(source: Source) -> ModuleType:
    """The module that reads and writes it. The other libraries are slow to import, so NIfTI does without."""
    if isinstance(source, Series):
        from voxboost.scans.formats import dicom

        return dicom
    if (ending := names.any_ending(source)) in names.NIFTI:
        return nifti
    if ending in (names.ANALYZE, *names.MGH):
        return analyze_mgh
    if ending in names.TIFF:
        from voxboost.scans.formats import tiff

        return tiff
    if ending in names.PICTURES:
        from voxboost.scans.formats import pictures

        return pictures
    from voxboost.scans.formats import itk

    return itk


def read(
    sources: Sequence[Source],
    most_voxels: int,
    reading: Reading = as_stated,
    voxel_size: Sequence[float] | None = None,
) -> Scan:
    """One source, or one for each channel. `voxel_size` is the user's, in millimetres along i, j and k.

    It counts only for a file that lacks a size. One that states another gets a note.
    """
    scans = (assembly.checked(each, _read_one(each, most_voxels), reading, voxel_size) for each in sources)
    return assembly.joined(sources, scans)._replace(sources=tuple(sources))


def companions_of(paths: Iterable[Path]) -> list[Path]:
    """The other files that these scans are read from: detached voxels, other TIFF files, and then sidecars."""
    paths = list(paths)
    return [*text_headers.data_files_among(paths), *members_among(paths), *sidecars.among(paths)]


def members_among(paths: Iterable[Path]) -> list[Path]:
    """The real paths of the other files of any TIFF stacks among these that are spread over several."""
    stacks = [path for path in paths if names.ending(path) in names.TIFF and os.path.isfile(path)]
    return [member for path in stacks for member in _format(path).other_members(path)]


@contextlib.contextmanager
def blaming(source: Source) -> Iterator[None]:
    try:
        yield
    except (BadScan, ModuleNotFoundError):
        raise
    except MemoryError:
        raise BadScan(source, "it does not fit in memory") from None
    except (PermissionError, FileNotFoundError) as error:
        raise BadScan(source, f"cannot open {error.filename}: {error.strerror}") from None
    except Exception as error:  # each library has its own ways to say this
        if isinstance(error, OSError) and error.errno == errno.ENOSPC:
            raise BadScan(source, "the temporary folder has no room to unpack it") from None
        detail = str(error).strip().splitlines() or [type(error).__name__]
        raise BadScan(source, f"it is cut short or damaged ({detail[-1].strip()[-160:]})") from None


def _read_one(source: Source, most_voxels: int) -> Scan:
    with blaming(source):
        return _format(source).read(source, most_voxels)


def read_grid(source: Source) -> Grid:
    with blaming(source):
        return _format(source).read_grid(source)


def write_labels(path: Path, labels: numpy.ndarray, grid: Grid) -> None:
    """In the format that the path's ending names."""
    _format(path).write(path, labels, grid)
