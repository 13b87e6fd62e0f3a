"""Scans in memory: nibabel's and SimpleITK's images, MONAI's MetaTensors, and bare arrays and tensors."""

import contextlib
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import nibabel
import numpy
import torch

from voxboost.scans.formats import analyze_mgh, assembly, nifti, units, voxel_sizes
from voxboost.scans.scan import LPS_TO_RAS, BadScan, Grid, Scan, by, check_size

_KINDS = "a nibabel or SimpleITK image, a MetaTensor, a NumPy array or a tensor"


def read(
    image: Any,
    most_voxels: int,
    reading: assembly.Reading = assembly.as_stated,
    voxel_size: Sequence[float] | None = None,
) -> Scan:
    """One image, or a list of one for each channel. An array is [i, j, k] or [channels, i, j, k], or a picture [i, j].

    The scan shares no memory with the image.
    """
    is_list = isinstance(image, (list, tuple))
    images = list(image) if is_list else [image]
    if not images:
        raise ValueError("the list of channels is empty")
    sources = [f"image {place}" for place in range(len(images))] if is_list else ["the image"]
    scans = (
        assembly.checked(source, _read_one(source, each, most_voxels), reading, voxel_size)
        for source, each in zip(sources, images, strict=True)
    )
    return assembly.joined(sources, scans)


def like(image: Any, labels: numpy.ndarray, grid: Grid) -> Any:
    """Labels [k, j, i] as the kind of object that `read` was given. Only a MetaTensor keeps an axis of channels."""
    image = image[0] if isinstance(image, (list, tuple)) else image
    if isinstance(image, nibabel.spatialimages.SpatialImage):
        return _like_nibabel(image, labels.T.copy(order="F"), grid)
    if _is_simpleitk(image):
        return _like_simpleitk(image, labels, grid)
    values = numpy.array(labels.T[..., 0] if _rank(image) == 2 else labels.T, order="C")
    if not isinstance(image, torch.Tensor):
        return values
    # torch can do little with unsigned types of over 8 bits.
    tensor = torch.from_numpy(values.astype(numpy.int32) if values.itemsize > 1 else values).to(image.device)
    if not _is_meta_tensor(image):
        return tensor
    source: Any = image
    affine = source.affine.clone()
    if grid.has_voxel_size and _is_unplaced(source):
        affine = torch.diag(torch.tensor([*grid.spacing, 1], dtype=torch.float64))
    meta = {"space": source.meta["space"]} if "space" in source.meta else {}
    return type(source)(tensor[None] if image.ndim > tensor.ndim else tensor, affine=affine, meta=meta)


def _is_simpleitk(image: Any) -> bool:
    return "SimpleITK" in sys.modules and isinstance(image, sys.modules["SimpleITK"].Image)


def _is_meta_tensor(image: Any) -> bool:
    return isinstance(image, torch.Tensor) and hasattr(image, "affine") and hasattr(image, "meta")


def _read_one(source: str, image: Any, most_voxels: int) -> Scan:
    if isinstance(image, nibabel.spatialimages.SpatialImage):
        return _of_nibabel(source, image, most_voxels)
    if _is_simpleitk(image):
        return _of_simpleitk(source, image, most_voxels)
    if isinstance(image, (numpy.ndarray, torch.Tensor)):
        return _of_array(source, image, most_voxels)
    raise TypeError(f"{source} is of type {type(image).__name__}, and not {_KINDS}")


def _copied(source: str, values: numpy.ndarray, grid: Grid) -> numpy.ndarray:
    """Of an array [..., k, j, i]."""
    if values.dtype.kind not in "biuf":
        raise BadScan(source, f"its voxels are {values.dtype}, not real numbers")
    with numpy.errstate(over="ignore"):  # which the check for infinities reports
        return numpy.array(values, numpy.float32, order="C").reshape(-1, *grid.size[::-1])


def _rank(array: Any) -> int:
    """The count of its axes in space. Only its metadata tells a picture [channels, i, j] from a volume."""
    if _is_meta_tensor(array) and array.ndim == 3 and len(array.meta.get("spatial_shape", "ijk")) == 2:
        return 2
    return min(array.ndim, 3)


