"""A TIFF stack or picture in one file, or in the several that OME or Micro-Manager spread it over."""

import contextlib
import logging
import math
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy
import tifffile

from voxboost.scans.formats import calibrations, sidecars, tiff_metadata, voxel_sizes
from voxboost.scans.formats.tiff_metadata import DEPTHS
from voxboost.scans.scan import BadScan, Grid, Scan, by, check_size

_UNITS = {"mm": 1.0, "micron": 1e-3, "nm": 1e-6}  # by ImageJ's names
_FINEST_IN_MILLIMETRES = 0.1
# tifffile's warnings that it zeroed, dropped, misplaced or did not decode some voxels. Its others are about metadata.
_LOSSES = re.compile(
    r"missing|zeroed|incompletely written|contains no pages|invalid offset to first page|read_segments: expected"
    r"|OME series (failed to read|contains|expected|cannot handle)|generic series raised|ScanImage series raised"
    r"|ImageJ series (metadata invalid|of unknown order)|<imagej_metadata> raised|MMStack file name is invalid"
    r"|NDTiff.index not found|focal planes do not match|tiles are not stitched|_load_virtual_frames> raised"
    r"|failed to reshape|ignoring predictor|might need additional unpacking",
    re.IGNORECASE,
)


class Array(NamedTuple):
    axes: str  # by tifffile's letters
    shape: tuple[int, ...]
    page: Any  # one that is like all others
    load: Callable[[], numpy.ndarray]
    pages: Iterable[Any]  # None for each that is absent
    series: Any = None  # tifffile's, unless it takes each page for one


class _Complaints(logging.Handler):
    """tifffile only logs that a file is cut short, and gives the pages that are left."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.messages: list[str] = []
        self._thread = threading.get_ident()  # another may be reading another file

    def emit(self, record: logging.LogRecord) -> None:
        message = re.sub(r"^<tifffile.TiffFile .*?> ", "", record.getMessage())  # a file's name is no complaint
        if record.thread == self._thread and (record.levelno >= logging.ERROR or _LOSSES.search(message)):
            absent = re.search(r"OME series failed to read (.+?), raised", message)
            self.messages.append(f"cannot read its other file {absent[1]}" if absent else message.rpartition("> ")[2])


@contextlib.contextmanager
def opened(path: Path) -> Iterator[Any]:
    tifffile.logger().addHandler(complaints := _Complaints())
    try:
        with open(path, "rb") as raw:
            if (start := raw.read(2)) not in (b"II", b"MM", b"EP"):
                raise BadScan(path, "it is not a TIFF file" if start else "it is empty")
        with tifffile.TiffFile(path) as file:
            yield file
    except BadScan:
        if not complaints.messages:  # otherwise it is only a symptom
            raise
    finally:
        tifffile.logger().removeHandler(complaints)
    if complaints.messages:
        raise BadScan(path, f"it is cut short or damaged ({complaints.messages[0]})")


def only_array(path: Path, file: Any) -> Array:
    """The file's one image, without thumbnails."""
    found = [each for each in file.series if not each.keyframe.is_reduced] or file.series
    if len(found) == 1:
        (series,) = found
        is_one_block = series.kind in ("shaped", "imagej") and series.dataoffset is not None
        pages = () if is_one_block else series
        return Array(series.axes, series.shape, series.keyframe, series.asarray, pages, series)
    # A stack that was written page by page has a series for each page, or for each way that pages are stored.
    is_by_page = all(each.kind == "generic" or (each.kind == "shaped" and _is_one_page(each)) for each in found)
    if not is_by_page or len({(each.keyframe.shape, each.keyframe.axes, each.dtype) for each in found}) != 1:
        shapes = ", ".join(list(dict.fromkeys(by(each.shape) for each in found))[:3])
        raise BadScan(path, f"it holds {len(found)} separate images ({shapes}), and not one stack")
    pages, first = sorted((page for each in found for page in each.pages), key=lambda page: page.index), found[0]
    page = first.keyframe
    shape = len(pages), *page.shape
    return Array(f"I{page.axes}", shape, page, lambda: numpy.stack([each.asarray() for each in pages]), pages)


def check_pages(path: Path, file: Any, array: Array) -> list[str]:
    """Finds what tifffile fills with zeros, without its log, which may be turned off. Gives notes for the user."""
    pages = list(array.pages)
    if absent := sum(page is None for page in pages):
        raise BadScan(path, f"it is cut short: it lacks {absent} of its {len(pages)} images")
    for member in dict.fromkeys(page.parent for page in pages):
        if not tiff_metadata.belongs(member, file):
            raise BadScan(path, f"its other file {member.filename} is part of another scan, going by its UUID")
    empty = 0
    for page in pages:
        parts = list(zip(page.dataoffsets, page.databytecounts, strict=False))
        if len(parts) < (needed := math.prod(page.keyframe.chunked)) and not page.keyframe.is_contiguous:
            raise BadScan(path, f"it is cut short: an image has {len(parts)} of its {needed} tiles or strips")
        empty += sum(not all(part) for part in parts)
    # Some writers leave out blank tiles on purpose.
    notes = [f"{empty:,} of its tiles or strips were never written, and are read as blank"] if empty else []
    if described_in := tiff_metadata.metadata_file(file):
        notes.append(f"it may be only part of a scan: its pages are taken as slices, and {described_in} is not read")
    return notes


def other_members(path: Path) -> list[Path]:
    """The other files that its images lie in, as far as they can be read. Reading it will say what is wrong."""
    found: set[Path] = set()
    with contextlib.suppress(Exception), opened(path) as file:
        if file.is_ome or file.is_micromanager:
            members = {page.parent for series in file.series for page in series if page is not None} - {file}
            found = {Path(each.filehandle.path).resolve() for each in members if tiff_metadata.belongs(each, file)}
    return sorted(found - {path.resolve()}) if found else []


