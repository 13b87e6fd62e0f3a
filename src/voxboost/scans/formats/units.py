"""Whether a NRRD or MetaImage header states lengths, and in which unit. ITK neither reads nor writes that."""

import itertools
import re
from pathlib import Path

from voxboost.scans.formats import text_headers
from voxboost.scans.scan import BadScan

_MILLIMETRES = {
    **dict.fromkeys(("m", "meter", "metre"), 1000.0),
    **dict.fromkeys(("in", "inch", "inche"), 25.4),
    **dict.fromkeys(("cm", "centimeter", "centimetre"), 10.0),
    **dict.fromkeys(("mm", "millimeter", "millimetre"), 1.0),
    **dict.fromkeys(("um", "micron", "micrometer", "micrometre"), 1e-3),
    **dict.fromkeys(("nm", "nanometer", "nanometre"), 1e-6),
    **dict.fromkeys(("å", "angstrom", "ångström"), 1e-7),
}
NO_LENGTHS = ("pixel", "pixels", "px", "voxel", "voxels")  # what programs write when they know no size
_GRID_KINDS = ("domain", "space", "time", "none", "???")  # ITK takes an axis of any other kind for a voxel's values


def millimetres_in(name: str) -> float | None:
    return _MILLIMETRES.get(name.removesuffix("s"))


def normalised(name: str) -> str:
    return re.sub("â?µ|[μ\ufffd]", "u", name.strip("? ").lower())  # µ is often decoded by the wrong code page


def stated(path: Path) -> str:
    """Its name, which is mm if the header gives none."""
    header = text_headers.read(path)
    given = _of_nrrd_axes(header) if text_headers.is_nrrd(path) else [text_headers.field(header, "DistanceUnits")]
    found = [normalised(each) or "mm" for each in given]
    if len({millimetres_in(each) or each for each in found}) > 1:
        raise BadScan(path, f"its axes have different units ({', '.join(found)}): save it with one unit for all three")
    return found[0] if found else "mm"


def has_lengths(path: Path) -> bool:
    """Whether it states the voxel size along all three axes. ITK fills in 1."""
    header = text_headers.read(path)
    if not text_headers.is_nrrd(path):
        return any(text_headers.field(header, name) for name in ("ElementSpacing", "ElementSize"))
    directions = re.findall(r"\([^)]*\)|none", text_headers.field(header, "space ?directions"))
    spacings, kinds = (text_headers.field(header, name).split() for name in ("spacings", "kinds"))
    is_stated = [
        any("nan" not in each and each != "none" for each in (direction, spacing))
        for direction, spacing, kind in itertools.zip_longest(directions, spacings, kinds, fillvalue="none")
        if kind in _GRID_KINDS
    ]
    return is_stated[:3] == [True] * 3


def _of_nrrd_axes(header: bytes) -> list[str]:
    of_space, of_axes = (re.findall('"([^"]*)"', text_headers.field(header, name)) for name in ("space units", "units"))
    kinds = text_headers.field(header, "kinds").split() or ["domain"] * len(of_axes)
    return (of_space or [unit for unit, kind in zip(of_axes, kinds, strict=False) if kind in _GRID_KINDS])[:3]


def state(path: Path, name: str) -> None:
    """Adds it to a file that ITK wrote."""
    if text_headers.is_nrrd(path):
        before, line = b"\n\n", f'\nspace units: "{name}" "{name}" "{name}"'
    else:
        before, line = b"\nElementDataFile", f"\nDistanceUnits = {name}"
    path.write_bytes(path.read_bytes().replace(before, line.encode() + before, 1))
