"""A TIFF stack in one file, with the voxel size that OME or ImageJ stated."""

import contextlib
import logging
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy
import tifffile

from voxboost.scans.formats import units
from voxboost.scans.scan import LPS_TO_RAS, BadScan, Grid, Scan, by, check_size

_DEPTHS = "ZQI"  # tifffile's letters for slices, and for pages of which nothing is said
_Length = tuple[float | None, str]


class _Complaints(logging.Handler):
    """tifffile only logs that a file is cut short, and gives the pages that are left."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.messages: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.ERROR or "missing" in record.getMessage():
            self.messages.append(record.getMessage().rpartition("> ")[2])


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    tifffile.logger().addHandler(complaints := _Complaints())
    try:
        with tifffile.TiffFile(path) as file:
            yield file
    except BadScan:
        if not complaints.messages:  # otherwise it is only a symptom
            raise
    finally:
        tifffile.logger().removeHandler(complaints)
    if complaints.messages:
        raise BadScan(path, f"it is cut short or damaged ({complaints.messages[0]})")


def is_picture(path: Path) -> bool:
    """Whether it certainly is no stack."""
    with contextlib.suppress(Exception), _opened(path) as file:
        found = len(file.pages) == 1 and set(file.series[0].axes) <= set("YXSC")
        return bool(found and not (file.imagej_metadata or {}).get("slices"))
    return False


def _lengths(file: Any) -> list[_Length]:
    """Along x, y and z."""
    if file.is_ome:
        pixels = ElementTree.fromstring(file.ome_metadata).findall(".//{*}Pixels")[0]
        return [
            (float(pixels.get(f"PhysicalSize{axis}", 0)), pixels.get(f"PhysicalSize{axis}Unit", "um")) for axis in "XYZ"
        ]
    described, page = file.imagej_metadata or {}, file.pages.first
    # Without ImageJ's unit, a resolution is usually a printer's.
    if (unit := described.get("unit", "pixel")) in ("pixel", "pixels"):
        return [(None, "mm")] * 3
    across, down = (1 / each if each else None for each in page.resolution)
    return [
        (across, unit),
        (down, described.get("yunit", unit)),
        (described.get("spacing", 1), described.get("zunit", unit)),
    ]


def _grid(path: Path, file: Any) -> tuple[Grid, list[str]]:
    if len(file.series) != 1:
        raise BadScan(path, f"it holds {len(file.series)} separate images, and not one stack")
    sizes = dict(zip(file.series[0].axes, file.series[0].shape, strict=True))
    stated = (file.imagej_metadata or {}).get("images", 1)
    if (found := math.prod(size for axis, size in sizes.items() if axis not in "YXS")) < stated:
        raise BadScan(path, f"it is cut short: it has {found} of its {stated} images")
    depths, channels = ([axis for axis in sizes if axis in letters] for letters in (_DEPTHS, "CS"))
    if len(depths) != 1 or len(channels) > 1 or len(file.series[0].axes) != 3 + len(channels):
        raise BadScan(path, f"it is not a 3D scan: its axes are {file.series[0].axes}, of {by(file.series[0].shape)}")
    spacing, missing = [], []
    for axis, (length, unit) in zip("xyz", _lengths(file), strict=True):
        scale = units.millimetres_in(units.normalised(str(unit).replace("\\u00B5", "u")))
        spacing.append(abs(float(length)) * scale if length and scale else 1.0)
        missing += [] if length and scale else [axis]
    notes = (
        [f"it gives no voxel size in a known unit along {', '.join(missing)}, so that is taken as 1 mm"]
        if missing
        else []
    )
    size = sizes["X"], sizes["Y"], sizes[depths[0]]
    return Grid(size, tuple(spacing), LPS_TO_RAS @ numpy.diag([*spacing, 1]), is_oriented=False), notes


def read_grid(path: Path) -> Grid:
    with _opened(path) as file:
        return _grid(path, file)[0]


def read(path: Path, most_voxels: int) -> Scan:
    with _opened(path) as file:
        (grid, notes), series = _grid(path, file), file.series[0]
        check_size(path, series.shape, most_voxels)
        if series.dtype.kind not in "biuf":
            raise BadScan(path, f"its voxels are {series.dtype}, not real numbers")
        order = sorted(range(series.ndim), key=lambda axis: f"CS{_DEPTHS}YX".index(series.axes[axis]))
        with numpy.errstate(over="ignore"):
            voxels = series.asarray().transpose(order).astype(numpy.float32, order="C")
    return Scan(voxels.reshape(-1, *grid.size[::-1]), grid, tuple(notes))
