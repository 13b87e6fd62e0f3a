"""What a plan has in place of tensors. No operator of torch takes one, so nothing can run outside the plan."""

import math
from array import array
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from voxboost.core.geometry import dense_strides

_DTYPES = {"q": torch.int64, "f": torch.float32, "d": torch.float64}


class Slot:
    """A block of memory. Unless it is given, constant or a result, the memory planner finds it a place."""

    def __init__(self, nbytes: int, given: int | None = None, constant: array | None = None) -> None:
        self.nbytes, self.constant = nbytes, constant
        self.given = given  # the position of the tensor that brings it
        self.is_spent = given is None and constant is None  # nothing reads it after the plan


@dataclass(frozen=True, slots=True)
class Buffer:
    """A strided view of a slot, with those methods of a tensor that read no values."""

    slot: Slot
    offset: int  # in bytes
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    def stride(self) -> tuple[int, ...]:
        return self.strides

    def dim(self) -> int:
        return len(self.shape)

    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel() * self.dtype.itemsize

    @property
    def end(self) -> int:
        """The offset after its last element."""
        last = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return self.offset + (last + 1) * self.dtype.itemsize * (0 not in self.shape)

    def is_contiguous(self, memory_format: torch.memory_format = torch.contiguous_format) -> bool:
        is_first = memory_format == torch.contiguous_format
        wanted = row_major(self.shape) if is_first else dense_strides(self.shape, channels_first=False)
        return all(size == 1 or a == b for size, a, b in zip(self.shape, self.strides, wanted, strict=True))

    def __len__(self) -> int:
        return self.shape[0]

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, index: int | slice | tuple[int | slice, ...]) -> "Buffer":
        """Slices have no step."""
        index = index if isinstance(index, tuple) else (index,)
        offset, shape, strides = self.offset, [], []
        for axis, (size, stride) in enumerate(zip(self.shape, self.strides, strict=True)):
            chosen = range(size)[index[axis] if axis < len(index) else slice(None)]
            offset += (chosen.start if isinstance(chosen, range) else chosen) * stride * self.dtype.itemsize
            if isinstance(chosen, range):
                shape.append(len(chosen))
                strides.append(stride)
        return Buffer(self.slot, offset, tuple(shape), tuple(strides), self.dtype)

    def as_strided(self, shape: Sequence[int], strides: Sequence[int]) -> "Buffer":
        return Buffer(self.slot, self.offset, tuple(shape), tuple(strides), self.dtype)

    def view(self, *shape: int) -> "Buffer":
        assert self.is_contiguous() and math.prod(shape) == self.numel()
        return self.as_strided(shape, row_major(shape))

    def permute(self, *axes: int) -> "Buffer":
        return self.as_strided([self.shape[axis] for axis in axes], [self.strides[axis] for axis in axes])

    def expand(self, *shape: int) -> "Buffer":
        own = [(1, 0)] * (len(shape) - self.dim()) + list(zip(self.shape, self.strides, strict=True))
        assert all(size in (1, full) for (size, _), full in zip(own, shape, strict=True))
        return self.as_strided(shape, [0 if size == 1 else stride for size, stride in own])


def row_major(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def empty(shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Buffer:
    return Buffer(Slot(math.prod(shape) * dtype.itemsize), 0, tuple(shape), row_major(shape), dtype)


def volume(shape: Sequence[int], dtype: torch.dtype, channels_first: bool = False) -> Buffer:
    return empty(shape, dtype).as_strided(shape, dense_strides(shape, channels_first))


def given(position: int, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Buffer:
    buffer = Buffer(Slot(0, given=position), 0, tuple(shape), tuple(strides), dtype)
    buffer.slot.nbytes = buffer.end
    return buffer


def constant(values: array) -> Buffer:
    slot = Slot(len(values) * values.itemsize, constant=values)
    return Buffer(slot, 0, (len(values),), (1,), _DTYPES[values.typecode])
