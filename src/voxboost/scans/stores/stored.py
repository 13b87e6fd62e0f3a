"""A scan that stays in its files."""

import functools
import importlib
import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy
import torch

from voxboost.blocks import boxes, tasks
from voxboost.blocks.boxes import Box
from voxboost.core.messages import counted
from voxboost.scans import formats, origins
from voxboost.scans.formats import assembly, calibrations, names, sidecars, voxel_sizes
from voxboost.scans.scan import BadScan, Calibration, Grid, by, check_size
from voxboost.scans.stores.description import Description, Length, Selection, are_axes
from voxboost.scans.stores.read_ahead import ReadAhead

MOST_VOXELS = 10**14
_LONGEST_SIDE = 1 << 26
_SMALLEST_CHUNK, _LARGEST_CHUNK = 64, 1 << 32  # bytes
_BELIEVABLE, _BEST_COMPRESSION = 1 << 31, 100_000  # beyond so many voxels, a file must hold a byte for this many
_MOST_COLOURS = 4
_MODULES = {names.ZARR: "ome_zarr", names.HDF5: "hdf5", names.MRC: "mrc", names.TIFF: "tiff"}


class _Part(NamedTuple):
    """One file's channels."""

    path: Path
    description: Description
    axes: str
    channels: Sequence[int]
    time: int

    @property
    def letters(self) -> str:
        return "".join(each for each in self.axes if each in "zyx")

    @property
    def size(self) -> tuple[int, ...]:
        return tuple(self.description.shape[self.axes.index(each)] for each in self.letters)

    @property
    def lengths(self) -> list[Length]:
        given = self.description.lengths
        return [given[self.axes.index(each)] for each in self.letters] if len(given) > 3 else list(given)

    def lies_on(self, other: "_Part") -> bool:
        """To within a voxel, as far as both say where they lie."""
        if (self.letters, self.size) != (other.letters, other.size):
            return False
        for count, own, theirs in zip(self.size, self.lengths, other.lengths, strict=True):
            if own.millimetres and theirs.millimetres:
                first = theirs.origin / theirs.size * theirs.millimetres / own.millimetres - own.origin / own.size
                if max(abs(first), abs(first + (count - 1) * (theirs.millimetres / own.millimetres - 1))) >= 1:
                    return False
        return True

    def reader(self) -> ReadAhead:
        chunks, voxel_bytes = self.description.chunks, self.description.dtype.itemsize * len(self.channels)
        sides = [chunks[self.axes.index(each)] if chunks else 1 for each in self.letters]
        return ReadAhead(functools.partial(self._read, self.description.open()), self.size, sides, voxel_bytes)

    def _read(self, array: Any, box: Box) -> numpy.ndarray:
        span = slice(min(self.channels), max(self.channels) + 1)
        places = {**dict(zip(self.letters, box, strict=True)), "c": span, "t": self.time, "_": 0}
        values = numpy.asarray(array[tuple(places[axis] for axis in self.axes)])
        kept = [axis for axis in self.axes if axis in "czyx"]
        values = numpy.moveaxis(values, kept.index("c"), 0) if "c" in kept else values[None]
        is_span = list(self.channels) == list(range(span.start, span.stop))
        return values if is_span else values[[each - span.start for each in self.channels]]


