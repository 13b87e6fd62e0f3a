"""NRRD and MetaImage, and what ITK makes of a NIfTI header."""

import contextlib
import ctypes
import locale
import math
import re
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy
import SimpleITK

from voxboost.scans.formats import bzip2, nifti, streams, text_headers, units
from voxboost.scans.formats.text_headers import field
from voxboost.scans.scan import LPS_TO_RAS, BadScan, Grid, Scan, by, check_length, check_size, is_invertible

sitk: Any = SimpleITK
sitk.ProcessObject.SetGlobalWarningDisplay(False)

_LOCALE_FOR_THIS_THREAD = 1
_TEXT = ("ascii", "txt", "text")
_ENCODINGS = ("raw", "gzip", "gz", "hex", *_TEXT, *bzip2.ENCODINGS)  # of NRRD
_READERS = {
    **dict.fromkeys((".nrrd", ".nhdr"), "NrrdImageIO"),
    **dict.fromkeys((".mha", ".mhd"), "MetaImageIO"),
    ".nii": "NiftiImageIO",
}


@contextlib.contextmanager
def _utf8_names() -> Iterator[None]:
    """SimpleITK gives C its file names in UTF-8, which Windows would otherwise read in its own code page."""
    if sys.platform != "win32":
        yield
        return
    configure = ctypes.cdll.ucrtbase._configthreadlocale
    scope, before = configure(_LOCALE_FOR_THIS_THREAD), locale.setlocale(locale.LC_CTYPE)
    try:
        locale.setlocale(locale.LC_CTYPE, ".UTF8")
        yield
    finally:
        locale.setlocale(locale.LC_CTYPE, before)
        configure(scope)


def _name(path: Path) -> str:
    try:
        return str(path).encode().decode()
    except UnicodeError:  # on which SimpleITK would abort the process
        raise BadScan(path, "this format needs a name that is valid UTF-8") from None


def _kind(path: Path) -> str:
    return _READERS[path.suffix.lower()]


@_utf8_names()
def _information(path: Path) -> Any:
    """A reader that has the header."""
    reader = sitk.ImageFileReader()
    reader.SetImageIO(_kind(path))
    reader.SetFileName(_name(path))
    reader.ReadImageInformation()
    return reader


def grid_of(reader: Any) -> Grid:
    """Of a reader or an image."""
    rank, affine = reader.GetDimension(), numpy.eye(4)
    affine[:3, :3] = numpy.reshape(reader.GetDirection(), (rank, rank))[:3, :3] * reader.GetSpacing()[:3]
    affine[:3, 3] = reader.GetOrigin()[:3]
    return Grid(reader.GetSize()[:3], reader.GetSpacing()[:3], LPS_TO_RAS @ affine)


def _as_stated(path: Path, grid: Grid) -> Grid:
    """ITK ignores units, and makes up an orientation for a NRRD file that has none."""
    name, is_nrrd = units.stated(path), text_headers.is_nrrd(path)
    unit = units.millimetres_in(name) or 1.0
    space = field(text_headers.read(path), "space")
    is_oriented = not is_nrrd or space.startswith(("left", "right", "ras", "las", "lps"))
    spacing, affine = tuple(unit * each for each in grid.spacing), numpy.diag([unit] * 3 + [1]) @ grid.affine
    unit_names = {} if units.millimetres_in(name) == 1 else {_kind(path): name}
    has_voxel_size = units.has_lengths(path) and name not in units.NO_LENGTHS
    return Grid(
        grid.size, spacing, affine, is_oriented, unit=unit, unit_names=unit_names, has_voxel_size=has_voxel_size
    )


def read_grid(path: Path) -> Grid:
    return _as_stated(path, grid_of(_information(path)))


@_utf8_names()
def read(path: Path, most_voxels: int) -> Scan:
    encoding = field(text_headers.read(path), "encoding") if text_headers.is_nrrd(path) else ""
    if encoding and encoding not in _ENCODINGS:
        raise BadScan(path, f'its encoding "{encoding[:40]}" is none of raw, gzip, bzip2, ascii and hex')
    with open(path, "rb"):  # ITK would not say why it cannot
        reader = _information(path)
    components = reader.GetNumberOfComponents()
    check_size(path, [*reader.GetSize(), components] if components > 1 else reader.GetSize(), most_voxels)
    one_voxel = sitk.GetArrayFromImage(sitk.Image([1, 1], reader.GetPixelID(), components))
    if reader.GetDimension() < 3 or one_voxel.dtype.kind not in "iuf":
        raise BadScan(path, f"it is not a 3D scan of real numbers: it has {by(reader.GetSize())} voxels")
    grid, count = _as_stated(path, grid_of(reader)), math.prod(reader.GetSize())
    if not is_invertible(grid.affine):
        raise BadScan(path, "its header gives no valid voxel size")
    if encoding in bzip2.ENCODINGS:
        with bzip2.unpacked(path, count * one_voxel.nbytes) as copy:
            image = _information(copy).Execute()
    else:
        _check_voxels(path, count, one_voxel.nbytes)
        image = reader.Execute()
    unknown = [name for name in grid.unit_names.values() if not units.millimetres_in(name)]
    outcome = ", so its lengths and volumes are taken as in mm" if grid.has_voxel_size else " as a length"
    notes = tuple(f'its unit "{name}" is unknown{outcome}' for name in unknown)
    voxels = sitk.GetArrayViewFromImage(image)
    voxels = numpy.moveaxis(voxels, -1, 0) if components > 1 else voxels
    with numpy.errstate(over="ignore"):
        return Scan(voxels.astype(numpy.float32, order="C").reshape(-1, *grid.size[::-1]), grid, notes)


