"""NRRD and MetaImage, and what ITK makes of a NIfTI header."""

import math
import re
import tempfile
from pathlib import Path
from typing import Any

import numpy
import SimpleITK

from voxboost.scans.formats import names, nifti, streams
from voxboost.scans.scan import LPS_TO_RAS, BadScan, Grid, Scan, by, check_length, check_size

sitk: Any = SimpleITK
sitk.ProcessObject.SetGlobalWarningDisplay(False)

_READERS = {
    **dict.fromkeys((".nrrd", ".nhdr"), "NrrdImageIO"),
    **dict.fromkeys((".mha", ".mhd"), "MetaImageIO"),
    ".nii": "NiftiImageIO",
}
_MILLIMETRES = {
    **dict.fromkeys(("m", "meter", "metre"), 1000.0),
    **dict.fromkeys(("cm", "centimeter", "centimetre"), 10.0),
    **dict.fromkeys(("um", "micron", "micrometer", "micrometre"), 1e-3),
    **dict.fromkeys(("nm", "nanometer", "nanometre"), 1e-6),
}
_UNIT_NAMES = {1000.0: "m", 10.0: "cm", 1e-3: "um", 1e-6: "nm"}
_END_OF_HEADER = {"NrrdImageIO": rb"\n\r?\n", "MetaImageIO": rb"(?im)^ElementDataFile *=.*\n"}


def _name(path: Path) -> str:
    try:
        return str(path).encode().decode()
    except UnicodeError:  # on which SimpleITK would abort the process
        raise BadScan(path, "this format needs a name that is valid UTF-8") from None


def _kind(path: Path) -> str:
    return _READERS[path.suffix.lower()]


def _information(path: Path) -> Any:
    """A reader that has the header."""
    reader = sitk.ImageFileReader()
    reader.SetImageIO(_kind(path))
    reader.SetFileName(_name(path))
    reader.ReadImageInformation()
    return reader


def _header(path: Path) -> bytes:
    with open(path, "rb") as file:
        start = file.read(1 << 20)
    end = re.search(_END_OF_HEADER[_kind(path)], start)
    return start[: end.end()] if end else start


def _field(header: bytes, name: str) -> str:
    found = re.search(rf"^{name} *[:=] *(.*)", header.decode("utf-8", "replace"), re.MULTILINE | re.IGNORECASE)
    return found[1].strip().lower() if found else ""


def _grid(reader: Any) -> Grid:
    rank, affine = reader.GetDimension(), numpy.eye(4)
    affine[:3, :3] = numpy.reshape(reader.GetDirection(), (rank, rank))[:3, :3] * reader.GetSpacing()[:3]
    affine[:3, 3] = reader.GetOrigin()[:3]
    return Grid(reader.GetSize()[:3], reader.GetSpacing()[:3], LPS_TO_RAS @ affine)


def _as_stated(path: Path, grid: Grid) -> Grid:
    """ITK ignores a NRRD file's units, and makes up an orientation for one that has none."""
    if _kind(path) != "NrrdImageIO":
        return grid
    header = _header(path)
    stated = re.search(r'"([^"\s]+)"', _field(header, "space units") or _field(header, "units"))
    name = re.sub("[µμ\ufffd]", "u", stated[1]).removesuffix("s") if stated else "mm"  # Latin-1's µ is not UTF-8
    unit = _MILLIMETRES.get(name, 1.0)
    is_oriented = _field(header, "space").startswith(("left", "right", "ras", "las", "lps"))
    spacing, affine = tuple(unit * each for each in grid.spacing), numpy.diag([unit] * 3 + [1]) @ grid.affine
    return Grid(grid.size, spacing, affine, is_oriented, unit=unit)


def read_grid(path: Path) -> Grid:
    return _as_stated(path, _grid(_information(path)))