class Stored:
    """A `Volume` whose axes of space are in their stored order. Each process opens the files for itself."""

    def __init__(self, parts: Sequence[_Part], grid: Grid, calibration: Calibration | None, stamp: str) -> None:
        first = parts[0]
        self._parts, self._calibration, self._readers = parts, calibration, list[ReadAhead]()
        self.grid, self.stamp, self.letters, self.description = grid, stamp, first.letters, first.description
        self.shape = sum(len(each.channels) for each in parts), *first.size
        self.lengths = first.lengths
        if grid.has_voxel_size and not all(each.millimetres for each in first.lengths):  # the user gave it
            sizes = (float(f"{grid.spacing['xyz'.index(each)] * 1e3:.12g}") for each in self.letters)
            pairs = zip(sizes, first.lengths, strict=True)
            self.lengths = [Length(size, "micrometer", own.origin / (own.size or 1) * size) for size, own in pairs]
        shapes = [(each.axes, each.size, list(each.channels), each.time, each.description.name) for each in parts]
        self.layout = shapes, grid.spacing, self.lengths, first.description.ome_version  # all but its voxels

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_readers": []}

    @property
    def to_zyx(self) -> list[int]:
        return [self.letters.index(each) for each in "zyx"]

    def read(self, box: Box) -> torch.Tensor:
        return torch.from_numpy(self.read_counting(box)[0])

    def read_counting(self, box: Box) -> tuple[numpy.ndarray, int]:
        """With how many voxels were NaN or infinite, and are now 0."""
        voxels, first, count = numpy.empty((self.shape[0], *boxes.size_of(box)), numpy.float32), 0, 0
        for number, part in enumerate(self._parts):
            with (
                tasks.blaming(f"cannot read the voxels {boxes.shown(box)} of {part.path}"),
                numpy.errstate(over="ignore"),
            ):
                if number == len(self._readers):
                    self._readers.append(part.reader())
                own, first = voxels[first : first + len(part.channels)], first + len(part.channels)
                own[:] = self._readers[number].read(box)
            if self._calibration and part.description.calibration:
                calibrations.apply(part.description.calibration, own)
            if part.description.dtype.kind == "f":
                count += assembly.zero_non_finite(own)
        return voxels, count


def describe(path: Path, selection: Selection) -> Description:
    endings = names.store_endings(path) or names.TIFF
    if selection.dataset is not None and endings not in (names.ZARR, names.HDF5):
        raise BadScan(path, "--dataset is for Zarr and HDF5")
    module = importlib.import_module(f"voxboost.scans.stores.{_MODULES[endings]}")
    with formats.blaming(path):
        return module.describe(path, selection)


def opened(
    paths: Sequence[Path],
    selection: Selection,
    reading: formats.Reading,
    voxel_size: Sequence[float] | None,
    most_voxels: int | None,
) -> tuple[Stored, list[str]]:
    """One file, or one for each channel; and notes for the user. `most_voxels` is the user's own limit."""
    if len(paths) > 1 and selection.channels:
        raise BadScan(paths[0], "its channels are separate files, so --channels cannot pick among them")
    parts, notes, listings = list[_Part](), list[str](), []
    for path in paths:
        description = describe(path, selection)
        listings.append(_listing(description.files))
        _check_size(path, description, listings[-1][0], most_voxels)
        parts.append(_part(path, description, selection))
        notes += [f"{path}: {each}" for each in description.notes]
        if not parts[-1].lies_on(parts[0]):
            raise BadScan(path, f"it is not on the same grid as {paths[0]}")
    stated = _grid(parts[0])
    grid, remarks = assembly.checked_grid(paths[0], stated, reading, voxel_size)
    if grid.size != stated.size or grid.is_picture:
        raise BadScan(paths[0], "the model's reader would not take it as a stack of slices")
    if grid.calibration:
        remarks += calibrations.apply(grid.calibration, numpy.empty((0, 0)))
    beside = origins.describe([grid.sidecar] if grid.sidecar and grid.bare_spacing else [])
    stamp = origins.digest((listings, beside, tuple(selection), grid.spacing))
    scan = Stored(parts, grid._replace(calibration=None), grid.calibration, stamp)
    return scan, [*notes, *(f"{paths[0]}: {each}" for each in remarks)]


def _grid(part: _Part) -> Grid:
    order = [part.letters.index(each) for each in "xyz"]
    grid = voxel_sizes.unplaced([part.size[i] for i in order], [part.lengths[i].millimetres for i in order])
    axes = part.description.tiff_axes
    usual = {} if axes is None else dict(zip("ZYX", grid.size[::-1], strict=True))
    sidecar = sidecars.place_of(part.path if part.path.name else part.path.absolute())
    return grid._replace(stored_axes=axes or usual, sidecar=sidecar, calibration=part.description.calibration)


