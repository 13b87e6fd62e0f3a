"""Copies a finished result into one TIFF or MRC file. Neither is compressed, so that it can be filled in any order."""

import itertools
import math
import os
from collections.abc import Sequence
from pathlib import Path

import mrcfile
import numpy
import tifffile

from voxboost.blocks import boxes
from voxboost.blocks.workers import Report
from voxboost.scans.formats import names, tiff
from voxboost.scans.large.pyramid import Pyramid
from voxboost.scans.scan import Grid
from voxboost.scans.stores.stored import Stored

_COPIED_VOXELS = 1 << 25  # at once
_CLASSIC_TIFF_BYTES = 2**32 - 2**26
_KEPT_FIELDS = ("nxstart", "nystart", "nzstart", "mx", "my", "mz", "cella", "cellb", "mapc", "mapr", "maps", "origin")
_ANGSTROM = 1e-7  # millimetres


def is_mrc(result: Path) -> bool:
    return result.name.lower().endswith(names.MRC)


def check_holds(result: Path, channels: Sequence[int], largest_label: int) -> None:
    """For use before the work."""
    if is_mrc(result) and math.prod(channels) > 1:
        raise ValueError(f"the model gives {channels[0]} channels, and MRC holds one: pass --format zarr or tif")
    if is_mrc(result) and not channels and largest_label >= 2**16:
        raise ValueError(f"the labels go up to {largest_label}, which MRC cannot hold: pass --format zarr or tif")


def write(path: Path, pyramid: Pyramid, scan: Stored, largest_label: int, report: Report) -> None:
    """As z, y and x, except that MRC from MRC keeps its order."""
    dtype, source = pyramid.array(0).dtype, scan.description.mrc_header
    order = [0, 1, 2] if is_mrc(path) and source is not None else scan.to_zyx
    size = tuple(pyramid.size[axis] for axis in order)
    if not is_mrc(path):
        offset = _start_tiff(path, size, math.prod(pyramid.channels), scan.grid, dtype)
        _fill(path, offset, pyramid, order, dtype, report)
        return
    dtype = dtype if pyramid.channels else numpy.dtype(numpy.int8 if largest_label < 128 else numpy.uint16)
    with mrcfile.new_mmap(path, size, mrcfile.utils.mode_from_dtype(dtype), overwrite=True) as file:
        offset = file.header.nbytes
        for name in _KEPT_FIELDS if source is not None else ():
            file.header[name] = source[name]
        if source is None or scan.lengths[0].unit != "angstrom":
            file.header.mx, file.header.my, file.header.mz = scan.grid.size
            file.voxel_size = [each / _ANGSTROM * scan.grid.has_voxel_size for each in scan.grid.spacing]
    low, high, mean, deviation = _fill(path, offset, pyramid, order, dtype, report)
    with mrcfile.mmap(path, "r+") as file:
        file.header.dmin, file.header.dmax, file.header.dmean, file.header.rms = low, high, mean, deviation


def _start_tiff(path: Path, size: Sequence[int], channels: int, grid: Grid, dtype: numpy.dtype) -> int:
    """Gives the place of its voxels."""
    shape = (size[0], channels, *size[1:]) if channels > 1 else tuple(size)
    options = tiff.options_for(shape, dtype, grid)
    if math.prod(shape) * dtype.itemsize > _CLASSIC_TIFF_BYTES:
        options["truncate" if options["imagej"] else "bigtiff"] = True  # ImageJ's own way is one page's header for all
    place = tifffile.imwrite(path, shape=shape, dtype=dtype, returnoffset=True, **options)
    assert place
    return place[0]


def _fill(
    path: Path, offset: int, pyramid: Pyramid, order: Sequence[int], dtype: numpy.dtype, report: Report
) -> tuple[float, ...]:
    """As [slices, channels, rows, columns]. Gives the least, the most, the mean and the deviation."""
    array, channels, size = pyramid.array(0), math.prod(pyramid.channels), [pyramid.size[axis] for axis in order]
    (_, height, width), (depth, rows, columns) = size, (pyramid.chunks[axis] for axis in order)
    columns *= max(_COPIED_VOXELS // (depth * rows * columns * channels), 1)
    pieces = list(boxes.pieces(boxes.whole(size), (depth, rows, columns)))
    low, high, total, squares = math.inf, -math.inf, 0.0, 0.0
    with open(path, "rb+") as file:
        for number, box in enumerate(pieces, 1):
            stored = array[(..., *(box[order.index(axis)] for axis in range(3)))].astype(dtype, copy=False)
            values = stored.reshape(channels, *stored.shape[-3:]).transpose(0, *(1 + axis for axis in order))
            for channel, z in itertools.product(range(channels), range(values.shape[1])):
                plane, first_row = values[channel, z], ((box[0].start + z) * channels + channel) * height + box[1].start
                for row, line in enumerate([plane] if plane.shape[1] == width else plane, first_row):
                    file.seek(offset + (row * width + box[2].start) * dtype.itemsize)
                    file.write(line.tobytes())
                wide = plane.astype(numpy.float64).ravel()
                total, squares = total + wide.sum(), squares + numpy.square(wide).sum()
            low, high = min(low, float(values.min())), max(high, float(values.max()))
            report(number / len(pieces))
        file.flush()
        os.fsync(file.fileno())
    mean = total / (count := channels * math.prod(pyramid.size))
    return low, high, mean, max(squares / count - mean**2, 0) ** 0.5
