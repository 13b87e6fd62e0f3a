"""ImageJ's function from stored to true values, by which it also keeps signed 16-bit stacks as unsigned."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy

from voxboost.scans.scan import Calibration

_LAST_POLYNOMIAL = 3  # ImageJ's functions 0 to 3 are those of degree 1 to 4
_NO_FUNCTION = 20
_SIGNED_SHIFT = 32768


def of_tiff(file: Any, page: Any) -> Calibration | None:
    """ImageJ heeds it only for grey images of 8 or 16 bits, and only if the values have a unit."""
    described = file.imagej_metadata or {}
    function = described.get("cf", _NO_FUNCTION)
    if function == _NO_FUNCTION or "vunit" not in described or page.dtype is None:
        return None
    if page.dtype.kind not in "iu" or page.dtype.itemsize > 2 or (page.samplesperpixel > 1 and page.dtype == "u1"):
        return None
    given: Iterator[Any] = (described.get(f"c{power}") for power in itertools.count())
    coefficients = tuple(itertools.takewhile(lambda each: isinstance(each, (int, float)), given))
    if function not in range(_LAST_POLYNOMIAL + 1) or len(coefficients) < function + 2:
        return Calibration(function)
    shift = _SIGNED_SHIFT if page.dtype == "i2" else 0  # ImageJ makes these unsigned as it opens them
    return Calibration(function, coefficients[: int(function) + 2], shift, described.get("zeroclip") is True)


def apply(calibration: Calibration, voxels: numpy.ndarray) -> list[str]:
    """In place. Gives a note for the user if it cannot."""
    if not calibration.polynomial:
        return [f"its ImageJ calibration (cf={calibration.function}) is not applied: convert it to 32-bit in ImageJ"]
    for plane in itertools.chain.from_iterable(voxels):  # so that float64 takes little memory
        values = numpy.polyval(calibration.polynomial[::-1], plane.astype(numpy.float64) + calibration.shift)
        plane[:] = values.clip(min=0) if calibration.clips_at_zero else values
    return []