def _entries(path: Path, name: str = "") -> Iterator[tuple[str, int, int]]:
    if not path.is_dir():
        status = path.stat()
        yield name, status.st_size, status.st_mtime_ns
        return
    for each in sorted(os.listdir(path)):
        if not each.startswith(".") or each in names.ZARR_METADATA:  # other hidden files are a file manager's
            yield from _entries(path / each, f"{name}/{each}")


def _listing(paths: Sequence[Path]) -> tuple[int, str]:
    """Their bytes apart from Zarr's metadata, and their `mark`."""
    total, state = 0, ""
    for entry in (entry for path in paths for entry in _entries(path)):
        total += 0 if entry[0].endswith(names.ZARR_METADATA) else entry[1]
        state = origins.digest((state, entry))
    return total, state


def mark(path: Path) -> str:
    """It changes with any write to a file or below a folder. Reading a terabyte to compare it would take too long."""
    return _listing([path])[1]


def _check_size(path: Path, description: Description, held: int, most_voxels: int | None) -> None:
    shape, held = description.shape, held if description.stored_bytes is None else description.stored_bytes
    if description.dtype.kind not in "biuf":
        raise BadScan(path, f"its voxels are {description.dtype}, not real numbers")
    if len(shape) < 3:
        raise BadScan(path, f"it is not a volume: its size is {by(shape) or 'one value'}")
    check_size(path, shape, most_voxels or MOST_VOXELS)
    chunk_bytes = math.prod(description.chunks or ()) * description.dtype.itemsize
    is_dust = description.chunks and chunk_bytes < _SMALLEST_CHUNK and math.prod(shape) > _LONGEST_SIDE
    if max(shape) > _LONGEST_SIDE or chunk_bytes > _LARGEST_CHUNK or is_dust:
        raise BadScan(path, f"its header claims {by(shape)} voxels, in pieces of {chunk_bytes:,} bytes")
    if not most_voxels and math.prod(shape) > max(_BELIEVABLE, held * _BEST_COMPRESSION):
        advice = "If it really is almost blank, allow its size with --max-voxels"
        raise BadScan(path, f"its header claims {by(shape)} voxels, but it holds only {held:,} bytes. {advice}")


def _part(path: Path, description: Description, selection: Selection) -> _Part:
    axes = _axes(path, description, selection.axes)
    lengths = dict(zip(axes, description.shape, strict=True))
    times, channels = lengths.get("t", 1), lengths.get("c", 1)
    if (times > 1 and selection.time is None) or (selection.time or 0) >= times:
        raise BadScan(path, f"it has {counted(times, 'time point')}: pick one with --time, counting from 0")
    if max(selection.channels or [0]) >= channels:
        raise BadScan(path, f"it has {counted(channels, 'channel')}, and --channels counts from 0")
    return _Part(path, description, axes, selection.channels or range(channels), selection.time or 0)


def _axes(path: Path, description: Description, given: str | None) -> str:
    shape, stated = description.shape, description.axes
    if given:
        if len(given) != len(shape):
            raise BadScan(path, f"its size is {by(shape)}, so --axes needs {len(shape)} letters")
        return given
    if stated and are_axes(stated.replace("_", "")):
        return stated
    if stated and "?" in stated:
        raise BadScan(path, f"its axes are {stated}, of {by(shape)}: name them all with --axes")
    if stated:
        advice = "If one of the others is the depth, name them all with --axes"
        raise BadScan(path, f"it is not a 3D scan: its axes are {stated}, of {by(shape)}. {advice}")
    if set(shape[:-3]) <= {1} and shape[-1] > _MOST_COLOURS and not 1 < shape[-3] <= _MOST_COLOURS:
        return "_" * (len(shape) - 3) + "zyx"
    example = "tczyx"[-len(shape) :] + (f" or {'tzyxc'[-len(shape) :]}" if len(shape) > 3 else "")
    raise BadScan(path, f"its size is {by(shape)}, and it does not name its axes: pass --axes, such as {example}")
