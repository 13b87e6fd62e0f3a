"""Private torch APIs for tensors that get their memory later, and that refuse to be read until then."""

import ctypes
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

UNREADABLE = "Cannot access data pointer"  # how torch's error begins

_CAN_SWAP = hasattr(torch.UntypedStorage, "_swap_data_ptr_")
_STORAGE_BYTES = 96  # of torch's C++ object, within which its flags lie


def hollow(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """A dense tensor without values. Where torch cannot hand it memory later, it has its own, untouched."""
    if not _CAN_SWAP or 0 in shape:
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)
    return never_filled(shape, strides, dtype, device)


def never_filled(
    shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: torch.device
) -> torch.Tensor:
    """It takes no memory on a GPU. Older builds of torch for the CPU alone give it untouched pages."""
    if device.type == "cpu" and not _CAN_SWAP:
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)
    storage = torch._C._construct_storage_from_data_pointer(0, device, math.prod(shape) * dtype.itemsize)
    tensor = torch.empty(0, dtype=dtype, device=device).set_(storage, 0, shape, strides)
    if _CAN_SWAP:
        _forbid_access(tensor, _read_flag_offset())
    return tensor


def hollow_like(x: torch.Tensor) -> torch.Tensor:
    """Any strides will do for one that is never filled."""
    return torch.empty((), dtype=x.dtype, device=x.device).expand(x.shape)


def fill(storage: torch.UntypedStorage, donor: torch.Tensor) -> None:
    """Gives a hollow tensor's storage, and so all its views, the memory of a dense tensor that nothing else uses."""
    if _CAN_SWAP and donor.numel():
        storage._swap_data_ptr_(donor.untyped_storage())  # type: ignore[attr-defined]
    else:
        storage.copy_(donor.untyped_storage())


def can_donate(tensor: torch.Tensor) -> bool:
    """Whether `fill` may take it: its storage holds exactly this tensor, and no other tensor would lose its memory."""
    storage = tensor.untyped_storage()
    if storage.nbytes() != tensor.nbytes:
        return False
    return not _CAN_SWAP or (storage.resizable() and torch._C._storage_Use_Count(storage._cdata) <= 2)  # with `storage`


def follow(reference: Callable[[], Any]) -> Any:
    """A weak reference to a tensor or a storage. Older torch must be told, if only C++ has been keeping that alive."""
    found = reference()
    if hasattr(found, "_fix_weakref"):
        found._fix_weakref()
    return found


def _forbid_access(tensor: torch.Tensor, read_flag: int | None) -> None:
    torch._C._set_throw_on_mutable_data_ptr(tensor)
    if read_flag is not None:
        ctypes.c_bool.from_address(tensor.untyped_storage()._cdata + read_flag).value = True


@functools.cache
def _read_flag_offset() -> int | None:
    """Torch can forbid reading a storage too, but binds that only in its CUDA builds. Without it, a read would crash.

    The flag follows the one for writing, which is found by watching it change. It is then tried on a real tensor.
    """
    probe = torch.ones(2, device="cpu")
    address = probe.untyped_storage()._cdata
    before = ctypes.string_at(address, _STORAGE_BYTES)
    _forbid_access(probe, None)
    after = ctypes.string_at(address, _STORAGE_BYTES)
    changed = [i for i in range(_STORAGE_BYTES - 1) if (before[i], after[i]) == (0, 1)]
    if len(changed) != 2 or after[changed[1] + 1]:  # the first says that some check is on
        return None
    _forbid_access(probe, changed[1] + 1)
    try:
        probe.neg()
    except RuntimeError:
        return changed[1] + 1
    return None
