"""The one check that DICOM frames form a volume: each must end up where its own header puts it."""

from collections.abc import Sequence
from typing import Any

import numpy

from voxboost.scans.formats.dicom.headers import Frame
from voxboost.scans.scan import LPS_TO_RAS, BadScan, Grid, by

_TOLERANCE = 0.1  # of the step between slices
_SAME_PLACE = 0.01  # of a pixel
_SAME_SPACING = 1e-3  # relative; headers round it
_CROSSING = 0.7  # the cosine below which two frames are different views, rather than one of them askew
_STACK_TO_LOCALISERS = 4  # a stack has over this many slices for each frame across it


def is_placed(frame: Frame) -> bool:
    return frame.position is not None and frame.cosines is not None


def main_stack(frames: Sequence[Frame]) -> list[Frame]:
    """Without the odd frame across the rest, which shows how they were planned. Empty for a three-plane survey."""
    if not all(map(is_placed, frames)):
        return list(frames)
    normals = numpy.array([frame.normal for frame in frames])
    _, directions = numpy.linalg.eigh(normals.T @ normals)
    commonest = normals[numpy.abs(normals @ directions[:, -1]).argmax()]
    stack = [frame for frame, normal in zip(frames, normals, strict=True) if abs(normal @ commonest) > _CROSSING]
    return stack if len(stack) > _STACK_TO_LOCALISERS * (len(frames) - len(stack)) else []


def in_order(frames: Sequence[Frame]) -> list[Frame]:
    """Of frames that are placed."""
    normal = frames[0].normal
    return sorted(frames, key=lambda frame: float(normal @ numpy.asarray(frame.position)))


def stacked(source: object, frames: Sequence[Frame]) -> tuple[list[Frame], Grid]:
    _check_complete(source, frames)
    frames = in_order(frames)
    positions = numpy.array([frame.position for frame in frames])
    _check_distinct(source, frames, positions)
    step = (positions[-1] - positions[0]) / (len(frames) - 1)
    tolerance = _TOLERANCE * abs(step @ frames[0].normal)
    stated = numpy.column_stack([*_pixel_steps(frames[0]), step])
    # Headers round their numbers, so square axes are tried first: only those fit every format.
    for axes in (_squared(stated), stated):
        if _worst_offset(frames, axes) <= tolerance:
            affine = numpy.eye(4)
            affine[:3] = numpy.column_stack([axes, positions[0]])
            spacing = tuple(numpy.linalg.norm(axes, axis=0).round(10).tolist())
            return frames, Grid((*frames[0].shape[::-1], len(frames)), spacing, LPS_TO_RAS @ affine, is_dicom=True)
    raise BadScan(source, _why_uneven(frames, positions, stated, tolerance))


def _check_complete(source: object, frames: Sequence[Frame]) -> None:
    if not frames:
        raise BadScan(source, "its slices lie in several planes, as a localiser's do")
    needs = {
        "position": "position (ImagePositionPatient)",
        "cosines": "orientation (ImageOrientationPatient)",
        "pixel_spacing": "pixel spacing (PixelSpacing)",
    }
    for field, need in needs.items():
        if lacking := next((frame for frame in frames if getattr(frame, field) is None), None):
            raise BadScan(source, f"the {need} is missing from {lacking.file.name}, or is invalid")
    if odd := next((frame for frame in frames if not (frame.slope and numpy.isfinite(frame.slope))), None):
        raise BadScan(source, f"the rescale slope of {odd.file.name} is {odd.slope:g}")
    if len(shapes := sorted({frame.shape for frame in frames})) > 1:
        raise BadScan(source, f"its slices differ in size: {' and '.join(map(by, shapes))} pixels")
    spacings = numpy.array([frame.pixel_spacing for frame in frames])
    if not numpy.allclose(spacings, spacings[0], rtol=_SAME_SPACING, atol=0):
        odd_one = spacings[numpy.abs(spacings - spacings[0]).max(1).argmax()]
        raise BadScan(source, f"its slices differ in pixel spacing: {by(spacings[0])} and {by(odd_one)} mm")
    if len(frames) < 2:
        raise BadScan(source, "it is not a 3D scan: it has one slice")


def _check_distinct(source: object, frames: Sequence[Frame], positions: numpy.ndarray) -> None:
    gaps = numpy.diff(positions @ frames[0].normal)
    repeats = numpy.flatnonzero(gaps < _SAME_PLACE * numpy.linalg.norm(_pixel_steps(frames[0]), axis=1).min())
    if not len(repeats):
        return
    pairs = [(frames[i].dimensions, frames[i + 1].dimensions) for i in repeats.tolist()]
    causes = [cause for cause in frames[0].dimensions if any(one[cause] != other[cause] for one, other in pairs)]
    places = len(frames) - len(repeats)
    raise BadScan(
        source,
        f"it holds several volumes ({'; '.join(causes) or 'echoes, phases or repeated slices'}), with {len(frames)} "
        f"slices at {places} positions: split it, as dcm2niix does, and pass one",
    )


def _pixel_steps(frame: Any) -> numpy.ndarray:
    """From one column to the next, and from one row to the next."""
    directions = frame.cosines.reshape(2, 3)
    return directions / numpy.linalg.norm(directions, axis=1, keepdims=True) * frame.pixel_spacing[::-1, None]


def _squared(axes: numpy.ndarray) -> numpy.ndarray:
    """Each axis without its lean towards those before it."""
    directions, lengths = numpy.linalg.qr(axes)
    return directions * numpy.diag(lengths)


def _worst_offset(frames: Sequence[Frame], axes: numpy.ndarray) -> float:
    """Millimetres between a corner of a frame on this grid, and where its header has it."""
    rows, columns = frames[0].shape
    corners = numpy.array([(0, 0), (columns - 1, 0), (0, rows - 1), (columns - 1, rows - 1)])
    first = frames[0].position + corners @ axes[:, :2].T
    offsets = [
        frame.position + corners @ _pixel_steps(frame) - first - k * axes[:, 2] for k, frame in enumerate(frames)
    ]
    return float(numpy.linalg.norm(offsets, axis=-1).max())


def _why_uneven(frames: Sequence[Frame], positions: numpy.ndarray, axes: numpy.ndarray, tolerance: float) -> str:
    expected = positions[0] + numpy.outer(range(len(frames)), axes[:, 2])
    askew = _worst_offset([frame._replace(position=at) for frame, at in zip(frames, expected, strict=True)], axes)
    if askew > tolerance / 2:
        return "its slices differ in orientation or pixel spacing"
    gaps = numpy.diff(positions @ frames[0].normal)
    if gaps.max() > 1.5 * gaps.min():
        apart = f"from {gaps.min():.3g} to {gaps.max():.3g} mm apart"
        return f"its slices are {apart}: some are missing, or the spacing is uneven"
    drift = numpy.linalg.norm(positions - expected, axis=1).max()
    return f"its slices are unevenly spaced: their positions drift up to {drift:.2g} mm from even steps in a line"
