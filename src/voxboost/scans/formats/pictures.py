"""PNG and BMP, as scans of one slice."""

import contextlib
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy
from PIL import Image, UnidentifiedImageError

from voxboost.scans.formats import voxel_sizes
from voxboost.scans.scan import BadScan, Grid, Scan, check_size

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # the size is checked here
warnings.filterwarnings("ignore", "Palette images with Transparency")  # which nnU-Net drops too


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with Image.open(path, formats=("PNG", "BMP", "JPEG")) as image:  # a name may lie
            yield image
    except UnidentifiedImageError:
        raise BadScan(path, "it is not a PNG or BMP picture" if path.stat().st_size else "it is empty") from None
    except Image.DecompressionBombError:
        raise BadScan(path, "it has more pixels than Pillow will read: save it as TIFF") from None


def read_grid(path: Path) -> Grid:
    with _opened(path) as image:
        return voxel_sizes.unplaced((*image.size, 1))._replace(is_picture=True)


def read(path: Path, most_voxels: int) -> Scan:
    """With the values that scikit-image gives to nnU-Net: a palette's colours, and alpha as a channel."""
    grid = read_grid(path)
    with _opened(path) as image:
        check_size(path, [*image.size, len(image.getbands())], most_voxels)
        if (frames := getattr(image, "n_frames", 1)) > 1:
            raise BadScan(path, f"it is an animation of {frames} frames, and not one picture")
        image.verify()  # decoding skips the checksums
    with _opened(path) as image:
        pixels = numpy.atleast_3d(image.convert(image.palette.mode) if image.mode == "P" else image)
    return Scan(numpy.moveaxis(pixels, -1, 0)[:, None].astype(numpy.float32, order="C"), grid)


def write(path: Path, labels: numpy.ndarray, grid: Grid) -> None:
    kind, largest = path.suffix[1:].upper(), int(labels.max())
    if len(labels) > 1:
        raise ValueError(f"{kind} holds one slice, and the labels have {len(labels)}: write .tif")
    if largest > (most := 255 if kind == "BMP" else 65535):
        raise ValueError(f"{kind} holds labels up to {most}, and not {largest}: write .tif")
    Image.fromarray(labels[0].astype(numpy.min_scalar_type(largest))).save(path, kind)
