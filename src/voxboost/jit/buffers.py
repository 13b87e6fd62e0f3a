"""Memory for kernels: ordinary tensors on huge pages, and reusable scratch."""

import ctypes
import math
import mmap
import sys
import threading
from collections.abc import Sequence

import torch

from voxboost.core.arithmetic import round_up
from voxboost.jit.machine import CACHE_LINE

_CPU = torch.device("cpu")
_HUGE_PAGE = 2 << 20
_LARGEST_KEPT_SCRATCH = 96 << 20

if sys.platform == "linux":
    _madvise = ctypes.CDLL(None).madvise
    _madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def allocate(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """A dense, uninitialised tensor. Page faults cost more than filling it, unless the pages are huge."""
    tensor = torch.empty_strided(shape, strides, dtype=dtype, device=_CPU)
    if sys.platform == "linux" and tensor.nbytes >= 2 * _HUGE_PAGE:
        skipped = -tensor.data_ptr() % mmap.PAGESIZE
        _madvise(tensor.data_ptr() + skipped, tensor.nbytes - skipped, mmap.MADV_HUGEPAGE)
    return tensor


def release(tensor: torch.Tensor, start: int, stop: int) -> None:
    """Gives back the memory behind these bytes of a dense tensor, whose values there are lost.

    Only whole huge pages go, so it rounds both ends down, but never to before the tensor's start.
    """
    base = tensor.data_ptr()
    first = max((base + start) // _HUGE_PAGE * _HUGE_PAGE, round_up(base, _HUGE_PAGE))
    last = (base + stop) // _HUGE_PAGE * _HUGE_PAGE
    if sys.platform == "linux" and first < last:
        _madvise(first, last - first, mmap.MADV_DONTNEED)


def flat(count: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    return allocate((count,), (1,), dtype)


def beside(tensor: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """`tensor.new_empty`, for the large results of PyTorch's operators on any device."""
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    return allocate(shape, strides, tensor.dtype) if tensor.is_cpu else tensor.new_empty(shape)


_kept = threading.local()


def scratch(purpose: str, size: int) -> torch.Tensor:
    """At least `size` bytes that are the caller's until this thread next asks with the same purpose."""
    buffer: torch.Tensor | None = getattr(_kept, purpose, None)
    if buffer is None or buffer.nbytes < size:
        # Past a few pages, room for whole huge pages is worth more than the bytes it wastes.
        buffer = flat(max(size, 4 * _HUGE_PAGE if size > _HUGE_PAGE // 8 else CACHE_LINE), torch.uint8)
        if size <= _LARGEST_KEPT_SCRATCH:
            setattr(_kept, purpose, buffer)
    return buffer
