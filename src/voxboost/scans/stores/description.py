"""What a format's header says of its array, and what the user adds to that."""

import numbers
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy

from voxboost.core.given import listed
from voxboost.core.messages import abridged
from voxboost.scans.formats import units
from voxboost.scans.scan import Calibration

_MOST_NAMED = 8
_LETTERS = {
    **{letter: letter for letter in "tczyx"},
    **{"time": "t", "channel": "c", "channels": "c", "c^": "c", "depth": "z", "height": "y", "width": "x"},
}


class Selection(NamedTuple):
    dataset: str | None = None
    axes: str | None = None
    channels: tuple[int, ...] | None = None
    time: int | None = None

    @classmethod
    def checked(cls, dataset: Any, axes: Any, channels: Any, time: Any) -> "Selection":
        if dataset is not None and not isinstance(dataset, str):
            raise TypeError(f"dataset must be a path within the file, not {dataset!r}")
        if axes is not None and not (isinstance(axes, str) and are_axes(axes.lower())):
            raise ValueError(
                f"--axes takes z, y and x in their stored order, with any c and t, such as czyx; not {axes!r}"
            )
        if channels is not None and not (listed(channels) and all(map(_is_index, listed(channels)))):
            raise ValueError(f"--channels takes numbers from 0, such as 0,2; not {channels!r}")
        if time is not None and not _is_index(time):
            raise ValueError(f"--time takes a number from 0, not {time!r}")
        chosen = None if channels is None else tuple(map(int, listed(channels)))
        return cls(dataset, axes and axes.lower(), chosen, None if time is None else int(time))


def _is_index(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) >= 0


def are_axes(letters: str) -> bool:
    return bool(re.fullmatch("[tczyx]+", letters)) and len(set(letters)) == len(letters) and set("zyx") <= set(letters)


def letters_for(names: Any, rank: int) -> str | None:
    """With "?" for each name that is not known, or None if none is."""
    if not isinstance(names, (list, tuple, str)) or len(names) != rank:
        return None
    letters = "".join(_LETTERS.get(str(each).lower(), "?") for each in names)
    return letters if letters.strip("?") else None


def named(names: Sequence[str]) -> str:
    return abridged(names, _MOST_NAMED)


class Length(NamedTuple):
    """Of a voxel along one axis."""

    size: float = 1.0
    unit: str | None = None  # by OME's name
    origin: float = 0.0  # of the first voxel's centre

    @property
    def millimetres(self) -> float | None:
        unit = units.millimetres_in(units.normalised(self.unit)) if self.unit else None
        return self.size * unit if unit and 0 < self.size < numpy.inf else None


class Description(NamedTuple):
    open: Callable[[], Any]  # gives an array that slices as NumPy's do, in any process
    shape: tuple[int, ...]
    dtype: numpy.dtype
    axes: str | None  # a letter of "tczyx" for each, "?" for one that is unknown, or "_" if it does not count
    files: Sequence[Path]  # or folders, that hold the voxels
    lengths: Sequence[Length] = (Length(),) * 3  # for each axis, or else for those of space
    chunks: Sequence[int] | None = None  # that are decoded as one
    stored_bytes: int | None = None  # unless they are all that the files hold
    notes: Sequence[str] = ()
    name: str = ""  # of the array within its file
    ome_version: str | None = None
    mrc_header: Any = None
    tiff_axes: dict[str, int] | None = None  # as a `Grid` has them
    calibration: Calibration | None = None
