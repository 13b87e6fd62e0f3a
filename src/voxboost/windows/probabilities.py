"""Destinations for float32 probabilities, [classes, D, H, W], that arrive a few planes at a time."""

import contextlib
import io
import math
import os
import zipfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy

_ZEROS = bytes(1 << 22)


class Probabilities:
    """In memory."""

    array: Any = None

    @contextlib.contextmanager
    def open(self, classes: int, size: Sequence[int], has_background: bool) -> Iterator[numpy.ndarray]:
        """Voxels that are never written belong to the background."""
        if self.array is None:
            self.array = numpy.zeros((classes, *size), numpy.float32)
            self.array[0] = has_background
        yield self.array


def npy_header(shape: Sequence[int]) -> bytes:
    header = io.BytesIO()
    numpy.lib.format.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": tuple(shape)})
    return header.getvalue()


class OnDisk(Probabilities):
    """A header and then the raw array. It is mapped anew for each slab, so that it never fills the memory."""

    def __init__(self, path: Path, header: Callable[[Sequence[int]], bytes] = npy_header) -> None:
        self._path, self._header, self._offset = path, header, 0
        self._shape: Sequence[int] = ()

    @contextlib.contextmanager
    def open(self, classes: int, size: Sequence[int], has_background: bool) -> Iterator[numpy.ndarray]:
        if not self._offset:
            self._create((classes, *size), has_background)
        array = numpy.memmap(self._path, "<f4", "r+", self._offset, (classes, *size))
        yield array

    def write_npz(self, path: Path, view: Callable[[numpy.ndarray], numpy.ndarray] = lambda array: array) -> None:
        """As nnU-Net saves them, but a class at a time and at the quickest level, since floats barely compress."""
        classes, *size = self._shape
        with (
            open(self._path, "rb") as source,
            zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
            archive.open("probabilities.npy", "w", force_zip64=True) as member,
        ):
            source.seek(self._offset)
            member.write(npy_header([classes, *view(numpy.broadcast_to(0, size)).shape]))
            for _ in range(classes):
                for plane in view(numpy.fromfile(source, "<f4", math.prod(size)).reshape(size)):
                    member.write(plane.tobytes())

    def _create(self, shape: Sequence[int], has_background: bool) -> None:
        self._shape = shape
        with open(self._path, "wb") as file:
            self._offset = file.write(self._header(shape))
            end, plane = self._offset + 4 * math.prod(shape), numpy.full(shape[2:], has_background, "<f4").tobytes()
            file.writelines([plane] * shape[1])
            # A full disk must show now: under a mapping, it would kill the process.
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(file.fileno(), 0, end)
            else:
                while file.tell() < end:
                    file.write(_ZEROS[: end - file.tell()])
