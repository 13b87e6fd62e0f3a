"""Reads labels back, as we wrote them or as an editor has saved them since."""

import itertools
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
    if _has_ending(path, names.DICOM_SEG):
        raise BadScan(path, "it has been edited, and can be measured only with its scan")
    scan = formats.read([path], sys.maxsize, reading)
    if len(scan.voxels) > 1:
        raise BadScan(path, f"it now has {len(scan.voxels)} layers, so a voxel may have several labels")
    low, high = scan.voxels.min(), scan.voxels.max()
    if not 0 <= low <= high <= _LARGEST_EXACT or any((plane % 1).any() for plane in scan.voxels[0]):
        raise BadScan(path, "it now has values that are no labels, such as fractions or negative numbers")
    return scan._replace(voxels=scan.voxels.astype(numpy.uint8 if high < 256 else numpy.int32))


def on_grid(path: Path, grid: Grid, reading: formats.Reading, is_edited: bool) -> numpy.ndarray:
    """[k, j, i]. An editor may have turned them, or cropped them to what is labelled."""
    if _has_ending(path, names.DICOM_SEG):
        return _of_dicom(path, grid)
    stored = read(path, reading)
    is_placed = grid.is_oriented and stored.grid.is_oriented and not numpy.array_equal(stored.grid.affine, numpy.eye(4))
    if stored.grid.size == grid.size and not (is_edited and is_placed):
        return stored.voxels[0]
    target = grid.orientation if grid.is_oriented else None
    labels, own = stored.grid.turning(target)(stored.voxels[0]), stored.grid.turned(target)
    start = numpy.linalg.solve(grid.affine, own.affine[:, 3])[:3].round().astype(int)
    part = Grid(own.size, grid.spacing, numpy.c_[grid.affine[:, :3], grid.affine @ [*start, 1]], grid.is_oriented)
    if part.offset_of(own) > _OFF_GRID or min(start) < 0 or (start + own.size > grid.size).any():
        sizes = "its place or voxel size differs" if own.size == grid.size else f"{by(own.size)} for {by(grid.size)}"
        raise BadScan(path, f"it is no longer on its scan's grid ({sizes})")
    whole = numpy.zeros(grid.size[::-1], labels.dtype)
    whole[tuple(slice(at, at + length) for at, length in zip(start[::-1], labels.shape, strict=True))] = labels
    return whole


def names_in(path: Path) -> dict[int, str] | None:
    """Of a 3D Slicer segmentation, whose segments an editor may have added, renamed or renumbered."""
    if not _has_ending(path, names.SLICER):
        return None
    with open(path, encoding="utf-8", errors="replace") as file:
        header = itertools.takewhile(str.strip, file)
        fields = dict(line.rstrip("\n").split(":=", 1) for line in header if ":=" in line)
    segments = [key.removesuffix("LabelValue") for key in fields if key.endswith("_LabelValue")]
    return {int(fields[f"{each}LabelValue"]): fields.get(f"{each}Name", "") for each in segments} or None


def _has_ending(path: Path, ending: str) -> bool:
    return path.name.lower().endswith(ending)


def _of_dicom(path: Path, grid: Grid) -> numpy.ndarray:
    """Frame by frame, since a tilted series is no regular volume to highdicom."""
    import pydicom

    labels, to_voxels = numpy.zeros(grid.size[::-1], numpy.int32), numpy.linalg.inv(grid.affine) @ LPS_TO_RAS
    try:
        file = pydicom.dcmread(path)
        numbers = {
            each.SegmentNumber: int(each.SegmentDescription.removeprefix("label ")) for each in file.SegmentSequence
        }
        frames = file.pixel_array.reshape(-1, *labels.shape[1:])
        for frame, own in zip(frames, file.PerFrameFunctionalGroupsSequence, strict=True):
            groups = {each.keyword: each.value for each in (*file.SharedFunctionalGroupsSequence[0], *own)}
            place = to_voxels[:3] @ [*groups["PlanePositionSequence"][0].ImagePositionPatient, 1]
            if abs(place[:2]).max() > 0.5 or not 0 <= round(place[2]) < len(labels):
                raise ValueError("a frame is not on its scan's grid")
            segment = groups["SegmentIdentificationSequence"][0].ReferencedSegmentNumber
            labels[round(place[2])][frame > 0] = numbers[segment]
    except Exception as error:  # another program may have laid it out in any way
        raise BadScan(path, f"its segments cannot be read back as labels ({error})") from None
    return labels.astype(numpy.uint8) if labels.max() < 256 else labels