def _is_one_page(series: Any) -> bool:
    return bool(math.prod(series.shape) == math.prod(series.keyframe.shape))


def axis_sizes(path: Path, file: Any, array: Array) -> dict[str, int]:
    """Of the axes that count, in their stored order."""
    pairs = list(zip(array.axes, array.shape, strict=True))
    found = math.prod(size for axis, size in pairs if axis not in "YXS")
    if found < (stated := (file.imagej_metadata or {}).get("images", 1)):
        raise BadScan(path, f"it is cut short: it has {found} of its {stated} images")
    is_one_slice = len(pairs) == 3 and pairs[0][0] in DEPTHS
    pairs = [(axis, size) for axis, size in pairs if size > 1 or axis in "YX" or is_one_slice]
    if len(sizes := dict(pairs)) < len(pairs):
        raise BadScan(
            path,
            f"its size is {by(array.shape)}, and it does not say which axis is the slices and which the channels: "
            "save it with its axes, such as ZCYX, or as one file for each channel, or pass --axes",
        )
    return sizes


def _layout(path: Path, file: Any) -> tuple[Array, Grid, list[int]]:
    """With the order of `Grid.stored_axes` that gives [channels, k, j, i]."""
    array = only_array(path, file)
    sizes = axis_sizes(path, file, array)
    depth = tiff_metadata.depth_axis(file, sizes)
    channels = [axis for axis in sizes if axis not in ("Y", "X", depth)]
    if channels not in ([], ["C"], ["S"]) or not {"Y", "X"} <= sizes.keys():
        advice = ": save each time point on its own, or relabel the frames as slices" * ("T" in sizes)
        raise BadScan(path, f"it is not a 3D scan: its axes are {array.axes}, of {by(array.shape)}{advice}")
    size = sizes["X"], sizes["Y"], sizes[depth] if depth else 1
    grid = voxel_sizes.unplaced(size, tiff_metadata.voxel_size(file))
    grid = grid._replace(is_picture=not depth, stored_axes=sizes, sidecar=sidecars.place_of(path))
    grid = grid._replace(calibration=calibrations.of_tiff(file, array.page))
    return array, grid, [list(sizes).index(axis) for axis in (*channels, depth, "Y", "X") if axis]


def is_picture(path: Path) -> bool:
    """Whether it certainly is no stack."""
    with contextlib.suppress(Exception):
        return read_grid(path).is_picture
    return False


def read_grid(path: Path) -> Grid:
    with opened(path) as file:
        return _layout(path, file)[1]


def check_voxels(path: Path, array: Array) -> None:
    if array.page.dtype is None or array.page.dtype.kind not in "biuf":
        raise BadScan(path, f"its voxels are {array.page.dtype or 'of an unknown type'}, not real numbers")
    if (compression := array.page.compression) not in tifffile.TIFF.DECOMPRESSORS:
        name = getattr(compression, "name", compression)
        raise BadScan(path, f"tifffile and imagecodecs cannot unpack its compression, {name}")


def read(path: Path, most_voxels: int) -> Scan:
    with opened(path) as file:
        array, grid, order = _layout(path, file)
        check_size(path, array.shape, most_voxels)
        check_voxels(path, array)
        notes = check_pages(path, file, array)
        with numpy.errstate(over="ignore"):
            stored = array.load().reshape(list(grid.stored_axes.values()))
            voxels = stored.transpose(order).astype(numpy.float32, order="C")
    return Scan(voxels.reshape(-1, *grid.size[::-1]), grid, tuple(notes))


def _lengths(grid: Grid) -> tuple[tuple[float, ...] | None, str | None]:
    """The voxel size to write, and its unit. A sidecar's numbers are kept unless the scan states others."""
    if not grid.has_voxel_size:
        return grid.bare_spacing, None
    for name, unit in _UNITS.items():
        if grid.bare_spacing and numpy.allclose(numpy.multiply(grid.bare_spacing, unit), grid.spacing, 1e-3, 0):
            return grid.bare_spacing, name
    name = "mm" if min(grid.spacing) >= _FINEST_IN_MILLIMETRES else "micron"
    return tuple(float(f"{each / _UNITS[name]:.12g}") for each in grid.spacing), name


def options_for(shape: Sequence[int], dtype: numpy.dtype, grid: Grid) -> dict[str, Any]:
    """For tifffile to write YX, ZYX or ZCYX as ImageJ does where it can, with the voxel size but no orientation."""
    lengths, unit = _lengths(grid)
    described = {"axes": ("YX", "ZYX", "ZCYX")[len(shape) - 2], "spacing": lengths and lengths[2], "unit": unit}
    # ImageJ's format has no wider integers, and loses the first or last axis of a stack if its length is 1.
    is_for_imagej = (dtype.itemsize <= 2 or dtype.kind == "f") and shape[-1] > 1 and (len(shape) == 2 or shape[0] > 1)
    return {
        "imagej": is_for_imagej,
        "ome": False,
        "photometric": "minisblack",
        "resolution": lengths and (1 / lengths[0], 1 / lengths[1]),
        "resolutionunit": "none",
        "metadata": {name: value for name, value in described.items() if value},
    }


def write(path: Path, labels: numpy.ndarray, grid: Grid) -> None:
    values = labels.astype(numpy.min_scalar_type(int(labels.max())), copy=False)
    values = values[0] if grid.is_picture else values
    tifffile.imwrite(path, values, compression="zlib", **options_for(values.shape, values.dtype, grid))
