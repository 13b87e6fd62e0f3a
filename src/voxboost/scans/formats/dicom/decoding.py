"""From a DICOM file's stored pixels to values. GDCM ends its process on some damaged streams, so it gets its own."""

import contextlib
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy
from pydicom import pixels, uid

from voxboost.scans.formats.dicom import headers
from voxboost.scans.scan import BadScan, check_length

_WORKER = Path(__file__).with_name("worker.py")  # run by its path, as importing the package would load torch
_MOST_RLE_EXPANSION = 64  # two bytes stand for a run of up to 128


class Decoder(contextlib.ExitStack):
    """For the files of one series, which share a worker if they need one."""

    _worker: Any = None

    def frames(self, path: Path, count: int) -> Iterator[numpy.ndarray]:
        """The first frames' stored values, through any lookup table. MONOCHROME1 only says how to show them."""
        dataset = headers.load(path, with_pixels=True)
        _check_stored(path, dataset)
        syntax = dataset.file_meta.TransferSyntaxUID
        plugins = pixels.get_decoder(syntax).available_plugins
        if "JPEG 2000" in syntax.name and "pillow" in plugins:
            frames = pixels.iter_pixels(dataset, decoding_plugin="pillow")
        else:
            frames = self._from_worker(path, count) if "gdcm" in plugins else pixels.iter_pixels(dataset)
        for number in range(count):
            if (values := next(frames, None)) is None:
                raise BadScan(path, f"frame {number + 1} is missing from its pixels")
            if dataset.get("PhotometricInterpretation") == "PALETTE COLOR":
                yield pixels.apply_color_lut(values, dataset)
            else:
                yield pixels.apply_modality_lut(values, dataset) if dataset.get("ModalityLUTSequence") else values

    def _start_worker(self) -> None:
        self._said = self.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        command, pipe = [sys.executable, "-W", "ignore", str(_WORKER)], subprocess.PIPE
        self._worker = self.enter_context(subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=self._said))
        self.callback(self._worker.kill)
        is_ready = b"ready\n" in self._worker.stdout  # after whatever Python's start-up prints
        said = self._complaints()
        if not is_ready:
            raise RuntimeError(f"the decoder did not start: {' '.join(said[-1:])}")

    def _complaints(self) -> list[str]:
        """Since the last call. The worker is waiting or dead, so it is not writing."""
        self._said.seek(0)
        lines = self._said.read().decode(errors="replace").strip().splitlines()
        self._said.seek(0)
        self._said.truncate()
        return lines

    def _from_worker(self, path: Path, count: int) -> Iterator[numpy.ndarray]:
        if self._worker is None:
            self._start_worker()
        for number in range(count):
            try:
                pickle.dump((str(path), number), self._worker.stdin)
                self._worker.stdin.flush()
                answer = pickle.load(self._worker.stdout)
            except (EOFError, OSError, pickle.UnpicklingError):
                answer = "the decoder crashed"
            # libjpeg makes up the pixels that it cannot decode, and only prints a line about it.
            if complaints := [answer] if isinstance(answer, str) else self._complaints():
                raise BadScan(path, f"its compressed pixels are damaged ({' '.join(complaints[0].split())[-160:]})")
            yield answer


def _check_stored(path: Path, dataset: Any) -> None:
    """For use before memory is taken for the pixels."""
    stored = next((dataset[name].value for name in dataset.dir("PixelData") if name.endswith("PixelData")), None)
    if not stored:
        raise BadScan(path, "it is cut short, or was saved without its pixels")
    syntax = dataset.file_meta.TransferSyntaxUID
    if not _has_decoder(syntax):
        raise BadScan(path, f"pydicom has no decoder installed for its compression, {syntax.name}")
    needed = pixels.utils.get_expected_length(dataset)
    if not syntax.is_compressed:
        check_length(path, needed, len(stored))
    elif syntax == uid.RLELossless and needed > len(stored) * _MOST_RLE_EXPANSION:
        raise BadScan(path, f"it is damaged: it claims {needed:,} bytes of pixels from {len(stored):,} bytes of RLE")


def _has_decoder(syntax: Any) -> bool:
    try:
        return pixels.get_decoder(syntax).is_available
    except NotImplementedError:
        return False
