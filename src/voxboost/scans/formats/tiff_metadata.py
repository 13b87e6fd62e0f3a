"""What OME, ImageJ and tifffile say of a TIFF file's axes and voxel size."""

import math
import re
from collections.abc import Mapping
from typing import Any
from xml.etree import ElementTree

from voxboost.scans.formats import units

DEPTHS = "ZQI"  # tifffile's letters for slices, and for pages of which nothing is said
_MOST_COLOURS = 4


def _described(file: Any) -> Mapping[str, Any]:
    """People give tifffile ImageJ's keys, whether or not they ask for its format."""
    return file.imagej_metadata or (file.shaped_metadata or [{}])[0]


def _ome_pixels(file: Any) -> Any:
    return ElementTree.fromstring(file.ome_metadata).find(".//{*}Pixels") if file.is_ome else None


def metadata_file(file: Any) -> str | None:
    """The name of the file that describes this one, if its own OME metadata is only a pointer."""
    pointer = ElementTree.fromstring(file.ome_metadata).find("{*}BinaryOnly") if file.is_ome else None
    return None if pointer is None else pointer.get("MetadataFile")


def belongs(member: Any, file: Any) -> bool:
    """Whether `file` names the member's UUID, if it has one. tifffile goes by the file's name alone."""
    found = re.search(r"<(?:\w+:)?OME\s[^>]*\bUUID=.([^\"']+)", member.pages.first.description)
    return not found or not file.is_ome or file.is_mmstack or found[1] in file.ome_metadata


def voxel_size(file: Any) -> list[float | None]:
    """In millimetres along x, y and z, where it is stated in a known unit."""
    if (pixels := _ome_pixels(file)) is not None:
        return [
            _millimetres(pixels.get(f"PhysicalSize{axis}"), pixels.get(f"PhysicalSize{axis}Unit", "um"))
            for axis in "XYZ"
        ]
    described, page = _described(file), file.pages.first
    unit = described.get("unit")  # without it, a resolution is usually a printer's
    across, down = (1 / each if each and "XResolution" in page.tags else None for each in page.resolution)
    return [
        _millimetres(across, unit),
        _millimetres(down, described.get("yunit", unit)),
        # ImageJ leaves out a depth of 1, but that is also what it has when nobody gave it one.
        _millimetres(described.get("spacing"), described.get("zunit", unit)),
    ]


def _millimetres(length: Any, unit: Any) -> float | None:
    name = re.sub(r"\\u([0-9a-fA-F]{4})", lambda escape: chr(int(escape[1], 16)), str(unit))
    try:
        size = abs(float(length)) * (units.millimetres_in(units.normalised(name)) or 0)
    except (TypeError, ValueError):
        return None
    return size if 0 < size < math.inf else None


def depth_axis(file: Any, sizes: Mapping[str, int]) -> str | None:
    """The axis of the slices, or None for a picture. Writers that are not told call it time, channels or colours."""
    others = [axis for axis in sizes if axis not in "YX"]
    if depth := next((axis for axis in others if axis in DEPTHS), None):
        return depth
    if others in (["T"], ["T", "S"]):
        return "T"
    if others in (["C"], ["C", "S"]) and not _has_true_channels(file, sizes["C"]):
        return "C"
    if list(sizes) == ["S", "Y", "X"] and _is_by_tifffile(file) and "axes" not in _described(file):
        return "S"  # it takes an array of 3 or 4 slices for the planes of a colour picture
    return None


def _is_by_tifffile(file: Any) -> bool:
    return bool(file.is_shaped or file.pages.first.software.startswith("tifffile"))


def _has_true_channels(file: Any, count: int) -> bool:
    described, pixels = _described(file), _ome_pixels(file)
    if described.get("mode") in ("composite", "color") or (file.is_shaped and "axes" in described):
        return True
    if pixels is not None and any(each.get("Name") for each in pixels.findall("{*}Channel")):
        return True
    return count <= _MOST_COLOURS and not _is_by_tifffile(file)
