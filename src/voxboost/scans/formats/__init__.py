"""Reads scans, and writes labels on their grids. A library does each format."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import ModuleType

import numpy

from voxboost.scans.formats import analyze_mgh, names, nifti
from voxboost.scans.scan import BadScan, Grid, Scan, Series, Source, is_invertible

# From a grid as its file states it, to the grid that a model's own tools would see, with notes for the user.
Reading = Callable[[Grid], tuple[Grid, Sequence[str]]]

_ROUNDING = 1e-3  # voxels by which float32 headers of one grid may differ


def _format(source: Source) -> ModuleType:
    """The module that reads and writes it. The other libraries are slow to import, so NIfTI does without."""
    if isinstance(source, Series):
        from voxboost.scans.formats import dicom

        return dicom
    if (ending := names.ending(source)) in names.NIFTI:
        return nifti
    if ending in (names.ANALYZE, *names.MGH):
        return analyze_mgh
    if ending in names.TIFF:
        from voxboost.scans.formats import tiff

        return tiff
    from voxboost.scans.formats import itk

    return itk


def as_stated(grid: Grid) -> tuple[Grid, Sequence[str]]:
    return grid, nifti.disagreements(grid)


def read(
    sources: Sequence[Source],
    most_voxels: int,
    reading: Reading = as_stated,
    voxel_size: Sequence[float] | None = None,
) -> Scan:
    """One source, or one for each channel. `voxel_size` is the user's, in millimetres along i, j and k."""
    first, *others = (_read_one(source, most_voxels, reading) for source in sources)
    channels, notes = [first.voxels], list(first.notes)
    for source, other in zip(sources[1:], others, strict=True):
        offset = first.grid.offset_of(other.grid)
        if offset >= 1:
            raise BadScan(source, f"it is not on the same grid as {sources[0]}")
        if offset > _ROUNDING:
            notes.append(f"{source}: it lies {offset:.2g} of a voxel from {sources[0]}, and is taken to be on its grid")
        channels.append(other.grid.turning(first.grid.orientation)(other.voxels))
        notes += other.notes
    return Scan(numpy.concatenate(channels) if others else first.voxels, first.grid, tuple(notes), tuple(sources))


@contextlib.contextmanager
def _blaming(source: Source) -> Iterator[None]:
    try:
        yield
    except (BadScan, ModuleNotFoundError):
        raise
    except MemoryError:
        raise BadScan(source, "it does not fit in memory") from None
    except (PermissionError, FileNotFoundError) as error:
        raise BadScan(source, f"cannot open {error.filename}: {error.strerror}") from None
    except Exception as error:  # each library has its own ways to say this
        detail = str(error).strip().splitlines() or [type(error).__name__]
        raise BadScan(source, f"it is cut short or damaged ({detail[-1].strip()[-160:]})") from None


def _read_one(source: Source, most_voxels: int, reading: Reading) -> Scan:
    with _blaming(source):
        scan = _format(source).read(source, most_voxels)
    if not is_invertible(scan.grid.affine):
        raise BadScan(source, "its header gives no valid voxel size")
    grid, remarks = reading(scan.grid)
    notes = [*scan.notes, *remarks]
    if count := _zero_what_is_no_number(source, scan.voxels):
        notes.append(f"{count:,} voxels are NaN or infinite, and were read as 0")
    return Scan(scan.voxels, grid, tuple(f"{source}: {note}" for note in notes))


def _zero_what_is_no_number(source: Source, voxels: numpy.ndarray) -> int:
    count = 0
    for channel in voxels:
        if not numpy.isfinite([channel.min(), channel.max()]).all():
            is_missing = ~numpy.isfinite(channel)
            if is_missing.all():
                raise BadScan(source, f"all {channel.size:,} voxels are NaN or infinite")
            channel[is_missing] = 0
            count += int(numpy.count_nonzero(is_missing))
    return count


def read_grid(source: Source) -> Grid:
    with _blaming(source):
        return _format(source).read_grid(source)


def write_labels(path: Path, labels: numpy.ndarray, grid: Grid) -> None:
    """In the format that the path's ending names."""
    _format(path).write(path, labels, grid)
