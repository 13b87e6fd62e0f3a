"""The user's tensors as inputs of pending values.

NumPy, DLPack, an extension, another thread or another process may write to one without telling torch. So it is read
late only in closed code, where nothing but torch's operators runs meanwhile. Elsewhere a value that waits gets a copy.
"""

import threading
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from voxboost.core import torch_versions
from voxboost.pending.lazy import Lazy


class _Loans(threading.local):
    def __init__(self) -> None:
        self.recent: list[weakref.ref[Lazy]] = []
        self.by_storage: dict[int, list[weakref.ref[Lazy]]] = {}  # the earlier ones, by each storage's id
        self.is_trusting = False  # while closed code runs


loans = _Loans()


def borrowed(x: torch.Tensor, waits: bool, shape: Any = None, strides: Any = None) -> Lazy:
    """With another shape and strides, if they are given. `waits` says that its reader is not computed at once."""
    is_copied = waits and not loans.is_trusting
    if is_copied:
        x = x.detach().clone() if shape is None else x.detach().as_strided(shape, strides).clone()
    value = Lazy.of(x)
    value.is_outside, value.is_pinned, value.is_borrowed = True, True, not is_copied
    if shape is not None and not is_copied:
        value.shape, value.attributes = shape, strides
    if waits and not is_copied:
        loans.recent.append(weakref.ref(value))
    return value


def parameter(x: torch.Tensor | None, waits: bool) -> Lazy | None:
    return None if x is None else borrowed(x, waits)


def stop(tensors: Sequence[torch.Tensor] | None = None) -> None:
    """Copies these of the user's tensors, or all, where they are still needed. For use before anything may write."""
    recent, by_storage = loans.recent, loans.by_storage
    if not (recent or by_storage):
        return
    for reference in recent:
        if (value := reference()) and value.is_borrowed:
            by_storage.setdefault(id(torch_versions.storage_of(value.tensor)), []).append(reference)
    recent.clear()
    storages = [id(torch_versions.storage_of(x)) for x in tensors or () if torch_versions.has_storage(x)]
    for storage in list(by_storage) if tensors is None else storages:
        for reference in by_storage.pop(storage, ()):
            if (value := reference()) and value.is_borrowed:
                value.settle(value.values().clone())
