"""Scans that do not state their voxel size, and the size that the user gives for them."""

import math
from collections.abc import Sequence

import numpy

from voxboost.scans.formats import nifti, units
from voxboost.scans.scan import LPS_TO_RAS, BadScan, Grid, by

_TYPED = 5e-3  # by which a size that was typed with three digits may be off


def unplaced(size: Sequence[int], spacing: Sequence[float | None] = (None,) * 3) -> Grid:
    """The grid of a scan that has no place in the world, with what is known of its voxel size."""
    lengths = tuple(each or 1.0 for each in spacing)
    affine = LPS_TO_RAS @ numpy.diag([*lengths, 1])
    return Grid(tuple(size), lengths, affine, is_oriented=False, has_voxel_size=all(spacing))


def without_invalid(source: object, grid: Grid, is_given: bool) -> Grid:
    """For a grid whose affine has no inverse. Without an orientation, a given voxel size is all that it lacks."""
    if not is_given or grid.is_oriented:
        raise BadScan(source, "its header gives no valid voxel size")
    return unplaced(grid.size)


def _is_stand_in(grid: Grid, length: float) -> bool:
    return not grid.has_voxel_size and math.isclose(length, grid.unit, rel_tol=1e-6)


def lacks(grid: Grid) -> list[str]:
    """A note for the user. Nobody expects a voxel size of a picture, or a unit of nnU-Net's sidecar."""
    if grid.has_voxel_size or grid.is_picture or grid.bare_spacing:
        return []
    axes = [axis for axis, length in zip("xyz", grid.spacing, strict=True) if _is_stand_in(grid, length)] or "xyz"
    return [f"it states no voxel size along {', '.join(axes)}, so its volumes are in voxels only: see --voxel-size"]


def conflicts(grid: Grid, given: Sequence[float]) -> list[str]:
    """A note for the user, if the scan states another size."""
    if len(given) != 3 or not all(0 < each < math.inf for each in given):
        raise ValueError(f"a voxel size is three positive numbers of millimetres, not {list(given)}")
    pairs = zip(grid.spacing, given, strict=True)
    if all(_is_stand_in(grid, own) or math.isclose(own, other, rel_tol=_TYPED) for own, other in pairs):
        return []
    if grid.has_voxel_size:
        return [f"it states voxels of {by(grid.spacing)} mm, which are used and not the given {by(given)}"]
    part = "×".join("?" if _is_stand_in(grid, each) else f"{each:g}" for each in grid.spacing)
    return [f"it states only {part} mm of its voxel size, so the given {by(given)} is used in place of that"]


def filled_in(grid: Grid, given: Sequence[float]) -> Grid:
    if grid.has_voxel_size:
        return grid
    sizes, affine = tuple(map(float, given)), grid.affine.copy()
    affine[:3, :3] *= sizes / numpy.linalg.norm(affine[:3, :3], axis=0)
    names = {kind: name for kind, name in grid.unit_names.items() if units.millimetres_in(name)}
    grid = grid._replace(spacing=sizes, affine=affine, unit_names=names, has_voxel_size=True)
    return grid if grid.header is None else nifti.restated(grid)
