"""FreeSurfer's MGH, and pairs of .hdr and .img: Analyze or NIfTI."""

import io
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import nibabel
import numpy

from voxboost.scans.formats import names, nifti
from voxboost.scans.scan import BadScan, Grid, Scan

_PAIRS = nibabel.Nifti1Pair, nibabel.Nifti2Pair, nibabel.Spm2AnalyzeImage
_LONGEST_HEADER = 540
_MGH_FLAG = slice(28, 30)  # says whether the orientation is set


def pair_kind(header: Path) -> Any:
    """None for the .hdr files of other formats."""
    with open(header, "rb") as file:
        start = file.read(_LONGEST_HEADER)
    return next((kind for kind in _PAIRS if kind.header_class.may_contain_header(start)), None)


@contextmanager
def _opened(path: Path) -> Iterator[tuple[Path, Any, Any, Grid]]:
    """The file of the voxels and its stream, nibabel's image, and the grid."""
    logging.getLogger("nibabel.global").setLevel(logging.ERROR)  # it reports harmless quirks
    is_pair = names.ending(path) == names.ANALYZE
    if (kind := pair_kind(path) if is_pair else nibabel.MGHImage) is None:
        raise BadScan(path, "it is not an Analyze header")
    if (voxels := names.analyze_voxels(path) if is_pair else path) is None:
        raise BadScan(path, f"its voxels are missing: there is no {path.with_suffix('.img').name}")
    with open(voxels, "rb") as raw:
        file = raw if is_pair and voxels.suffix != ".gz" else nifti.unpacked(raw)
        parts = (
            {"image": file, "header": io.BytesIO(path.read_bytes()), "mat": str(path.with_suffix(".mat"))}
            if is_pair
            else {"image": file}
        )
        is_oriented = path.with_suffix(".mat").is_file() if is_pair else any(file.read(_MGH_FLAG.stop)[_MGH_FLAG])
        file.seek(0)
        image = kind.from_file_map(kind.make_file_map(parts), mmap=False)
        stored = unmended_header(path, kind.header_class)
        if not isinstance(image, nibabel.Nifti1Pair):
            yield voxels, file, image, grid_of(image, stored, is_oriented)
        else:
            yield voxels, file, image, nifti.grid_of(image, image.header if nifti.has_pixdim(stored) else stored)


def unmended_header(path: Path, kind: Any) -> Any:
    """As the file has it, where nibabel would fill in voxels of 1 mm. `kind` is nibabel's class for it."""
    with open(path, "rb") as raw:
        block = nifti.unpacked(raw).read(kind.template_dtype.itemsize)
    header = kind(block, check=False)
    if kind is nibabel.MGHImage.header_class:  # which is mended even so
        header["goodRASFlag"] = any(block[_MGH_FLAG])
    return header


def grid_of(image: Any, stored: Any, is_oriented: bool) -> Grid:
    """Of MGH or Analyze, given its unmended header."""
    affine = numpy.array(image.header.get_best_affine() if image.affine is None else image.affine, float)
    spacing = tuple(float(f"{length:.6g}") for length in numpy.linalg.norm(affine[:3, :3], axis=0))
    has_voxel_size = is_oriented or (not isinstance(image, nibabel.MGHImage) and nifti.has_pixdim(stored))
    return Grid(tuple(map(int, image.shape[:3])), spacing, affine, is_oriented, has_voxel_size=has_voxel_size)


def read_grid(path: Path) -> Grid:
    with _opened(path) as (*_, grid):
        return grid


def read(path: Path, most_voxels: int) -> Scan:
    with _opened(path) as (voxels, file, image, grid):
        nifti.check_volume(path, image, most_voxels)
        return Scan(nifti.voxels_of(voxels, file, image.dataobj), grid)
