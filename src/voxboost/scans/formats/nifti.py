"""NIfTI-1 and NIfTI-2, known by their content, since names often lie about compression."""

import gzip
import io
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import nibabel
import numpy

from voxboost.scans.scan import BadScan, Grid, Scan, check_size

_KINDS = {348: nibabel.Nifti1Image, 540: nibabel.Nifti2Image}  # by the length of the header
_MILLIMETRES = {1: 1000.0, 3: 0.001}  # in a metre and in a micron, by their codes
_PLACEMENT = (
    *("qform_code", "sform_code", "quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"),
    *("srow_x", "srow_y", "srow_z"),
)
_LONGEST_NIFTI1_AXIS = 2**15 - 1


@contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, Any]]:
    with open(path, "rb") as raw:
        file: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
        start = file.read(4)
        kind = _KINDS.get(int.from_bytes(start, "little")) or _KINDS.get(int.from_bytes(start, "big"))
        if kind is None:
            raise BadScan(path, "it is not a NIfTI file" if start else "it is empty")
        file.seek(0)
        logging.getLogger("nibabel.global").setLevel(logging.ERROR)  # it reports harmless quirks
        yield file, kind.from_file_map(kind.make_file_map({"image": file}), mmap=False)


def _grid(image: Any) -> Grid:
    header = image.header
    scale = _MILLIMETRES.get(int(header["xyzt_units"]) & 7, 1.0)
    affine = numpy.diag([scale] * 3 + [1]) @ image.affine
    lengths, stated = numpy.linalg.norm(affine[:3, :3], axis=0), header["pixdim"][1:4].astype(float) * scale
    # The stated sizes are free of a rotation's rounding, which could change a resampled shape.
    spacing = stated if numpy.allclose(stated, lengths, rtol=1e-4, atol=0) else lengths
    is_oriented = bool(header["qform_code"] or header["sform_code"])
    return Grid(tuple(image.shape[:3]), tuple(spacing.tolist()), affine, is_oriented, header)


def read_grid(path: Path) -> Grid:
    with _opened(path) as (_, image):
        return _grid(image)


def read(path: Path, most_voxels: int) -> Scan:
    with _opened(path) as (file, image):
        check_size(path, image.shape, most_voxels)
        if len(image.shape) < 3 or sum(length > 1 for length in image.shape[3:]) > 1:
            raise BadScan(path, f"it is not a 3D scan: its size is {'×'.join(map(str, image.shape))}")
        if image.get_data_dtype().kind not in "iuf":
            raise BadScan(path, f"its voxels are {image.header.get_value_label('datatype')}, not real numbers")
        with numpy.errstate(over="ignore"):  # which the check for infinities reports
            voxels = numpy.require(image.get_fdata(dtype=numpy.float32).T, numpy.float32, ["C", "W"])
        while file.read(1 << 20):  # gzip verifies its checksum at the end
            pass
        return Scan(voxels.reshape(-1, *image.shape[2::-1]), _grid(image))


def _header(grid: Grid, shape: Sequence[int], dtype: Any) -> Any:
    """Says where the voxels are exactly as the scan's own header does, and nothing else about the patient."""
    is_large = max(shape) > _LONGEST_NIFTI1_AXIS or isinstance(grid.header, nibabel.Nifti2Header)
    header = nibabel.Nifti2Header() if is_large else nibabel.Nifti1Header()
    header.set_data_shape(shape)
    header.set_data_dtype(dtype)
    if grid.header is None:
        header.set_qform(grid.affine, "scanner")
        header.set_sform(grid.affine, "scanner")
        header.set_xyzt_units("mm")
        return header
    for field in _PLACEMENT:
        header[field] = grid.header[field]
    header["pixdim"][:4], header["xyzt_units"] = grid.header["pixdim"][:4], grid.header["xyzt_units"] & 7
    return header


def write(path: Path, labels: numpy.ndarray, grid: Grid) -> None:
    header = _header(grid, labels.shape[::-1], labels.dtype)
    _KINDS[header.sizeof_hdr](labels.T, None, header).to_filename(path)


def probabilities_header(grid: Grid, shape: Sequence[int]) -> bytes:
    """For [classes, k, j, i] to follow."""
    file, header = io.BytesIO(), _header(grid, shape[::-1], numpy.float32)
    header.set_slope_inter(1, 0)
    header.write_to(file)
    return file.getvalue().ljust(header.get_data_offset(), b"\0")
