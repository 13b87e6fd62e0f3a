"""NRRD, MetaImage and DICOM series."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy
import SimpleITK

from voxboost.volume.scans.scan import BadScan, Grid, Scan, Series, check_size, is_dicom, start_of

sitk: Any = SimpleITK
sitk.ProcessObject.SetGlobalWarningDisplay(False)

_READERS = {".nrrd": "NrrdImageIO", ".nhdr": "NrrdImageIO", ".mha": "MetaImageIO", ".mhd": "MetaImageIO"}
_TO_RAS = numpy.diag([-1.0, -1, 1, 1])  # ITK counts towards the left and the posterior
_POSITION, _SOP_CLASS = "0020|0032", "0008|0016"


def _information(path: Path, kind: str) -> Any:
    reader = sitk.ImageFileReader()
    reader.SetImageIO(kind)
    reader.SetFileName(str(path))
    reader.ReadImageInformation()
    return reader


def _grid(image: Any) -> Grid:
    """Of an image, or of a reader that has its header."""
    rank, affine = image.GetDimension(), numpy.eye(4)
    affine[:3, :3] = numpy.reshape(image.GetDirection(), (rank, rank))[:3, :3] * image.GetSpacing()[:3]
    affine[:3, 3] = image.GetOrigin()[:3]
    return Grid(image.GetSize()[:3], image.GetSpacing()[:3], _TO_RAS @ affine)


def read_grid(path: Path) -> Grid:
    return _grid(_information(path, _READERS[path.suffix.lower()]))


def read(source: Path | Series, most_voxels: int) -> Scan:
    files = source.files if isinstance(source, Series) else [source]
    reader = _information(files[0], "GDCMImageIO" if isinstance(source, Series) else _READERS[source.suffix.lower()])
    components = reader.GetNumberOfComponents()
    check_size(source, [*reader.GetSize(), *(count for count in (len(files), components) if count > 1)], most_voxels)
    if len(files) > 1:
        reader = sitk.ImageSeriesReader()
        reader.SetFileNames(list(map(str, files)))
        reader.MetaDataDictionaryArrayUpdateOn()
    image = reader.Execute()
    voxels = sitk.GetArrayViewFromImage(image)
    if image.GetDimension() < 3 or voxels.dtype.kind not in "iuf" or (isinstance(source, Series) and len(voxels) < 2):
        raise BadScan(
            source, f"it is not a 3D scan of real numbers: it has {'×'.join(map(str, image.GetSize()))} voxels"
        )
    voxels = numpy.moveaxis(voxels, -1, 0) if components > 1 else voxels
    grid = _grid(image) if len(files) == 1 else _stacked(source, _grid(image), reader)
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
    """Each series' identifier and slices."""
    reader = sitk.ImageSeriesReader
    found = {name: reader.GetGDCMSeriesFileNames(str(folder), name) for name in reader.GetGDCMSeriesIDs(str(folder))}
    listed = {Path(file).name for files in found.values() for file in files}
    strays = [path for path in sorted(folder.iterdir()) if path.name not in listed and is_dicom(path)]
    for name, files in found.items():
        # The listing leaves out a slice that is cut short. Put back, it makes reading fail by name.
        kind = _information(Path(files[0]), "GDCMImageIO").GetMetaData(_SOP_CLASS).strip("\0 ").encode()
        damaged = [path for path in strays if kind in start_of(path)]
        yield name, Series((*damaged, *map(Path, files)))


def write(path: Path, labels: numpy.ndarray, grid: Grid) -> None:
    image, affine = sitk.GetImageFromArray(labels), _TO_RAS @ grid.affine
    spacing = numpy.linalg.norm(affine[:3, :3], axis=0)
    image.SetSpacing(spacing.tolist())
    image.SetDirection((affine[:3, :3] / spacing).flatten().tolist())
    image.SetOrigin(affine[:3, 3].tolist())
    try:
        sitk.WriteImage(image, str(path), True)
        is_whole = numpy.array_equal(sitk.GetArrayFromImage(sitk.ReadImage(str(path))), labels)
    except RuntimeError:
        is_whole = False
    if not is_whole:  # ITK does not report every failed write
        raise OSError("it did not read back; the disk may be full")
