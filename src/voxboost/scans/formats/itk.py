"""NRRD, MetaImage and DICOM series."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy
import SimpleITK

from voxboost.scans.scan import BadScan, Grid, Scan, Series, check_size, is_dicom, start_of

sitk: Any = SimpleITK
sitk.ProcessObject.SetGlobalWarningDisplay(False)

_READERS = {".nrrd": "NrrdImageIO", ".nhdr": "NrrdImageIO", ".mha": "MetaImageIO", ".mhd": "MetaImageIO"}
_TO_RAS = numpy.diag([-1.0, -1, 1, 1])  # ITK counts towards the left and the posterior
_MILLIMETRES = {"m": 1000.0, "cm": 10.0, "um": 1e-3, "micron": 1e-3, "micrometer": 1e-3, "nm": 1e-6}
_POSITION = "0020|0032"
_SHORTEST_HEADER = 256  # bytes, within which a DICOM file names its class
_IMAGE_CLASS = re.compile(rb"1\.2\.840\.10008\.5\.1\.4\.1\.1\.(2|4|7|128)[^.\d]")  # CT, MR, captures and PET


def _name(path: Path) -> str:
    try:
        return str(path).encode().decode()
    except UnicodeError:  # on which SimpleITK would abort the process
        raise BadScan(path, "this format needs a name that is valid UTF-8") from None


def _kind(source: Path | Series) -> str:
    return "GDCMImageIO" if isinstance(source, Series) else _READERS[source.suffix.lower()]


def _information(source: Path | Series) -> Any:
    """A reader that has the header of the first file."""
    reader = sitk.ImageFileReader()
    reader.SetImageIO(_kind(source))
    reader.SetFileName(_name(source.files[0] if isinstance(source, Series) else source))
    reader.ReadImageInformation()
    return reader


def _grid(image: Any) -> Grid:
    """Of an image, or of a reader that has its header."""
    rank, affine = image.GetDimension(), numpy.eye(4)
    affine[:3, :3] = numpy.reshape(image.GetDirection(), (rank, rank))[:3, :3] * image.GetSpacing()[:3]
    affine[:3, 3] = image.GetOrigin()[:3]
    return Grid(image.GetSize()[:3], image.GetSpacing()[:3], _TO_RAS @ affine)


def _as_stated(source: Path | Series, grid: Grid) -> Grid:
    """ITK ignores a NRRD file's units, and makes up an orientation for one that has none."""
    if isinstance(source, Series) or _kind(source) != "NrrdImageIO":
        return grid
    with open(source, "rb") as file:
        header = (
            re.split(rb"\n\r?\n", file.read(1 << 20))[0].decode("latin-1").replace("\xc2\xb5", "u").replace("\xb5", "u")
        )
    unit = re.search(r'^(?:space )?units: *(?:"" *)?"(\w+)"', header, re.MULTILINE)
    scale = _MILLIMETRES.get(unit[1].lower().removesuffix("s") if unit else "mm", 1.0)
    is_oriented = bool(re.search(r"^space: *(left|right|RAS|LAS|LPS)", header, re.MULTILINE | re.IGNORECASE))
    return Grid(
        grid.size,
        tuple(scale * each for each in grid.spacing),
        numpy.diag([scale] * 3 + [1]) @ grid.affine,
        is_oriented,
    )


def read_grid(path: Path) -> Grid:
    return _as_stated(path, _grid(_information(path)))


def read(source: Path | Series, most_voxels: int) -> Scan:
    files = source.files if isinstance(source, Series) else [source]
    reader = _information(source)
    components = reader.GetNumberOfComponents()
    check_size(source, [*reader.GetSize(), *(count for count in (len(files), components) if count > 1)], most_voxels)
    if len(files) > 1:
        reader = sitk.ImageSeriesReader()
        reader.SetFileNames(list(map(_name, files)))
        reader.MetaDataDictionaryArrayUpdateOn()
        if components == 1:  # or else all slices get the first one's type, though each has its own slope
            reader.SetOutputPixelType(sitk.sitkFloat32)
    image = reader.Execute()
    voxels = sitk.GetArrayViewFromImage(image)
    if image.GetDimension() < 3 or voxels.dtype.kind not in "iuf" or (isinstance(source, Series) and len(voxels) < 2):
        raise BadScan(
            source, f"it is not a 3D scan of real numbers: it has {'×'.join(map(str, image.GetSize()))} voxels"
        )
    voxels = numpy.moveaxis(voxels, -1, 0) if components > 1 else voxels
    grid = _as_stated(source, _grid(image)) if len(files) == 1 else _stacked(source, _grid(image), reader)
    with numpy.errstate(over="ignore"):
        return Scan(voxels.astype(numpy.float32, order="C").reshape(-1, *grid.size[::-1]), grid)


def _stacked(source: object, grid: Grid, reader: Any) -> Grid:
    """ITK assumes even steps at right angles to the slices, so check the first, and allow for a tilted gantry."""
    positions = numpy.array([reader.GetMetaData(i, _POSITION).split("\\") for i in range(grid.size[2])], dtype=float)
    steps = numpy.diff(positions, axis=0)
    step, lengths = steps.mean(0), numpy.linalg.norm(steps, axis=1)
    if numpy.linalg.norm(steps - step, axis=1).max() >= numpy.linalg.norm(step) / 10:
        raise BadScan(
            source, f"its slices are from {lengths.min():g} to {lengths.max():g} mm apart: some are missing or repeated"
        )
    affine = grid.affine.copy()
    affine[:3, 2] = _TO_RAS[:3, :3] @ step
    return grid._replace(affine=affine)


def series_in(folder: Path) -> Iterator[tuple[str, Series]]:
    """Each series' identifier and slices. The listing leaves out damaged ones: put back, they make reading fail."""
    reader, found = sitk.ImageSeriesReader, {}
    with contextlib.suppress(BadScan):
        found = {
            name: reader.GetGDCMSeriesFileNames(str(folder), name) for name in reader.GetGDCMSeriesIDs(_name(folder))
        }
    listed = {Path(file).name for files in found.values() for file in files}
    damaged = [path for path in sorted(folder.iterdir()) if path.name not in listed and _may_be_a_slice(path)]
    for name, files in found.items() or [("", ())] * bool(damaged):
        yield name, Series((*damaged, *map(Path, files)))


def _may_be_a_slice(path: Path) -> bool:
    """As opposed to a report, a directory or a file that is not DICOM."""
    if path.name.startswith(".") or not path.is_file():
        return False
    start = start_of(path)
    if len(start) < _SHORTEST_HEADER:
        return path.suffix.lower() == ".dcm" or not start[:128].strip(b"\0")
    return is_dicom(path) and bool(_IMAGE_CLASS.search(start))


def write(path: Path, labels: numpy.ndarray, grid: Grid) -> None:
    image, affine = sitk.GetImageFromArray(labels), _TO_RAS @ grid.affine
    spacing = numpy.linalg.norm(affine[:3, :3], axis=0)
    image.SetSpacing(spacing.tolist())
    image.SetDirection((affine[:3, :3] / spacing).flatten().tolist())
    image.SetOrigin(affine[:3, 3].tolist())
    try:
        sitk.WriteImage(image, _name(path), True)
        is_whole = numpy.array_equal(sitk.GetArrayFromImage(sitk.ReadImage(str(path))), labels)
    except RuntimeError:
        is_whole = False
    if not is_whole:  # ITK does not report every failed write
        raise OSError("it did not read back; the disk may be full")
