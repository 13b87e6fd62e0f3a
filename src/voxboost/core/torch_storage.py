"""Tensors that get their memory later, and that refuse to be read until then."""

import ctypes
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from voxboost.core import torch_private

UNREADABLE = "Cannot access data pointer"  # how torch's error begins

SWAPS_MEMORY = bool(torch_private.swap_memory and torch_private.count_storage_owners)
_STORAGE_BYTES = 96  # of torch's C++ object, within which its flags lie


def hollow(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """A dense tensor without values. Where torch cannot hand it memory later, it has its own, untouched."""
    if 0 in shape:
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)
    if SWAPS_MEMORY:
        return never_filled(shape, strides, dtype, device)
    tensor = torch.empty_strided(shape, strides, dtype=dtype, device=device)
    _forbid_access(tensor, _guard_flags())
    return tensor


def never_filled(
    shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: torch.device
) -> torch.Tensor:
    """It takes no memory on a GPU. Older builds of torch for the CPU alone give it untouched pages."""
    if device.type == "cpu" and not SWAPS_MEMORY:
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)
    storage = torch_private.storage_at(0, device, math.prod(shape) * dtype.itemsize)
    tensor = torch.empty(0, dtype=dtype, device=device).set_(storage, 0, shape, strides)
    if SWAPS_MEMORY:
        _forbid_access(tensor, _guard_flags())
    return tensor


def hollow_like(x: torch.Tensor) -> torch.Tensor:
    """Any strides will do for one that is never filled."""
    return torch.empty((), dtype=x.dtype, device=x.device).expand(x.shape)


def fill(storage: torch.UntypedStorage, donor: torch.Tensor) -> None:
    """Gives a hollow tensor's storage, and so all its views, the memory of a dense tensor that nothing else uses."""
    if not donor.numel():
        return
    if SWAPS_MEMORY:
        torch_private.swap_memory(storage, donor.untyped_storage())
    else:
        _allow_access(storage)
        storage.copy_(donor.untyped_storage())


def can_donate(tensor: torch.Tensor) -> bool:
    """Whether `fill` may take it: its storage holds exactly this tensor, and no other tensor would lose its memory."""
    storage = tensor.untyped_storage()
    if storage.nbytes() != tensor.nbytes:
        return False
    # The second owner is `storage` itself.
    return not SWAPS_MEMORY or (storage.resizable() and torch_private.count_storage_owners(_address(storage)) == 2)


def _address(storage: torch.UntypedStorage) -> int:
    """Of torch's C++ object."""
    return getattr(storage, torch_private.STORAGE_ADDRESS)


def follow(reference: Callable[[], Any]) -> Any:
    """A weak reference to a tensor or a storage. Older torch must be told, if only C++ has been keeping that alive."""
    found = reference()
    if fix := getattr(found, torch_private.FIX_WEAK_REFERENCE, None):
        fix()
    return found


def guards_hollow_tensors() -> bool:
    """Whether reading one raises an error. Otherwise it would crash, or give rubbish."""
    return bool(_guard_flags())


def _forbid_access(tensor: torch.Tensor, flags: Sequence[int]) -> None:
    if flags:
        ctypes.c_bool.from_address(_address(tensor.untyped_storage()) + flags[-1]).value = True
    torch_private.forbid_writing(tensor)  # last, since it also turns on the checks for both flags


def _allow_access(storage: torch.UntypedStorage) -> None:
    for offset in _guard_flags():
        ctypes.c_bool.from_address(_address(storage) + offset).value = False


@functools.cache
def _guard_flags() -> Sequence[int]:
    """Where the flags that forbid access lie in a storage. The last forbids reading. Empty if they cannot be found.

    Torch binds that one only in its CUDA builds. It follows the one for writing, which is found by watching it change.
    It is then tried on a real tensor.
    """
    _, for_writing, after = _flags_set_by_forbidding([])
    if len(for_writing) != 2 or after[for_writing[1] + 1]:  # the first says that some check is on
        return ()
    tensor, flags, _ = _flags_set_by_forbidding([for_writing[1] + 1])
    try:
        tensor.neg()
    except RuntimeError:
        return flags
    return ()


def _flags_set_by_forbidding(known: Sequence[int]) -> tuple[torch.Tensor, list[int], bytes]:
    """A new tensor that has been forbidden, the offsets that this turned from 0 to 1, and its storage's bytes."""
    tensor = torch.ones(2, device="cpu")
    address = _address(tensor.untyped_storage())
    before = ctypes.string_at(address, _STORAGE_BYTES)
    _forbid_access(tensor, known)
    after = ctypes.string_at(address, _STORAGE_BYTES)
    return tensor, [i for i in range(_STORAGE_BYTES - 1) if (before[i], after[i]) == (0, 1)], after
