"""Keeps a GPU busy, by waiting for it as seldom as possible; and carries on with the CPU when its memory is full."""

import collections
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from voxboost.core import devices, ledger

_Result = TypeVar("_Result")

_MOST_WAITING_BYTES = 1 << 28  # of pinned memory
_WINDOWS_AHEAD = 8  # enough to cover the host's other work, and few enough that progress is true


class _Passed:
    """On a device whose work the host has already waited for."""

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        pass


def marker(device: torch.device) -> Any:
    """After all the work that is queued there so far."""
    return torch.cuda.current_stream(device).record_event() if device.type == "cuda" else _Passed()


class Pace:
    """Lets the host run a few windows ahead of the device."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._markers = device, collections.deque[Any]()

    def end_window(self) -> None:
        self._markers.append(marker(self._device))
        if len(self._markers) > _WINDOWS_AHEAD:
            self._markers.popleft().synchronize()


class Downloads:
    """Hands tensors to the host's code in order, each once it has arrived."""

    def __init__(self) -> None:
        self._waiting = collections.deque[tuple[Any, torch.Tensor, Callable[[torch.Tensor], None]]]()
        self._bytes = 0

    def add(self, tensor: torch.Tensor, use: Callable[[torch.Tensor], None]) -> None:
        copy = tensor.to("cpu", non_blocking=tensor.is_cuda)
        self._waiting.append((marker(tensor.device), copy, use))
        self._bytes += copy.nbytes
        while self._waiting and (self._bytes > _MOST_WAITING_BYTES or self._waiting[0][0].query()):
            self._use_oldest()

    def finish(self) -> None:
        while self._waiting:
            self._use_oldest()

    def _use_oldest(self) -> None:
        arrival, copy, use = self._waiting.popleft()
        arrival.synchronize()
        self._bytes -= copy.nbytes
        use(copy)


def note_full() -> None:
    ledger.warn("has run out of the GPU's memory, and does part of the blending on the CPU, which is slower")


def or_on_host(function: Callable[[torch.Tensor], _Result], tensor: torch.Tensor) -> _Result:
    """`function` must leave the tensor as it is."""
    try:
        return function(tensor)
    except RuntimeError as error:
        if not devices.is_out_of_memory(error):
            raise
    note_full()
    return function(tensor.cpu())
