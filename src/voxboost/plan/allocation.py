"""Memory for kernels: ordinary tensors, on huge pages where the system has them."""

import ctypes
import mmap
import sys
from collections.abc import Sequence

import torch

from voxboost.core.geometry import dense_strides
from voxboost.plan.buffers import row_major

HUGE_PAGE = 2 << 20
_CPU = torch.device("cpu")

if sys.platform == "linux":
    madvise = ctypes.CDLL(None).madvise
    madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def allocate(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """A dense, uninitialised tensor. Page faults cost more than filling it, unless the pages are huge."""
    tensor = torch.empty_strided(shape, strides, dtype=dtype, device=_CPU)
    if sys.platform == "linux" and tensor.nbytes >= 2 * HUGE_PAGE:
        skipped = -tensor.data_ptr() % mmap.PAGESIZE
        madvise(tensor.data_ptr() + skipped, tensor.nbytes - skipped, mmap.MADV_HUGEPAGE)
    return tensor


def volume(shape: Sequence[int], dtype: torch.dtype, channels_first: bool = False) -> torch.Tensor:
    return allocate(shape, dense_strides(shape, channels_first), dtype)


def flat(count: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    return allocate((count,), (1,), dtype)


def beside(tensor: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """`tensor.new_empty`, for the large results of PyTorch's operators on any device."""
    return allocate(shape, row_major(shape), tensor.dtype) if tensor.is_cpu else tensor.new_empty(shape)
