"""A TIFF stack, of which only the strips or tiles that a box touches are decoded."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy
import tifffile
import zarr

from voxboost.blocks.raw_files import RawFile
from voxboost.scans.formats import calibrations, tiff, tiff_metadata
from voxboost.scans.scan import check_length
from voxboost.scans.stores.description import Description, Length, Selection

_LETTERS = {"Y": "y", "X": "x", "C": "c", "S": "c", "T": "t"}


class _Pages:
    """A stack that was written page by page, and that tifffile does not take for one array."""

    def __init__(self, pages: Sequence[Any]) -> None:
        self._pages = pages

    def __getitem__(self, index: tuple[Any, ...]) -> numpy.ndarray:
        if not isinstance(index[0], slice):
            return self._part(self._pages[index[0]], index[1:])
        return numpy.stack([self._part(page, index[1:]) for page in self._pages[index[0]]])

    def _part(self, page: Any, index: tuple[Any, ...]) -> Any:
        array: Any = zarr.open(page.aszarr(), mode="r")
        return array[index]


def _opened(path: Path) -> Any:
    """The file stays open for as long as the array is kept."""
    array = tiff.only_array(path, tifffile.TiffFile(path))
    if array.series is None:
        return _Pages(list(array.pages))
    return zarr.open(array.series.aszarr(level=0), mode="r")


def describe(path: Path, selection: Selection) -> Description:
    with tiff.opened(path) as file:
        array = tiff.only_array(path, file)
        tiff.check_voxels(path, array)
        sizes = {} if selection.axes else tiff.axis_sizes(path, file, array)
        depth, page, series = tiff_metadata.depth_axis(file, sizes), array.page, array.series
        letters = {**_LETTERS, depth or "Z": "z"}
        counts = [sizes.get(axis) == size for axis, size in zip(array.axes, array.shape, strict=True)]
        axes = [letters.get(axis, "?") if does else "_" for axis, does in zip(array.axes, counts, strict=True)]
        opener: Any = functools.partial(_opened, path)
        others, sides = tiff.other_members(path), {"Y": page.tilelength or page.rowsperstrip, "X": page.tilewidth}
        pairs = zip(array.axes, array.shape, strict=True)
        chunks: Any = [sides.get(axis, 1) or length for axis, length in pairs]
        if series is not None and series.dataoffset is not None and not others:
            check_length(path, series.nbytes, path.stat().st_size - series.dataoffset)
            dtype, chunks = page.dtype.newbyteorder(file.byteorder), None
            opener = functools.partial(RawFile, path, series.dataoffset, array.shape, dtype)
        millimetres = tiff_metadata.voxel_size(file)[::-1]
        return Description(
            opener,
            array.shape,
            page.dtype,
            "".join(axes) if sizes else None,
            [path, *others],
            [Length(float(f"{each * 1e3:.12g}"), "micrometer") if each else Length() for each in millimetres],
            chunks,
            notes=tiff.check_pages(path, file, array),
            tiff_axes=sizes,
            calibration=calibrations.of_tiff(file, page),
        )
