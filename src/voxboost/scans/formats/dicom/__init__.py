"""DICOM, through pydicom: each frame at its own position, with its own rescale."""

import warnings
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy

from voxboost.scans.formats.dicom import geometry, headers
from voxboost.scans.formats.dicom.decoding import Decoder
from voxboost.scans.formats.dicom.headers import Frame
from voxboost.scans.scan import BadScan, Grid, Scan, Series, check_size

warnings.filterwarnings("ignore", module="pydicom")  # it reports every value that bends the standard


def stacked(series: Series) -> tuple[list[Frame], Grid, int]:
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
    return stacked(series)[1]


def is_classic_monochrome2(series: Series) -> bool:
    datasets = map(headers.load, series.files)
    return all(
        each.get("PhotometricInterpretation") == "MONOCHROME2" and int(each.get("NumberOfFrames") or 1) == 1
        for each in datasets
    )


def read(series: Series, most_voxels: int) -> Scan:
    frames, grid, localisers = stacked(series)
    check_size(series, grid.size, most_voxels)
    places: dict[Path, dict[int, int]] = defaultdict(dict)  # for each file, from a frame's number to its slice
    for k, frame in enumerate(frames):
        places[frame.file][frame.number] = k
    voxels: Any = None
    with Decoder() as decoder:
        for path, slices in places.items():
            for number, values in enumerate(decoder.frames(path, 1 + max(slices))):
                if (k := slices.get(number, -1)) < 0:
                    continue
                values = numpy.moveaxis(numpy.atleast_3d(values), -1, 0)
                if voxels is None:  # only now is it known that the file holds what it claims
                    voxels = numpy.empty((len(values), len(frames), *frames[0].shape), numpy.float32)
                if len(values) != len(voxels):
                    raise BadScan(series, "it mixes grey and colour slices")
                voxels[:, k] = values * frames[k].slope + frames[k].intercept
    return Scan(voxels, grid, (f"left out {localisers} localiser frame(s) across the others",) if localisers else ())
