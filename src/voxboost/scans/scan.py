"""A scan in memory, and its place in the world. Arrays are [..., k, j, i], as files store them."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy
from nibabel import orientations

Turning = Callable[[numpy.ndarray], numpy.ndarray]  # a view, with the last three axes reordered and reflected

LPS_TO_RAS = numpy.diag([-1.0, -1, 1, 1])  # DICOM and ITK count towards the left and the posterior

MOST_VOXELS = 2_000_000_000  # that are read whole, unless the user allows more
_RIGHT_ANGLE_COSINE = 1e-4  # ITK takes a NIfTI file's axes as square up to about this


class Series(NamedTuple):
    """The DICOM files of one scan."""

    files: tuple[Path, ...]

    def __str__(self) -> str:
        return str(self.files[0].parent if len(self.files) > 1 else self.files[0])


Source = Path | Series


class BadScan(ValueError):
    def __init__(self, source: object, cause: str) -> None:
        super().__init__(f"{source}: {cause}")


def by(numbers: Sequence[float]) -> str:
    return "×".join(f"{each:g}" if isinstance(each, float) else str(each) for each in numbers)


def check_size(source: object, shape: Sequence[int], most_voxels: int, claim: str = "its header claims") -> None:
    if min(shape, default=0) < 1:
        raise BadScan(source, f"{claim} a size of {by(shape)}")
    if math.prod(map(int, shape)) > most_voxels:
        raise BadScan(source, f"{claim} {by(shape)} voxels, over the limit of {most_voxels:,}")


def check_length(source: object, needed: int, held: int) -> None:
    """For use before memory is taken for the voxels."""
    if held < needed:
        raise BadScan(source, f"it is cut short: its header claims {needed:,} bytes of voxels, but it holds {held:,}")


class Calibration(NamedTuple):
    """From a file's stored values to its true ones."""

    function: object  # as the file names it
    polynomial: tuple[float, ...] = ()  # from the constant up; empty for a function of another kind
    shift: int = 0  # added first
    clips_at_zero: bool = False


class Grid(NamedTuple):
    size: tuple[int, ...]  # along i, j and k
    spacing: tuple[float, ...]  # in millimetres
    affine: numpy.ndarray  # from (i, j, k) to millimetres towards the right, anterior and superior
    is_oriented: bool = True  # False if the file does not say which way is which
    header: Any = None  # NIfTI's, to copy
    unit: float = 1.0  # millimetres in the unit that the file states its lengths in
    axis_codes: str | None = None  # another library's name for the orientation, which can differ near 45°
    is_dicom: bool = False
    unit_names: Mapping[str, str] = {}  # by ITK's name for the file's format, unless the unit is the millimetre
    has_voxel_size: bool = True  # False if the file does not state all of it, so that `spacing` is a stand-in
    is_picture: bool = False  # the file has two axes, and not a third of length 1
    stored_axes: Mapping[str, int] = {}  # the lengths of a TIFF file's axes, by tifffile's letters and in their order
    sidecar: Path | None = None  # where nnU-Net would look for the spacing of a TIFF file
    bare_spacing: tuple[float, ...] | None = None  # from there, along i, j and k, in a unit that nobody states
    calibration: Calibration | None = None  # yet to be applied, unless the model's own reader ignores it

    @property
    def orientation(self) -> str:
        """The direction in which each of i, j and k grows, such as RAS."""
        return self.axis_codes or "".join(orientations.aff2axcodes(self.affine))

    @property
    def voxel_millilitres(self) -> float:
        return abs(float(numpy.linalg.det(self.affine))) / 1000

    @property
    def tilt(self) -> float:
        """Degrees by which the axes are not square, as after a tilted gantry."""
        axes = self.affine[:3, :3] / numpy.linalg.norm(self.affine[:3, :3], axis=0)
        cosine = numpy.abs(axes.T @ axes - numpy.eye(3)).max()
        return math.degrees(math.asin(min(cosine, 1))) if cosine > _RIGHT_ANGLE_COSINE else 0.0

    def _transform(self, orientation: str | None) -> numpy.ndarray:
        target = orientation if orientation and self.is_oriented else self.orientation
        return orientations.ornt_transform(*map(orientations.axcodes2ornt, (self.orientation, target)))

    def turning(self, orientation: str | None) -> Turning:
        """Shows an array on this grid as a file in that orientation would store it."""
        transform = self._transform(orientation)
        return lambda array: orientations.apply_orientation(array.T, transform).T

    def turned(self, orientation: str | None) -> "Grid":
        transform = self._transform(orientation)
        order = numpy.argsort(transform[:, 0])
        affine = self.affine @ orientations.inv_ornt_aff(transform, self.size)
        size, spacing = tuple(self.size[i] for i in order), tuple(self.spacing[i] for i in order)
        return Grid(size, spacing, affine, self.is_oriented, has_voxel_size=self.has_voxel_size)

    def offset_of(self, other: "Grid") -> float:
        """How many voxels apart, at most, the two put the same voxel, in whatever order they store them."""
        other = other.turned(self.orientation)
        if other.size != self.size:
            return math.inf
        corners = numpy.array(list(itertools.product(*((0, length - 1) for length in self.size), [1]))).T
        return float(numpy.abs(numpy.linalg.solve(self.affine, other.affine @ corners) - corners).max())


def is_invertible(affine: numpy.ndarray) -> bool:
    return bool(numpy.isfinite(affine).all() and abs(numpy.linalg.det(affine)) > 0)


class Scan(NamedTuple):
    voxels: numpy.ndarray  # float32 [channels, k, j, i]
    grid: Grid
    notes: tuple[str, ...] = ()  # what the user should know about how it was read
    sources: Sequence[Source] = ()  # none if it was given in memory
