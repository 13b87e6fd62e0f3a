"""`load`: reads only this rank's part of a volume."""

import os
from pathlib import Path
from typing import Any

import numpy
import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from voxboost.core.messages import cause
from voxboost.distributed.entrance import distributed
from voxboost.distributed.team import Team


def load(source: Any, mesh: DeviceMesh, dtype: torch.dtype = torch.float32) -> DTensor:
    """A DTensor [N, C, D, H, W], cut as `shard` expects. Call it on every rank.

    Args:
        source: A `.npy` or NIfTI file, or anything with a shape and slicing, such as an HDF5 or Zarr array.
            It may lack the batch dimension, and then the channels too. NIfTI has its channels last.
    """
    team, shape, local, problem = Team(mesh), None, None, None
    try:
        array, channels_last = _open(source)
        shape = _shape(array.shape, channels_last)
        local = _converted(_read(array, team.slices(shape), channels_last), team.device, dtype)
    except Exception as error:  # the other ranks must hear of it
        problem = f"cannot load {source if isinstance(source, (str, os.PathLike)) else 'the volume'}: {cause(error)}"
    team.agree("loading", "", problem)
    assert shape is not None and local is not None
    team.agree("the volume's shape", str(list(shape)))
    return distributed(local, shape, team)


def _open(source: Any) -> tuple[Any, bool]:
    if not isinstance(source, (str, os.PathLike)):
        return source, False
    if Path(source).suffix.lower() == ".npy":
        return numpy.load(source, mmap_mode="r"), False
    import nibabel

    image: Any = nibabel.load(source)
    return image.dataobj, True


def _shape(stored: tuple[int, ...], channels_last: bool) -> torch.Size:
    if not 3 <= len(stored) <= (4 if channels_last else 5):
        raise ValueError(f"its shape {list(stored)} is not that of a volume")
    ordered = (*stored[3:], *stored[:3]) if channels_last else tuple(stored)
    return torch.Size((1,) * (5 - len(ordered)) + ordered)


def _read(array: Any, part: tuple[slice, ...], channels_last: bool) -> torch.Tensor:
    size, missing = [each.stop - each.start for each in part], 5 - len(array.shape)
    if 0 in size:
        return torch.empty(size)
    values = array[(*part[2:], *part[missing:2]) if channels_last else part[missing:]]
    if not isinstance(values, torch.Tensor):
        values = numpy.asarray(values)
        values = torch.from_numpy(values.astype(values.dtype.newbyteorder("="), order="C"))
    values = values.movedim(-1, 0) if channels_last and missing == 1 else values
    return values.detach().reshape(size)


def _converted(values: torch.Tensor, device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    if values.is_complex() and not dtype.is_complex:
        raise ValueError("its voxels are complex")
    if not values.isfinite().all():
        raise ValueError("it has NaN or infinite voxels")
    converted = values.to(device, dtype, copy=True, memory_format=torch.contiguous_format)
    if dtype != values.dtype and not converted.isfinite().all():
        raise ValueError(f"it has voxels that are too large for {dtype}")
    return converted