def _of_array(source: str, array: Any, most_voxels: int) -> Scan:
    if not 2 <= array.ndim <= 4:
        raise BadScan(source, f"its shape is {list(array.shape)}, and not [i, j, k] or [channels, i, j, k]")
    check_size(source, array.shape, most_voxels, "it has")
    rank, values = _rank(array), array
    if isinstance(array, torch.Tensor):
        tensor = array.as_subclass(torch.Tensor).detach().cpu()
        values = (tensor.float() if tensor.is_floating_point() else tensor).numpy(force=True)
    elif numpy.ma.is_masked(array):
        raise BadScan(source, "it has masked voxels: fill them first")
    values = numpy.asarray(values)[..., None] if rank == 2 else numpy.asarray(values)
    grid = voxel_sizes.unplaced(values.shape[-3:])._replace(is_picture=rank == 2)
    if _is_meta_tensor(array) and rank == 3 and not _is_unplaced(array):
        grid = _grid_of_meta_tensor(source, array, grid.size)
    return Scan(_copied(source, values.swapaxes(-1, -3), grid), grid)


def _is_unplaced(tensor: Any) -> bool:
    """MONAI gives the identity to a tensor that has no affine."""
    return "original_affine" not in tensor.meta and numpy.array_equal(tensor.affine.cpu(), numpy.eye(4))


def _grid_of_meta_tensor(source: str, tensor: Any, size: tuple[int, ...]) -> Grid:
    affine = tensor.affine.detach().cpu().double().numpy().copy()
    if affine.shape != (4, 4):
        raise BadScan(source, f"its affine is {by(affine.shape)}, and not 4×4")
    if tensor.meta.get("space") == "LPS":
        affine = LPS_TO_RAS @ affine
    meta, lengths = tensor.meta, numpy.linalg.norm(affine[:3, :3], axis=0)
    is_oriented = bool(int(meta.get("qform_code", 1)) or int(meta.get("sform_code", 1)))
    # The header's sizes are free of a rotation's rounding, which could change a resampled shape.
    stated = numpy.asarray(meta.get("pixdim", ()), float).ravel()[1:4]
    if len(stated) == 3 and numpy.allclose(stated, lengths, rtol=1e-6, atol=0):
        lengths = stated
    unit = nifti.millimetres_in(int(meta.get("xyzt_units", 0)))
    return Grid(size, tuple((lengths * unit).tolist()), numpy.diag([unit] * 3 + [1]) @ affine, is_oriented, unit=unit)


def _of_nibabel(source: str, image: Any, most_voxels: int) -> Scan:
    if not isinstance(image, (nibabel.AnalyzeImage, nibabel.MGHImage)):
        raise BadScan(source, f"it is a {type(image).__name__}, and not NIfTI, MGH or Analyze")
    nifti.check_volume(source, image, most_voxels)
    try:
        values = numpy.asarray(image.dataobj, numpy.float32 if nibabel.is_proxy(image.dataobj) else None)
    except (OSError, EOFError) as error:
        raise BadScan(source, f"its voxels cannot be read from {image.get_filename()}: {error}") from None
    grid = _grid_of_nibabel(image)
    return Scan(_copied(source, values.T, grid), grid)


def _grid_of_nibabel(image: Any) -> Grid:
    # As on saving it, this brings a copy of the header in line with the affine.
    own = type(image)(image.dataobj, image.affine, image.header)
    stored = _stored_header(image, own.header)
    if isinstance(image, nibabel.Nifti1Pair):
        grid = nifti.grid_of(own, own.header if stored is None else stored)
    else:
        grid = analyze_mgh.grid_of(own, own.header if stored is None else stored, _has_own_orientation(image, stored))
    if image.affine is None and not grid.is_oriented and set(grid.spacing) == {1}:
        return grid._replace(has_voxel_size=False)
    return grid


def _stored_header(image: Any, header: Any) -> Any:
    """The header in the image's file, if the image still has it. nibabel mends it, and makes a missing size 1 mm."""
    holder = image.file_map.get("header") or image.file_map["image"]
    with contextlib.suppress(Exception):  # the file may be gone
        stored = analyze_mgh.unmended_header(Path(holder.filename), type(header))
        mended = type(header)(stored.binaryblock)
        if mended.get_zooms()[:3] == header.get_zooms()[:3] and nifti.places_alike(mended, header):
            return stored
    return None


def _has_own_orientation(image: Any, stored: Any) -> bool:
    """For MGH and Analyze, to which nibabel gives a default."""
    if image.affine is None:
        return False
    if not numpy.allclose(image.affine, image.header.get_best_affine(), atol=1e-4):
        return True
    if isinstance(image, nibabel.MGHImage):
        return stored is None or bool(stored["goodRASFlag"])
    return bool(image.get_filename()) and Path(image.get_filename()).with_suffix(".mat").is_file()


