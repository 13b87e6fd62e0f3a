"""A scan in memory, and its place in the world. Arrays are [..., k, j, i], as files store them."""

import math
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy
from nibabel import orientations

Turning = Callable[[numpy.ndarray], numpy.ndarray]  # a view, with the last three axes reordered and reflected

_DATA_FILE = re.compile(rb"^(?:data ?file:|ElementDataFile *=)(.+)", re.MULTILINE | re.IGNORECASE)


class Series(NamedTuple):
    """DICOM slices, in order."""

    files: tuple[Path, ...]

    def __str__(self) -> str:
        return str(self.files[0].parent if len(self.files) > 1 else self.files[0])


def start_of(path: Path) -> bytes:
    with open(path, "rb") as file:
        return file.read(256)


def is_dicom(path: Path) -> bool:
    return path.is_file() and not path.name.startswith(".") and start_of(path)[128:132] == b"DICM"


def detached_voxels(path: Path) -> Path | None:
    """The data file that a `.nhdr` or `.mhd` header names."""
    if path.suffix.lower() not in (".nhdr", ".mhd") or not os.access(path, os.R_OK) or not path.is_file():
        return None
    with open(path, "rb") as file:
        named = _DATA_FILE.search(file.read(1 << 20))
    return path.parent / os.fsdecode(named[1].strip()) if named else None


class BadScan(ValueError):
    def __init__(self, source: object, cause: str) -> None:
        super().__init__(f"{source}: {cause}")


def check_size(source: object, shape: Sequence[int], most_voxels: int, claim: str = "its header claims") -> None:
    if min(shape, default=0) < 1:
        raise BadScan(source, f"{claim} a size of {'×'.join(map(str, shape))}")
    if math.prod(map(int, shape)) > most_voxels:
        raise BadScan(source, f"{claim} {'×'.join(map(str, shape))} voxels, over the limit of {most_voxels:,}")


class Grid(NamedTuple):
    size: tuple[int, ...]  # along i, j and k
    spacing: tuple[float, ...]  # in millimetres
    affine: numpy.ndarray  # from (i, j, k) to millimetres towards the right, anterior and superior
    is_oriented: bool = True  # False if the file does not say which way is which
    header: Any = None  # NIfTI's, to copy

    @property
    def orientation(self) -> str:
        """The direction in which each of i, j and k grows, such as RAS."""
        return "".join(orientations.aff2axcodes(self.affine))

    @property
    def voxel_millilitres(self) -> float:
        return abs(float(numpy.linalg.det(self.affine))) / 1000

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
        return Grid(tuple(self.size[i] for i in order), tuple(self.spacing[i] for i in order), affine, self.is_oriented)

    def matches(self, other: "Grid") -> bool:
        """Whether the two have the same voxels, to a tenth of one, in whatever order."""
        other = other.turned(self.orientation)
        corners = numpy.vstack([numpy.diag(self.size), numpy.ones(3)])
        drift = numpy.abs((self.affine - other.affine) @ numpy.hstack([corners, [[0], [0], [0], [1]]])).max()
        return other.size == self.size and bool(drift < min(self.spacing) / 10)


class Scan(NamedTuple):
    voxels: numpy.ndarray  # float32 [channels, k, j, i]
    grid: Grid
