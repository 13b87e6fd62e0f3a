"""NIfTI-1 and NIfTI-2, known by their content, since names often lie about compression."""

import gzip
import io
import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import nibabel
import numpy
from nibabel.arrayproxy import ArrayProxy
from nibabel.spatialimages import HeaderDataError

from voxboost.scans.formats import streams
from voxboost.scans.scan import BadScan, Grid, Scan, by, check_length, check_size, is_invertible

_KINDS = {348: nibabel.Nifti1Image, 540: nibabel.Nifti2Image}  # by the length of the header
_MILLIMETRES = {1: 1000.0, 3: 0.001}  # in a metre and in a micron, by their codes
_PLACEMENT = (
    *("qform_code", "sform_code", "quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"),
    *("srow_x", "srow_y", "srow_z"),
)
_LONGEST_NIFTI1_AXIS = 2**15 - 1
_EXTENSION_FLAG = 4  # bytes
_USUAL_COMPRESSION = 16  # a file that claims more is measured before memory is taken for it
_ROUNDING = 1e-4  # by which the lengths of a rotation's axes may differ from pixdim


def unpacked(raw: Any) -> Any:
    return gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw


@contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, Any, Grid]]:
    with open(path, "rb") as raw:
        file = unpacked(raw)
        start = file.read(4)
        kind = _KINDS.get(int.from_bytes(start, "little")) or _KINDS.get(int.from_bytes(start, "big"))
        if kind is None:
            raise BadScan(path, "it is not a NIfTI file" if start else "it is empty")
        # nibabel mends a header as it loads it, after which ITK would read another grid from it.
        header = kind.header_class(start + file.read(kind.header_class.sizeof_hdr - 4), check=False)
        file.seek(0)
        logging.getLogger("nibabel.global").setLevel(logging.ERROR)  # it reports harmless quirks
        image = kind.from_file_map(kind.make_file_map({"image": file}), mmap=False)
        yield file, image, grid_of(image, header)


def millimetres_in(unit_codes: int) -> float:
    return _MILLIMETRES.get(unit_codes & 7, 1.0)


def has_pixdim(header: Any) -> bool:
    return all(math.isfinite(size) and size for size in header["pixdim"][1:4].tolist())


def places_alike(header: Any, other: Any) -> bool:
    """Also for MGH and Analyze."""
    fields = [name for name in (*_PLACEMENT, "xyzt_units") if name in header]
    is_same = all(numpy.array_equal(header[name], other[name]) for name in fields)
    return is_same and numpy.array_equal(header.get_best_affine(), other.get_best_affine())


def restated(grid: Grid) -> Grid:
    """With a header that states the grid's voxel size, and so passes it on to the labels."""
    header = grid.header.copy()
    header["pixdim"][1:4] = numpy.divide(grid.spacing, grid.unit)
    if header["sform_code"]:
        header.set_sform(numpy.diag([1 / grid.unit] * 3 + [1]) @ grid.affine, int(header["sform_code"]))
    return grid._replace(header=header)


def grid_of(image: Any, header: Any) -> Grid:
    """`header` is the image's, as its file has it."""
    unit, affine = millimetres_in(int(header["xyzt_units"])), image.header.get_best_affine()
    has_sform = bool(image.header["sform_code"]) and is_invertible(affine)
    if not is_invertible(affine) and image.header["qform_code"]:
        affine = image.header.get_qform()
    affine = numpy.diag([unit] * 3 + [1]) @ affine
    is_oriented = bool(image.header["qform_code"] or image.header["sform_code"])
    lengths = tuple(numpy.linalg.norm(affine[:3, :3], axis=0).tolist())
    grid = Grid(tuple(image.shape[:3]), lengths, affine, is_oriented, header, unit)
    grid = grid._replace(has_voxel_size=has_sform or has_pixdim(header))
    # The stated sizes are free of a rotation's rounding, which could change a resampled shape.
    return grid._replace(spacing=pixdim(grid)) if agrees_with_pixdim(grid) else grid


def pixdim(grid: Grid) -> tuple[float, ...]:
    """In millimetres. Both nibabel and ITK drop a sign, and read 0 as 1."""
    return tuple((abs(size) if math.isfinite(size) and size else 1) * grid.unit for size in _stated_sizes(grid))


def _stated_sizes(grid: Grid) -> list[float]:
    return grid.header["pixdim"][1:4].tolist()


def agrees_with_pixdim(grid: Grid) -> bool:
    return numpy.allclose(pixdim(grid), numpy.linalg.norm(grid.affine[:3, :3], axis=0), rtol=_ROUNDING, atol=0)


def states_one_grid(grid: Grid) -> bool:
    """Whether the sform, the qform and pixdim say the same, so that all readers agree on it."""
    if not (grid.is_oriented and agrees_with_pixdim(grid) and min(_stated_sizes(grid)) > 0):
        return False
    if not grid.header["qform_code"]:
        return True
    try:
        qform = grid.header.get_qform()[:3] * grid.unit
    except (ValueError, HeaderDataError):
        return False
    return numpy.allclose(qform, grid.affine[:3], rtol=0, atol=min(grid.spacing) / 100)


def disagreements(grid: Grid) -> list[str]:
    if grid.header is None or _has_sizes(grid, pixdim(grid)):
        return []
    return [f"its sform gives voxels of {by(grid.spacing)} mm, and is used, but its pixdim gives {by(pixdim(grid))}"]


