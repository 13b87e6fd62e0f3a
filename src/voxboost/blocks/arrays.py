"""The arrays that a user gives to read from and to write into: anything that slices as NumPy's do."""

import mmap
from collections.abc import Callable, Sequence
from typing import Any

import numpy
import torch

from voxboost.blocks import boxes, places, tasks
from voxboost.blocks.boxes import Box
from voxboost.blocks.raw_files import slowest_axis
from voxboost.blocks.sweeping import Finished

_MOST_VOXELS = 10**15


def is_lazy(array: Any) -> bool:
    if isinstance(array, (numpy.ndarray, torch.Tensor)):
        return places.mapping_of(array) is not None
    return all(hasattr(array, name) for name in ("shape", "dtype", "__getitem__"))


def _release(mapping: numpy.memmap) -> None:
    """Its pages stay in the system's cache, and in the file."""
    if hasattr(mmap, "MADV_DONTNEED"):
        base: Any = mapping.base
        base.madvise(mmap.MADV_DONTNEED)


def _copy_mapped(source: numpy.ndarray, target: numpy.ndarray, mapped: numpy.ndarray, mapping: numpy.memmap) -> None:
    slowest = slowest_axis(mapped)
    for one, other in zip(numpy.moveaxis(source, slowest, 0), numpy.moveaxis(target, slowest, 0), strict=True):
        other[...] = one
        _release(mapping)


class _Held:
    """An array that another process opens for itself, so that no voxel is sent."""

    def __init__(self, array: Any, name: str) -> None:
        self._array, self._name, self._open = array, name, None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_array": None, "_open": self._open or self.opener()}

    def opener(self) -> Callable[[], Any]:
        raise NotImplementedError

    @property
    def array(self) -> Any:
        if self._array is None:
            assert self._open
            with tasks.blaming(f"a worker cannot open {self._name}"):
                self._array = self._open()
        return self._array


class Source(_Held):
    """The volume."""

    def __init__(self, array: Any) -> None:
        super().__init__(array, "the volume")
        shape = tuple(array.shape)
        is_real = not array.is_complex() if isinstance(array, torch.Tensor) else _dtype(array).kind in "biuf"
        if not is_real:
            raise TypeError(f"the volume must hold real numbers, not {array.dtype}")
        if len(shape) not in (3, 4) or not min(shape) > 0 or not numpy.prod(shape, dtype=float) <= _MOST_VOXELS:
            raise ValueError(f"the volume must be [channels, D, H, W] or [D, H, W], of a real size, not {list(shape)}")
        self.shape, self._rank = tuple(map(int, (1, *shape)[-4:])), len(shape)

    def opener(self) -> Callable[[], Any]:
        return places.opener_for_reading(self._array)

    def read(self, box: Box) -> torch.Tensor:
        with tasks.blaming(f"cannot read the voxels {boxes.shown(box)}"):
            voxels = self._floats(self.array[(slice(None), *box)[-self._rank :]])
            voxels = voxels.reshape(self.shape[0], *boxes.size_of(box))
        if not torch.stack(voxels.aminmax()).isfinite().all():
            raise ValueError(f"the volume has NaN or infinite voxels in {boxes.shown(box)}")
        return voxels

    def _floats(self, part: Any) -> torch.Tensor:
        if isinstance(part, torch.Tensor):
            return part.detach().as_subclass(torch.Tensor).to("cpu", torch.float32, copy=True).contiguous()
        if self._open and places.is_from("dask.array", "Array", part):  # a worker must not wait for other workers
            part = part.compute(scheduler="synchronous")
        with numpy.errstate(over="ignore"):
            if (mapping := places.mapping_of(part)) is None:
                return torch.from_numpy(numpy.asarray(part).astype(numpy.float32, order="C"))
            _copy_mapped(part, result := numpy.empty(part.shape, numpy.float32), part, mapping)
            return torch.from_numpy(result)


def _dtype(array: Any) -> numpy.dtype:
    if isinstance(array, torch.Tensor):
        return torch.empty(0, dtype=torch.float16 if array.dtype == torch.bfloat16 else array.dtype).numpy().dtype
    return numpy.dtype(getattr(array.dtype, "numpy_dtype", array.dtype))


class Target(_Held):
    """`out`."""

    def __init__(self, array: Any, size: Sequence[int], as_image: bool) -> None:
        super().__init__(array, "out")
        if not all(hasattr(array, name) for name in ("shape", "dtype", "__setitem__")):
            raise TypeError(f"out must be an array, such as Zarr's or NumPy's, not {type(array).__name__}")
        if places.is_from("dask.array", "Array", array):
            raise TypeError("a Dask array would keep all that is written to it in memory: give a Zarr array as out")
        self.shape, self._dtype, self._as_image = tuple(array.shape), _dtype(array), as_image
        if self.shape[-3:] != tuple(size) or len(self.shape) > 3 + as_image:
            advice = ". For the network's own values, pass as_image=True" if self.shape[1:] == tuple(size) else ""
            raise ValueError(f"out must have the result's size, {list(size)}, but is {list(self.shape)}{advice}")
        if self._dtype.kind not in ("f" if as_image else "biu"):
            advice = "floats" if as_image else "integers, unless you pass as_image=True for the network's own values"
            raise ValueError(f"out holds {array.dtype}, and must hold {advice}")
        if self._is_read_only():
            raise ValueError("out is read-only")

    def _is_read_only(self) -> bool:
        array = self._array
        if isinstance(array, numpy.ndarray):
            return not array.flags.writeable
        return (
            array.file.mode == "r" if places.is_from("h5py", "Dataset", array) else getattr(array, "read_only", False)
        )

    def check_apart(self, source: Source) -> None:
        """A block's windows read voxels of its neighbours, which would have been overwritten."""
        if places.overlap(source.array, self._array):
            raise ValueError("out must not be the volume itself")

    def check_holds(self, channels: int, largest_label: int) -> None:
        if self._as_image and (1, *self.shape)[-4] != channels:
            raise ValueError(f"the model gives {channels} channels, so out must be {[channels, *self.shape[-3:]]}")
        if not self._as_image and largest_label > (1 if self._dtype.kind == "b" else numpy.iinfo(self._dtype).max):
            raise ValueError(f"the labels go up to {largest_label}, which out's {self._dtype} cannot hold")

    @property
    def chunks(self) -> tuple[int, ...]:
        """The voxels that are written together."""
        stated = getattr(self._array, "shards", None) or getattr(self._array, "chunks", None)
        is_regular = isinstance(stated, tuple) and all(isinstance(each, (int, numpy.integer)) for each in stated)
        return tuple(map(int, stated[-3:])) if stated and is_regular else (1, 1, 1)

    def opener(self) -> Callable[[], Any]:
        return places.opener_for_writing(self._array)

    def has(self, box: Box) -> bool:
        return False

    def put(self, block: Finished) -> None:
        index = (slice(None), *block.box)[-len(self.shape) :]
        values = block.values.reshape(block.values.shape[-len(self.shape) :])
        if isinstance(self.array, torch.Tensor):
            self.array[index] = torch.from_numpy(values)
        elif (mapping := places.mapping_of(self.array)) is not None:
            _copy_mapped(values, self.array[index], self.array[index], mapping)
        else:
            self.array[index] = values.astype(self._dtype, copy=False)

    def flush(self) -> None:
        if hasattr(self._array, "flush"):
            self._array.flush()
