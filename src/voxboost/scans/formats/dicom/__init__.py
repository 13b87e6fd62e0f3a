"""DICOM, through pydicom: each frame at its own position, with its own rescale."""

import warnings
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy
from pydicom import pixels

from voxboost.scans.formats.dicom import geometry, headers
from voxboost.scans.formats.dicom.headers import Frame
from voxboost.scans.scan import BadScan, Grid, Scan, Series, check_length, check_size

warnings.filterwarnings("ignore", module="pydicom")  # it reports every value that bends the standard


def _stacked(series: Series) -> tuple[list[Frame], Grid, int]:
    """The frames in order, their grid, and how many others are left out."""
    frames = []
    for path in series.files:
        dataset = headers.load(path)
        if other := headers.other_object(dataset):
            raise BadScan(path, f"it is not a 3D scan ({other})")
        frames += headers.frames_of(path, dataset)
    stack, grid = geometry.stacked(series, geometry.main_stack(frames))
    return stack, grid, len(frames) - len(stack)


def read_grid(series: Series) -> Grid:
    return _stacked(series)[1]


def is_classic_monochrome2(series: Series) -> bool:
    datasets = map(headers.load, series.files)
    return all(
        each.get("PhotometricInterpretation") == "MONOCHROME2" and int(each.get("NumberOfFrames") or 1) == 1
        for each in datasets
    )


def read(series: Series, most_voxels: int) -> Scan:
    frames, grid, localisers = _stacked(series)
    check_size(series, grid.size, most_voxels)
    places: dict[Path, dict[int, int]] = defaultdict(dict)  # for each file, from a frame's number to its slice
    for k, frame in enumerate(frames):
        places[frame.file][frame.number] = k
    voxels: Any = None
    for path, slices in places.items():
        for number, values in enumerate(_decoded(path, 1 + max(slices))):
            if (k := slices.get(number, -1)) < 0:
                continue
            values = numpy.moveaxis(numpy.atleast_3d(values), -1, 0)
            if voxels is None:  # only now is it known that the file holds what it claims
                voxels = numpy.empty((len(values), len(frames), *frames[0].shape), numpy.float32)
            if len(values) != len(voxels):
                raise BadScan(series, "it mixes grey and colour slices")
            voxels[:, k] = values * frames[k].slope + frames[k].intercept
    return Scan(voxels, grid, (f"left out {localisers} localiser frame(s) across the others",) if localisers else ())


def _decoded(path: Path, count: int) -> Iterator[numpy.ndarray]:
    """The first frames' stored values, through any lookup table. MONOCHROME1 only says how to show them."""
    dataset = headers.load(path, with_pixels=True)
    stored = next((dataset[name].value for name in dataset.dir("PixelData") if name.endswith("PixelData")), None)
    if not stored:
        raise BadScan(path, "it is cut short, or was saved without its pixels")
    syntax = dataset.file_meta.TransferSyntaxUID
    if not _has_decoder(syntax):
        raise BadScan(path, f"pydicom has no decoder installed for its compression, {syntax.name}")
    if not syntax.is_compressed:
        check_length(path, pixels.utils.get_expected_length(dataset), len(stored))
    # GDCM ends the process on some damaged streams, so it gets only what Pillow cannot read.
    is_for_pillow = "JPEG 2000" in syntax.name and "pillow" in pixels.get_decoder(syntax).available_plugins
    frames = pixels.iter_pixels(dataset, decoding_plugin="pillow" if is_for_pillow else "")
    for number in range(count):
        if (values := next(frames, None)) is None:
            raise BadScan(path, f"frame {number + 1} is missing from its pixels")
        if dataset.get("PhotometricInterpretation") == "PALETTE COLOR":
            yield pixels.apply_color_lut(values, dataset)
        else:
            yield pixels.apply_modality_lut(values, dataset) if dataset.get("ModalityLUTSequence") else values


def _has_decoder(syntax: Any) -> bool:
    try:
        return pixels.get_decoder(syntax).is_available
    except NotImplementedError:
        return False