def _like_nibabel(image: Any, labels: numpy.ndarray, grid: Grid) -> Any:
    if isinstance(image, nibabel.Nifti1Pair):
        kind = nibabel.Nifti2Header if isinstance(image.header, nibabel.Nifti2Header) else nibabel.Nifti1Header
        header = kind(nifti.header_for(grid, labels.T.shape, labels.dtype)[: kind.sizeof_hdr])
        header["vox_offset"] = 0
        is_same = image.affine is not None and numpy.allclose(header.get_best_affine(), image.affine, atol=1e-4)
        return type(image)(labels, image.affine if is_same else header.get_best_affine(), header)
    # Neither format holds every unsigned type.
    return type(image)(labels.astype(numpy.int32) if labels.itemsize > 1 else labels, grid.affine)


def _of_simpleitk(source: str, image: Any, most_voxels: int) -> Scan:
    from voxboost.scans.formats import itk

    components, rank = image.GetNumberOfComponentsPerPixel(), image.GetDimension()
    check_size(source, [*image.GetSize(), components] if components > 1 else image.GetSize(), most_voxels, "it has")
    if rank > 4:
        raise BadScan(source, f"it is not a 3D scan: its size is {by(image.GetSize())}")
    values = itk.sitk.GetArrayViewFromImage(image)
    values = numpy.moveaxis(values, -1, 0) if components > 1 and values.ndim > rank else values
    if rank == 2:
        grid = voxel_sizes.unplaced((*image.GetSize(), 1))._replace(is_picture=True)
    else:
        grid = _as_its_file_states(image, itk.grid_of(image))
    return Scan(_copied(source, values, grid), grid)


def _as_its_file_states(image: Any, grid: Grid) -> Grid:
    """ITK makes up what a file lacks: the identity, and voxels of 1 mm. Its metadata tells some of that."""
    fields = {name: image.GetMetaData(name) for name in image.GetMetaDataKeys()}
    is_unturned = numpy.array_equal(LPS_TO_RAS @ grid.affine, numpy.diag([*grid.spacing, 1]))
    is_default = is_unturned and set(grid.spacing) == {1}
    if "qform_code" in fields:
        is_oriented = any(fields.get(f"{kind}form_code", "0") != "0" for kind in "qs")
        codes = fields.get("xyzt_units", "0")
        return grid._replace(is_oriented=is_oriented, unit=nifti.millimetres_in(int(codes) if codes.isdecimal() else 0))
    if any("|" in name for name in fields):  # DICOM's tags
        return grid._replace(is_dicom=True)
    kind = fields.get("ITK_InputFilterName")
    if "ITK_original_spacing" in fields and kind is None and is_unturned:  # as from TIFF, which has no depth for ITK
        return grid._replace(is_oriented=False, has_voxel_size=grid.spacing[2] != 1)
    space = fields.get("NRRD_space", "")
    is_oriented = kind != "NrrdImageIO" or space.startswith(("left", "right"))
    name = units.normalised(fields.get("ITK_VoxelUnits") or fields.get("NRRD_units[1]") or "mm")
    unit = units.millimetres_in(name) or 1.0
    spacing, affine = tuple(unit * each for each in grid.spacing), numpy.diag([unit] * 3 + [1]) @ grid.affine
    has_voxel_size = (bool(space) or not is_default) and name not in units.NO_LENGTHS
    names = {} if unit == 1 else {str(kind): name}
    return Grid(grid.size, spacing, affine, is_oriented, unit=unit, unit_names=names, has_voxel_size=has_voxel_size)


def _like_simpleitk(image: Any, labels: numpy.ndarray, grid: Grid) -> Any:
    from voxboost.scans.formats import itk

    rank = image.GetDimension()
    made, own = itk.sitk.GetImageFromArray(labels[0] if rank == 2 else labels, isVector=False), slice(min(rank, 3))
    made.SetOrigin(image.GetOrigin()[own])
    made.SetDirection(numpy.reshape(image.GetDirection(), (rank, rank))[own, own].ravel().tolist())
    is_given = grid.has_voxel_size and (rank == 2 or not _as_its_file_states(image, itk.grid_of(image)).has_voxel_size)
    made.SetSpacing([each / grid.unit for each in grid.spacing[own]] if is_given else image.GetSpacing()[own])
    return made
