"""An array that lies in a file as it would in memory."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy


def slowest_axis(array: numpy.ndarray) -> int:
    """The one whose neighbours lie furthest apart."""
    return max(range(array.ndim), key=lambda axis: abs(array.strides[axis]) * (array.shape[axis] > 1))


@dataclass(frozen=True)
class RawFile:
    """It is mapped anew for each plane, since pages that have been touched count as the process's memory."""

    path: Path
    offset: int
    shape: tuple[int, ...]
    dtype: numpy.dtype
    strides: tuple[int, ...] | None = None

    def _mapped(self) -> numpy.ndarray:
        file = numpy.memmap(self.path, numpy.uint8, "r")
        return numpy.ndarray(self.shape, self.dtype, file, self.offset, self.strides)

    def __getitem__(self, index: Any) -> numpy.ndarray:
        view = self._mapped()[index]
        result = numpy.empty(view.shape, self.dtype)
        slowest = slowest_axis(view)
        for number, plane in enumerate(numpy.moveaxis(result, slowest, 0)):
            plane[...] = numpy.moveaxis(self._mapped()[index], slowest, 0)[number]
        return result