def _check_voxels(path: Path, count: int, bytes_each: int) -> None:
    """ITK takes the memory first, and reads a damaged compressed stream without complaint."""
    header, detached = text_headers.read(path), text_headers.data_files(path)
    is_text = field(header, "encoding") in _TEXT or field(header, "BinaryData")[:1] in ("f", "0")
    needed = count * (1 if is_text else 2 * bytes_each if field(header, "encoding") == "hex" else bytes_each)
    if not detached:
        check_length(path, needed, _held(path, header, len(header)))
    for each in detached:
        source = f"{path} ({each.name})" if len(detached) > 1 else path
        check_length(source, needed // len(detached), _held(each, header, 0))


def _held(path: Path, header: bytes, start: int) -> int:
    """The bytes of voxels in one file, once unpacked."""
    # For a data file that is absent, MetaImage takes one with a further ending, as compressed.
    was_packed = path.suffix in (".gz", ".Z") and Path(field(header, "ElementDataFile")).name == path.stem.lower()
    with open(path, "rb") as file:
        start = file.seek(max(int(field(header, "HeaderSize") or 0), start))
        if field(header, "encoding") in ("gzip", "gz"):
            for _ in range(int(field(header, "line ?skip") or 0)):
                file.readline()
            return streams.gzip_length(file)
        if was_packed or field(header, "CompressedData")[:1] in ("t", "1"):
            return streams.zlib_length(file, int(field(header, "CompressedDataSize") or 0))
        return max(file.seek(0, 2) - start, 0)


def reading_of(grid: Grid) -> Grid:
    """The grid that ITK reads from a NIfTI header that states several, if it reads any."""
    return grid if grid.header is None or nifti.states_one_grid(grid) else reading_of_header(grid)


def reading_of_header(grid: Grid) -> Grid:
    """With the voxel size and the affine that ITK reads from its NIfTI header, if ITK opens that."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "header.nii")
        path.write_bytes(nifti.header_for(grid, grid.size[::-1], numpy.uint8))
        try:
            theirs = grid_of(_information(path))
        except RuntimeError:
            return grid
    return grid._replace(spacing=theirs.spacing, affine=theirs.affine)


def _directions(grid: Grid) -> list[float]:
    axes = (LPS_TO_RAS @ grid.affine)[:3, :3]
    return (axes / numpy.linalg.norm(axes, axis=0)).flatten().tolist()


def axis_codes(grid: Grid) -> str:
    return sitk.DICOMOrientImageFilter_GetOrientationFromDirectionCosines(_directions(grid))


def placement(grid: Grid, unit: float = 1.0) -> dict[str, list[float]]:
    affine = (LPS_TO_RAS @ grid.affine)[:3] / unit
    spacing = numpy.linalg.norm(affine[:, :3], axis=0).tolist()
    return {"spacing": spacing, "direction": _directions(grid), "origin": affine[:, 3].tolist()}


def _drop_made_up(path: Path, grid: Grid, place: Mapping[str, list[float]]) -> None:
    """ITK writes an orientation and a voxel size even if the scan had none. It reads the same grid without them."""
    header = stated = text_headers.read(path)
    lengths = ["nan" if math.isclose(each, 1, rel_tol=1e-6) else repr(each) for each in place["spacing"]]
    is_sizeless = not grid.has_voxel_size and set(lengths) == {"nan"}
    is_unplaced = not any(place["origin"]) and place["direction"] == numpy.eye(3).flatten().tolist()
    if not text_headers.is_nrrd(path):
        header = re.sub(rb"\nElementSpacing =.*", b"", header) if is_sizeless else header
    elif not grid.is_oriented and not grid.has_voxel_size and is_unplaced:
        spacings = "" if is_sizeless else f"\nspacings: {' '.join(lengths)}"
        header = re.sub(rb"\nspace directions:.*", spacings.encode(), header)
        header = re.sub(rb"\nspace( origin)?:.*", b"", header).replace(b"\nspace units:", b"\nunits:")
    elif not grid.is_oriented:
        header = re.sub(rb"\nspace:.*", b"\nspace dimension: 3", header)
    if header != stated:
        path.write_bytes(header + path.read_bytes()[len(stated) :])


@_utf8_names()
def write(path: Path, labels: numpy.ndarray, grid: Grid, fields: Mapping[str, str] = {}) -> None:
    """In millimetres, except that the scan's own format keeps its unit. `fields` are added to the header."""
    image, grid = sitk.GetImageFromArray(labels), reading_of(grid)
    unit_name = grid.unit_names.get(_kind(path))
    place = placement(grid, grid.unit if unit_name else 1.0)
    image.SetSpacing(place["spacing"])
    image.SetDirection(place["direction"])
    image.SetOrigin(place["origin"])
    for name, value in fields.items():
        image.SetMetaData(name, value)
    try:
        sitk.WriteImage(image, _name(path), True)
        if unit_name:
            units.state(path, unit_name)
        if not fields:  # a Slicer segmentation needs its space
            _drop_made_up(path, grid, place)
        is_whole = numpy.array_equal(sitk.GetArrayFromImage(sitk.ReadImage(str(path))), labels)
    except RuntimeError:
        is_whole = False
    if not is_whole:  # ITK does not report every failed write
        raise OSError("it did not read back; the disk may be full")
