"""On CUDA a network keeps one layout throughout: channels-last if its layers' trials add up to a gain, or else stock's.

Layer by layer, each would keep the layout that it was given, since no one layer repays a conversion.
"""

import functools
import math
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch

from voxboost.core import devices, recorder, torch_versions
from voxboost.ops import autocast
from voxboost.pending import placeholders

MARGIN = 1.05  # by which we must beat stock, so that noise decides nothing
STOCK_IS_FASTER = "trial: the whole network is faster in stock's layout"

# Of the host's for a layer, by whether a backward pass follows. `voxboost bench gpu-host` measures a convolution with
# its norm at twice this.
_WATCHING_SECONDS = {False: 300e-6, True: 900e-6}
_PROBE_SHAPE, _PROBE_CALLS = (1, 32, 64, 64, 64), 3


_running = threading.local()


def conditions(device: torch.device) -> Hashable:
    """All of torch's state that a decision on CUDA may follow from, beyond what one on the CPU does."""
    flags = torch_versions.cuda_flags(), torch.backends.cudnn.enabled, torch.are_deterministic_algorithms_enabled()
    return flags, autocast.dtype(device.type), devices.is_capturing(device)


def current() -> "Network":
    """That of the call in hand, if the call has a `Place`."""
    return _running.network()


class Times(NamedTuple):
    """Of one layer, in seconds."""

    ours: float  # the best way that leaves its result channels-last
    stocks: float  # in the layout that the unaccelerated model would have had


class Network:
    """Adds up the trials of one forward pass."""

    def __init__(self, in_window: bool = False, is_fixed: bool = False) -> None:
        """`in_window`, its head may never run. If it `is_fixed`, neither its weights nor its path change."""
        self.in_window, self.is_fixed = in_window, is_fixed
        self.prefers_stock: bool | None = None  # until a pass has ended
        self.times: dict[int, Times] = {}  # by the number of each layer's call
        self._kept: dict[Hashable, Any] = {}

    def begin(self) -> None:
        self.number, self._converted_before = 0, placeholders.current.holdings.converted_bytes

    def advance(self) -> tuple[bool, bool, bool]:
        """To its next call. Gives all of its state that a decision may follow from."""
        self.number += 1
        _running.network = weakref.ref(self)
        return self.in_window, self.is_fixed, bool(self.prefers_stock)

    def place_of(self, x: torch.Tensor) -> "Place":
        """For a call whose input the model's code sees as `x`."""
        return Place(x.device, x.is_contiguous(), self.in_window, self.is_fixed, bool(self.prefers_stock))

    def count(self, times: Times, device: torch.device, number: int | None = None) -> None:
        """For the call in hand, or in place of what the earlier call with this number counted."""
        self.times[number or self.number], self._device = times, device

    def end(self) -> bool:
        """Whether later passes are to be stock's."""
        if self.prefers_stock is None:
            self.prefers_stock = bool(self.times) and self._is_slower()
            if self.prefers_stock:
                self._kept.clear()
                with recorder.step("later calls"):
                    recorder.note_fallback(STOCK_IS_FASTER)
        return self.prefers_stock

    def _is_slower(self) -> bool:
        ours, stocks = map(math.fsum, zip(*self.times.values(), strict=True))
        converted = placeholders.current.holdings.converted_bytes - self._converted_before
        passes = 2 if torch.is_grad_enabled() else 1
        if converted and not devices.is_capturing(self._device):
            ours += passes * converted * _seconds_to_convert_a_byte(self._device)
        if not self.is_fixed:  # which a CUDA graph replays. Otherwise the GPU may have to wait for the host.
            ours = max(ours, len(self.times) * _WATCHING_SECONDS[torch.is_grad_enabled()])
        return ours * MARGIN > stocks

    def kept(self, key: Hashable, make: Callable[[], Any]) -> Any:
        """Made once for a fixed network, and alive for as long as a CUDA graph may read it."""
        if key not in self._kept:
            self._kept[key] = make()
        return self._kept[key]


class Place(NamedTuple):
    """What a decision knows of a call's network. The tape keeps it, so it does not hold the network."""

    device: torch.device
    is_channels_first: bool  # as its input would have been, without us
    in_window: bool
    is_fixed: bool
    prefers_stock: bool


@functools.cache
def _seconds_to_convert_a_byte(device: torch.device) -> float:
    try:
        x = torch.empty(_PROBE_SHAPE, dtype=torch.float16, device=device, memory_format=torch.channels_last_3d)
        return min(devices.seconds(x.contiguous, device, _PROBE_CALLS) for _ in range(2)) / x.nbytes
    except RuntimeError as error:
        if not devices.is_out_of_memory(error):
            raise
        return 0.0
