"""Runs every kernel on copies of its arguments that touch a forbidden page, so a stray access crashes."""

import ctypes
import mmap
from array import array

import torch

from voxboost.jit.kernel import Kernel

_PAGE = mmap.PAGESIZE
_NO_ACCESS = 0


def guarded_bytes(size, side):
    """Bytes that are all ones, which read as NaN, with a forbidden page hard against one end."""
    room = -(-size // _PAGE) * _PAGE
    memory = torch.frombuffer(mmap.mmap(-1, room + 2 * _PAGE), dtype=torch.uint8)
    for page in (0, room + _PAGE):
        address = ctypes.c_void_p(memory.data_ptr() + page)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(_PAGE), _NO_ACCESS) == 0
    start = _PAGE if side == "before" else _PAGE + room - size
    return memory[start : start + size].fill_(255)


def _bytes_of(argument):
    if isinstance(argument, array):
        return torch.frombuffer(argument, dtype=torch.uint8) if argument else None
    if not isinstance(argument, torch.Tensor):
        return None
    span = 1 + sum((size - 1) * stride for size, stride in zip(argument.shape, argument.stride(), strict=True))
    window = (ctypes.c_char * (span * argument.itemsize)).from_address(argument.data_ptr())
    return torch.frombuffer(window, dtype=torch.uint8)


def install(patch, side, buffers):
    launch, allocate = Kernel.__call__, buffers.allocate

    def guarded_launch(kernel, *header, **arguments):
        copies = {}
        for name, argument in arguments.items():
            if (original := _bytes_of(argument)) is not None:
                key = original.data_ptr(), len(original)
                if key not in copies:
                    copies[key] = argument, original, guarded_bytes(len(original), side).copy_(original)
                arguments[name] = copies[key][2]
        launch(kernel, *header, **arguments)
        for _, original, copy in copies.values():
            original.copy_(copy)

    def poisoned(shape, strides, dtype):
        return allocate(shape, strides, dtype).fill_(float("nan") if dtype.is_floating_point else -1)

    patch.setattr(Kernel, "__call__", guarded_launch)
    patch.setattr(buffers, "allocate", poisoned)
    patch.setattr(buffers, "scratch", lambda purpose, size: guarded_bytes(size, side))
