"""A dataset of an HDF5 file, with the axes that ilastik or HDF5 itself names, and Fiji's voxel size."""

import contextlib
import functools
import json
import os
from pathlib import Path
from typing import Any

import h5py
import numpy

from voxboost.blocks.places import open_dataset
from voxboost.scans.scan import BadScan, by, check_length
from voxboost.scans.stores.description import Description, Length, Selection, letters_for, named


def _volumes(group: Any) -> dict[str, Any]:
    """By their names, of which each counts once. Links to other files are followed."""
    names: list[str] = []
    group.visit_links(names.append)
    items = {group.get(name): f"{group.name.rstrip('/')}/{name}" for name in reversed(names)}
    return {name: item for item, name in reversed(items.items()) if isinstance(item, h5py.Dataset) and item.ndim >= 3}


def _chosen(path: Path, file: Any, name: str | None) -> Any:
    item = file.get(name or "/")
    if isinstance(item, h5py.Dataset):
        return item
    volumes = _volumes(file if item is None else item)
    if item is not None and len(volumes) == 1:
        return next(iter(volumes.values()))
    choices = named([f"{own} ({by(each.shape)})" for own, each in sorted(volumes.items())])
    cause = f"it has no dataset {name}" if item is None else "it holds several volumes"
    raise BadScan(path, f"{cause}: pick one with --dataset, from {choices}" if volumes else "it holds no volume")


def describe(path: Path, selection: Selection) -> Description:
    with open(path, "rb"):  # for a plain error if it cannot be
        if not h5py.is_hdf5(path):
            raise BadScan(path, "it is not an HDF5 file")
    with h5py.File(path.resolve(), "r", locking=False) as file:
        dataset = _chosen(path, file, selection.dataset)
        _check_filters(path, dataset)
        others = _other_files(path, dataset)
        return Description(
            functools.partial(open_dataset, dataset.file.filename, dataset.name),
            dataset.shape,
            dataset.dtype,
            letters_for([each.label for each in dataset.dims], dataset.ndim) or _ilastiks_axes(dataset),
            [path, *others],
            _lengths(dataset),
            chunks=dataset.chunks,
            name=dataset.name,
            stored_bytes=None if others else dataset.id.get_storage_size(),
        )


def _check_filters(path: Path, dataset: Any) -> None:
    options = dataset.id.get_create_plist()
    for code, _, _, name in map(options.get_filter, range(options.get_nfilters())):
        if not h5py.h5z.filter_avail(code):
            advice = "set HDF5_PLUGIN_PATH to a folder that has it, such as hdf5plugin's"
            raise BadScan(path, f"HDF5 lacks its compression, {name.decode(errors='replace') or code}: {advice}")


def _other_files(path: Path, dataset: Any) -> list[Path]:
    """HDF5 reads zeros for whatever it cannot find in them."""
    home, others = Path(dataset.file.filename), set[Path]()
    for source in dataset.virtual_sources() if dataset.is_virtual else ():
        other = home if source.file_name == "." else home.parent / source.file_name
        if not other.is_file():
            raise BadScan(path, f"its voxels lie in other files, and {other} is missing")
        with h5py.File(other, "r", locking=False) as file:
            if not isinstance(file.get(source.dset_name), h5py.Dataset):
                raise BadScan(path, f"its voxels lie in {other}, which lacks the dataset {source.dset_name}")
        others.add(other)
    left = dataset.nbytes
    for name, offset, length in dataset.external or ():
        check_length(name, min(left, length), os.path.getsize(name) - offset)
        left -= min(left, length)
        others.add(Path(name))
    return sorted(others if os.path.samefile(home, path) else others | {home})


def _ilastiks_axes(dataset: Any) -> str | None:
    with contextlib.suppress(KeyError, TypeError, ValueError):
        return letters_for([each["key"] for each in json.loads(dataset.attrs["axistags"])["axes"]], dataset.ndim)
    return None


def _lengths(dataset: Any) -> list[Length]:
    sizes = numpy.ravel(dataset.attrs.get("element_size_um", ()))
    if len(sizes) != 3 or sizes.dtype.kind not in "iuf" or not (sizes > 0).all():
        return [Length()] * 3
    return [Length(float(str(each)), "micrometer") for each in sizes]  # float32's own digits
