"""Reads labels back, as we wrote them or as an editor has saved them since."""

import sys
from pathlib import Path

import numpy

from voxboost.scans import formats
from voxboost.scans.formats import names
from voxboost.scans.scan import LPS_TO_RAS, BadScan, Grid, Scan, by

_OFF_GRID = 0.1  # voxels
_LARGEST_EXACT = 1 << 24  # in float32, as which scans are read


def read(path: Path, reading: formats.Reading = formats.as_stated) -> Scan:
    """Its voxels are whole numbers."""
    scan = (
        _read_dicom(path) if path.name.lower().endswith(names.DICOM_SEG) else formats.read([path], sys.maxsize, reading)
    )
    if len(scan.voxels) > 1:
        raise BadScan(path, f"it now has {len(scan.voxels)} layers, so a voxel may have several labels")
    low, high = scan.voxels.min(), scan.voxels.max()
    labels = (
        scan.voxels.astype(numpy.uint8 if high < 256 else numpy.int32) if 0 <= low <= high <= _LARGEST_EXACT else None
    )
    if labels is None or not numpy.array_equal(labels, scan.voxels):
        raise BadScan(path, "it now has values that are no labels, such as fractions or negative numbers")
    return scan._replace(voxels=labels)


def on_grid(path: Path, grid: Grid, reading: formats.Reading) -> numpy.ndarray:
    """[k, j, i]. An editor may have turned them, or cropped them to what is labelled."""
    stored = read(path, reading)
    target = grid.orientation if grid.is_oriented else None
    labels, own = stored.grid.turning(target)(stored.voxels[0]), stored.grid.turned(target)
    if own.size == grid.size:
        return labels
    start = numpy.linalg.solve(grid.affine, own.affine[:, 3])[:3].round().astype(int)
    part = Grid(own.size, grid.spacing, numpy.c_[grid.affine[:, :3], grid.affine @ [*start, 1]], grid.is_oriented)
    if part.offset_of(own) > _OFF_GRID or min(start) < 0 or (start + own.size > grid.size).any():
        raise BadScan(path, f"it is no longer on its scan's grid: it has {by(own.size)} voxels, for {by(grid.size)}")
    whole = numpy.zeros(grid.size[::-1], labels.dtype)
    whole[tuple(slice(at, at + length) for at, length in zip(start[::-1], labels.shape, strict=True))] = labels
    return whole


def _read_dicom(path: Path) -> Scan:
    import highdicom

    try:
        file = highdicom.seg.segread(path)
        volume = file.get_volume(combine_segments=True)
        labels = numpy.zeros(1 + max(file.segment_numbers), numpy.float32)
        for segment in file.SegmentSequence:
            labels[segment.SegmentNumber] = int(segment.SegmentDescription.removeprefix("label "))
    except Exception as error:  # the library has many ways to refuse
        raise BadScan(path, f"its segments cannot be read back as labels ({error})") from None
    affine = LPS_TO_RAS @ volume.affine[:, [2, 1, 0, 3]]
    return Scan(labels[volume.array][None], Grid(volume.array.shape[::-1], tuple(volume.spacing[::-1]), affine))
