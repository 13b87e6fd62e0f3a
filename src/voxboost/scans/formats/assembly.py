"""The checks that every scan gets once its voxels are read, and the joining of its channels."""

from collections.abc import Callable, Iterable, Sequence

import numpy

from voxboost.scans.formats import calibrations, nifti, tiff_metadata, voxel_sizes
from voxboost.scans.scan import BadScan, Grid, Scan, by, is_invertible

# From a grid as its file states it, to the grid that a model's own tools would see, with notes for the user.
# It may take a picture's channels as slices, or the reverse, and raises ValueError for a scan that they cannot take.
Reading = Callable[[Grid], tuple[Grid, Sequence[str]]]

_ROUNDING = 1e-3  # voxels by which float32 headers of one grid may differ
_NOT_SLICES = {"T": "time points", "C": "channels", "S": "colours"}


def as_stated(grid: Grid) -> tuple[Grid, Sequence[str]]:
    return grid, nifti.disagreements(grid)


def checked_grid(
    source: object, grid: Grid, reading: Reading, voxel_size: Sequence[float] | None
) -> tuple[Grid, list[str]]:
    """As the model's tools see it, with notes for the user."""
    notes = []
    if not is_invertible(grid.affine):
        grid = voxel_sizes.without_invalid(source, grid, is_given=voxel_size is not None)
    if grid.header is not None and grid.has_voxel_size and not nifti.has_pixdim(grid.header):
        notes.append(f"its pixdim lacks a voxel size, so its sform's is used: {by(grid.spacing)} mm")
        grid = nifti.restated(grid)
    if voxel_size is not None:
        notes += voxel_sizes.conflicts(grid, voxel_size)
        grid = voxel_sizes.filled_in(grid, voxel_size)
    try:
        grid, remarks = reading(grid)
    except ValueError as error:
        raise BadScan(source, str(error)) from None
    return grid, [*notes, *voxel_sizes.lacks(grid), *_relabelling(grid), *remarks]


def checked(source: object, scan: Scan, reading: Reading, voxel_size: Sequence[float] | None) -> Scan:
    """As the model's tools see it, with notes that name the source. The voxels may be changed in place."""
    grid, remarks = checked_grid(source, scan.grid, reading, voxel_size)
    notes = [*scan.notes, *remarks]
    voxels = scan.voxels.reshape(-1, *grid.size[::-1])
    if grid.calibration:
        notes += calibrations.apply(grid.calibration, voxels)
        grid = grid._replace(calibration=None)
    if count := _zero_what_is_no_number(source, voxels):
        notes.append(f"{count:,} voxels are NaN or infinite, and were read as 0")
    return Scan(voxels, grid, tuple(f"{source}: {note}" for note in notes))


def _relabelling(grid: Grid) -> list[str]:
    axis = next(iter(grid.stored_axes), "")
    if grid.is_picture or axis not in _NOT_SLICES or set(grid.stored_axes) & set(tiff_metadata.DEPTHS):
        return []
    return [f"it calls its {grid.size[2]} images {_NOT_SLICES[axis]}, and they are taken as slices"]


def zero_non_finite(voxels: numpy.ndarray) -> int:
    """In place. Gives how many were NaN or infinite."""
    if numpy.isfinite([voxels.min(), voxels.max()]).all():
        return 0
    is_missing = ~numpy.isfinite(voxels)
    voxels[is_missing] = 0
    return int(numpy.count_nonzero(is_missing))


def _zero_what_is_no_number(source: object, voxels: numpy.ndarray) -> int:
    counts = list(map(zero_non_finite, voxels))
    if voxels[0].size in counts:
        raise BadScan(source, f"all {voxels[0].size:,} voxels are NaN or infinite")
    return sum(counts)


def joined(sources: Sequence[object], scans: Iterable[Scan]) -> Scan:
    """One scan with the channels of all, on the grid of the first."""
    first, *others = scans
    channels, notes = [first.voxels], list(first.notes)
    for source, other in zip(sources[1:], others, strict=True):
        grids = first.grid, other.grid
        if any(each.is_oriented for each in grids) or all(each.has_voxel_size for each in grids):
            offset, voxels = first.grid.offset_of(other.grid), other.grid.turning(first.grid.orientation)(other.voxels)
        else:  # only their sizes can be compared
            offset, voxels = 0 if first.grid.size == other.grid.size else numpy.inf, other.voxels
        if offset >= 1:
            raise BadScan(source, f"it is not on the same grid as {sources[0]}")
        if offset > _ROUNDING:
            notes.append(f"{source}: it lies {offset:.2g} of a voxel from {sources[0]}, and is taken to be on its grid")
        channels.append(voxels)
        notes += other.notes
    return Scan(numpy.concatenate(channels) if others else first.voxels, first.grid, tuple(notes))