def _has_sizes(grid: Grid, sizes: Sequence[float]) -> bool:
    """A tilted scan may state the gap between its slices, which is shorter than its third axis."""
    if numpy.allclose(sizes, numpy.linalg.norm(grid.affine[:3, :3], axis=0), rtol=_ROUNDING, atol=0):
        return True
    return bool(grid.tilt) and math.isclose(grid.voxel_millilitres * 1000, math.prod(sizes), rel_tol=1e-3)


def with_sizes(grid: Grid, sizes: tuple[float, ...]) -> Grid:
    """Along the affine's own directions."""
    affine = grid.affine.copy()
    if not _has_sizes(grid, sizes):
        affine[:3, :3] *= sizes / numpy.linalg.norm(affine[:3, :3], axis=0)
    return grid._replace(spacing=sizes, affine=affine)


def pixdim_once_reoriented(grid: Grid) -> tuple[float, ...]:
    """What nibabel leaves there on turning the scan to RAS, in the stored order. It depends on nibabel's version."""
    header = grid.header.from_header(grid.header)
    header.set_data_shape(grid.size)
    image = _KINDS[header.sizeof_hdr](numpy.broadcast_to(0, grid.size), header.get_best_affine(), header)
    turn = nibabel.orientations.io_orientation(image.affine)
    zooms = image.as_reoriented(turn).header.get_zooms()
    return tuple(float(zooms[int(axis)]) * grid.unit for axis in turn[:, 0])


def read_grid(path: Path) -> Grid:
    with _opened(path) as (_, _, grid):
        return grid


def read(path: Path, most_voxels: int) -> Scan:
    with _opened(path) as (file, image, grid):
        check_volume(path, image, most_voxels)
        stored, notes = image.dataobj, []
        if stored.offset == 0:
            stored = _after_header(file, image)
            notes.append(f"its vox_offset is 0, so its voxels were read from byte {stored.offset}, after the header")
        return Scan(voxels_of(path, file, stored), grid, tuple(notes))


def check_volume(path: object, image: Any, most_voxels: int) -> None:
    check_size(path, image.shape, most_voxels)
    if len(image.shape) < 3 or sum(length > 1 for length in image.shape[3:]) > 1:
        raise BadScan(path, f"it is not a 3D scan: its size is {by(image.shape)}")
    if image.get_data_dtype().kind not in "iuf":
        raise BadScan(path, f"its voxels are {image.header.get_value_label('datatype')}, not real numbers")


def voxels_of(path: Path, file: Any, stored: Any) -> numpy.ndarray:
    """`stored` is nibabel's proxy for them, in this open file."""
    _check_length(path, stored, isinstance(file, gzip.GzipFile))
    with numpy.errstate(over="ignore"):  # which the check for infinities reports
        voxels = numpy.require(numpy.asarray(stored, numpy.float32).T, numpy.float32, ["C", "W"])
    while file.read(1 << 20):  # gzip verifies its checksum at the end
        pass
    return voxels.reshape(-1, *stored.shape[2::-1])


def _after_header(file: Any, image: Any) -> Any:
    """The voxels, which nibabel would read from the header itself.

    ITK starts right after the header, which shifts them if the file has the standard's four bytes in between.
    """
    stored, offset = image.dataobj, int(image.header.sizeof_hdr)
    if file.seek(0, io.SEEK_END) >= offset + _EXTENSION_FLAG + _bytes_in(stored):
        offset += _EXTENSION_FLAG
    return ArrayProxy(file, (stored.shape, stored.dtype, offset, stored.slope, stored.inter), mmap=False)


def _bytes_in(stored: Any) -> int:
    return math.prod(map(int, stored.shape)) * stored.dtype.itemsize


def _check_length(path: Path, stored: Any, is_compressed: bool) -> None:
    needed, length = _bytes_in(stored), path.stat().st_size
    if is_compressed:
        if needed <= length * _USUAL_COMPRESSION:
            return
        with open(path, "rb") as file:
            length = streams.gzip_length(file)
    check_length(path, needed, max(length - stored.offset, 0))


def header_for(grid: Grid, shape: Sequence[int], dtype: Any) -> bytes:
    """For an array [..., k, j, i] to follow. It places the voxels as the scan's own does, and names no patient."""
    is_large = max(shape) > _LONGEST_NIFTI1_AXIS or isinstance(grid.header, nibabel.Nifti2Header)
    header = nibabel.Nifti2Header() if is_large else nibabel.Nifti1Header()
    header.set_data_shape(shape[::-1])
    header.set_data_dtype(dtype)
    header.set_slope_inter(1, 0)
    if grid.header is None:
        header.set_qform(grid.affine, "unknown" if grid.tilt else "scanner")  # a qform can only hold square axes
        header.set_sform(grid.affine, "scanner")
        header.set_xyzt_units("mm" if grid.has_voxel_size else "unknown")
    else:
        for field in _PLACEMENT:
            header[field] = grid.header[field]
        header["pixdim"][:4], header["xyzt_units"] = grid.header["pixdim"][:4], grid.header["xyzt_units"] & 7
    file = io.BytesIO()
    header.write_to(file)
    return file.getvalue().ljust(header.get_data_offset(), b"\0")


def write(path: Path, labels: numpy.ndarray, grid: Grid) -> None:
    with open(path, "wb") as raw:
        # Without a name or a time in it, the same labels give the same file.
        opened: Any = gzip.GzipFile("", "wb", 1, raw, mtime=0) if path.suffix == ".gz" else nullcontext(raw)
        with opened as file:
            file.write(header_for(grid, labels.shape, labels.dtype))
            file.writelines(plane.tobytes() for plane in labels)