def read(path: Path, most_voxels: int) -> Scan:
    with open(path, "rb"):  # ITK would not say why it cannot
        reader = _information(path)
    components = reader.GetNumberOfComponents()
    check_size(path, [*reader.GetSize(), components] if components > 1 else reader.GetSize(), most_voxels)
    one_voxel = sitk.GetArrayFromImage(sitk.Image([1, 1], reader.GetPixelID(), components))
    if reader.GetDimension() < 3 or one_voxel.dtype.kind not in "iuf":
        raise BadScan(path, f"it is not a 3D scan of real numbers: it has {by(reader.GetSize())} voxels")
    _check_voxels(path, math.prod(reader.GetSize()), one_voxel.nbytes)
    image, grid = reader.Execute(), _as_stated(path, _grid(reader))
    voxels = sitk.GetArrayViewFromImage(image)
    voxels = numpy.moveaxis(voxels, -1, 0) if components > 1 else voxels
    with numpy.errstate(over="ignore"):
        return Scan(voxels.astype(numpy.float32, order="C").reshape(-1, *grid.size[::-1]), grid)


def _check_voxels(path: Path, count: int, bytes_each: int) -> None:
    """ITK takes the memory first, and reads a damaged compressed stream without complaint."""
    header, detached = _header(path), names.detached_voxels(path)
    if detached and re.match(r"LIST\b|.*%\d*d", detached.name):  # a file for each slice, which ITK checks as it goes
        return
    encoding = _field(header, "encoding")
    with open(detached or path, "rb") as file:
        start = file.seek(0 if detached else len(header))
        if encoding in ("gzip", "gz"):
            for _ in range(int(_field(header, "line ?skip") or 0)):
                file.readline()
            held = streams.gzip_length(file)
        elif _field(header, "CompressedData").startswith(("t", "1")):
            file.seek(max(int(_field(header, "HeaderSize") or 0), start))
            held = streams.zlib_length(file)
        else:
            held = file.seek(0, 2) - start
    is_text = encoding in ("ascii", "txt", "text") or _field(header, "BinaryData").startswith(("f", "0"))
    check_length(path, count * (1 if is_text else bytes_each), held)


def reading_of(grid: Grid) -> Grid:
    """The grid that ITK reads from a NIfTI header that states several, if it reads any."""
    if grid.header is None or nifti.states_one_grid(grid):
        return grid
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "header.nii")
        path.write_bytes(nifti.header_for(grid, grid.size[::-1], numpy.uint8))
        try:
            theirs = _grid(_information(path))
        except RuntimeError:
            return grid
    return grid._replace(spacing=theirs.spacing, affine=theirs.affine)


def _directions(grid: Grid) -> list[float]:
    axes = (LPS_TO_RAS @ grid.affine)[:3, :3]
    return (axes / numpy.linalg.norm(axes, axis=0)).flatten().tolist()


def axis_codes(grid: Grid) -> str:
    return sitk.DICOMOrientImageFilter_GetOrientationFromDirectionCosines(_directions(grid))


def write(path: Path, labels: numpy.ndarray, grid: Grid) -> None:
    """In millimetres, except that NRRD keeps the unit of a NRRD scan."""
    image, grid = sitk.GetImageFromArray(labels), reading_of(grid)
    unit = grid.unit if grid.header is None and _kind(path) == "NrrdImageIO" else 1.0
    affine = (LPS_TO_RAS @ grid.affine)[:3] / unit
    image.SetSpacing(numpy.linalg.norm(affine[:, :3], axis=0).tolist())
    image.SetDirection(_directions(grid))
    image.SetOrigin(affine[:, 3].tolist())
    try:
        sitk.WriteImage(image, _name(path), True)
        if unit != 1:
            _state_unit(path, _UNIT_NAMES[unit])
        is_whole = numpy.array_equal(sitk.GetArrayFromImage(sitk.ReadImage(str(path))), labels)
    except RuntimeError:
        is_whole = False
    if not is_whole:  # ITK does not report every failed write
        raise OSError("it did not read back; the disk may be full")


def _state_unit(path: Path, name: str) -> None:
    """ITK has no way to write it."""
    header, _, voxels = path.read_bytes().partition(b"\n\n")
    path.write_bytes(header + f'\nspace units: "{name}" "{name}" "{name}"\n\n'.encode() + voxels)
