"""Where the array of another library keeps its voxels, and how another process can open it."""

import functools
import mmap
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy
import torch

from voxboost.blocks.raw_files import RawFile


def is_from(library: str, kind: str, array: Any) -> bool:
    """Without importing the library."""
    return isinstance(array, getattr(sys.modules.get(library), kind, ()))


def mapping_of(array: Any) -> numpy.memmap | None:
    """The whole memory map that an array is a view of, if its file holds what it does."""
    while isinstance(array, numpy.ndarray) and not isinstance(array.base, mmap.mmap):
        array = array.base
    return array if isinstance(array, numpy.memmap) and array.mode != "c" and array.filename else None


def _offset_in_file(array: numpy.ndarray, mapping: numpy.memmap) -> int:
    return mapping.offset + array.ctypes.data - mapping.ctypes.data


def _beneath(array: Any) -> Iterator[Any]:
    """The arrays that a Dask array reads. Any other reads itself."""
    if not is_from("dask.array", "Array", array):
        yield array
        return
    for name, layer in getattr(array.dask, "layers", {}).items():
        if name.startswith("original-"):
            yield from layer.values()
        yield from (each for each, _ in getattr(layer, "indices", ()) if hasattr(each, "shape"))


def overlap(volume: Any, out: Any) -> bool:
    return any(_overlap(each, out) for each in _beneath(volume))


def _overlap(first: Any, second: Any) -> bool:
    if first is second:
        return True
    if all(is_from("zarr", "Array", each) for each in (first, second)):
        return _zarr_place(first) == _zarr_place(second)
    if all(is_from("h5py", "Dataset", each) for each in (first, second)):
        return bool(first == second)  # whether they are one object of one file
    if (one := _bytes_in_file(first)) and (other := _bytes_in_file(second)):
        return os.path.samefile(one[0], other[0]) and one[1] < other[2] and other[1] < one[2]
    pair = list(map(_viewed, (first, second)))
    return all(isinstance(each, numpy.ndarray) for each in pair) and numpy.shares_memory(*pair)


def _zarr_place(array: Any) -> str:
    root = getattr(array.store, "root", None) or getattr(array.store, "path", None)  # Zarr's own store, or fsspec's
    return os.path.realpath(Path(root, array.path)) if root and os.path.exists(root) else str(array.store_path)


def _bytes_in_file(array: Any) -> tuple[str, int, int] | None:
    if (mapping := mapping_of(array)) is None or not os.path.exists(str(mapping.filename)):
        return None
    start, spans = _offset_in_file(array, mapping), numpy.multiply(array.strides, numpy.subtract(array.shape, 1))
    return str(mapping.filename), start + spans.clip(max=0).sum(), start + spans.clip(min=0).sum() + array.itemsize


def _viewed(array: Any) -> Any:
    is_plain = isinstance(array, torch.Tensor) and array.is_cpu and array.dtype != torch.bfloat16
    return array.detach().numpy() if is_plain else array


def open_dataset(path: str | Path, name: str) -> Any:
    import h5py

    return h5py.File(path, "r", locking=False)[name]


def _store_of(array: Any, name: str) -> Any:
    storage, store = sys.modules["zarr"].storage, array.store
    while isinstance(store, storage.WrapperStore):
        store = vars(store).get("_store")
    if isinstance(store, storage.MemoryStore):
        raise ValueError(f"{name} is in this process's memory: store it where the workers can reach it")
    return store


def _is_zipped(store: Any) -> bool:
    """A copy of such a store opens its file as the first did, which may empty it."""
    return is_from("zarr.storage", "ZipStore", store)


def _open_zipped(path: str, name: str) -> Any:
    import zarr

    return zarr.open_array(zarr.storage.ZipStore(path, mode="r"), path=name, mode="r")


def opener_for_writing(out: Any) -> Callable[[], Any]:
    if not is_from("zarr", "Array", out) or _is_zipped(_store_of(out, "out")):
        raise ValueError("on a cluster, out must be a Zarr array whose chunks workers can write side by side")
    return functools.partial(sys.modules["zarr"].open_array, out.store, path=out.path, mode="r+")


def opener_for_reading(volume: Any) -> Callable[[], Any]:
    if is_from("zarr", "Array", volume):
        if _is_zipped(store := _store_of(volume, "the volume")):
            return functools.partial(_open_zipped, os.path.abspath(store.path), volume.path)
        # A pickle of the array would not notice that a worker lacks its folder, and would read zeros.
        return functools.partial(sys.modules["zarr"].open_array, volume.store, path=volume.path, mode="r")
    if is_from("h5py", "Dataset", volume):
        volume.file.flush()
        return functools.partial(open_dataset, os.path.abspath(volume.file.filename), volume.name)
    if (mapping := mapping_of(volume)) is not None:
        mapping.flush()
        place = Path(str(mapping.filename)), _offset_in_file(volume, mapping)
        return functools.partial(RawFile, *place, volume.shape, volume.dtype, volume.strides)
    if isinstance(volume, (numpy.ndarray, torch.Tensor)):
        raise ValueError("the volume is in this process's memory: store it where the workers can reach it")
    stores = _checks_beneath(volume) if is_from("dask.array", "Array", volume) else []
    return functools.partial(_once_opened, volume, stores)


def _checks_beneath(volume: Any) -> list[Callable[[], Any]]:
    import distributed

    if distributed.futures_of(volume):
        raise ValueError("a persisted Dask array lies in its cluster's memory: store it as Zarr")
    checks = []
    for each in _beneath(volume):
        is_zarr = is_from("zarr", "Array", each)
        if is_from("h5py", "Dataset", each) or (is_zarr and _is_zipped(_store_of(each, "the volume"))):
            raise ValueError(
                "a Dask array over HDF5 or a zip cannot be sent to the workers: give them that array itself"
            )
        checks += [opener_for_reading(each)] if is_zarr else []
    return checks


def _once_opened(volume: Any, stores: list[Callable[[], Any]]) -> Any:
    for open_store in stores:
        open_store()
    return volume
