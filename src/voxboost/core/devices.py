"""Which of our back ends a tensor belongs to."""

import time
from collections.abc import Callable

import torch

# Tests point "cpu" at another back end, to run its code without its device.
BACK_ENDS = {"cpu": "cpu", "cuda": "cuda", "mps": "mps"}


def back_end(tensor: torch.Tensor) -> str | None:
    return BACK_ENDS["cpu"] if tensor.is_cpu else BACK_ENDS.get(tensor.device.type)


def uses_channels_last(tensor: torch.Tensor) -> bool:
    """Whether our operators may hand on a tensor on this device in another layout than stock's."""
    return back_end(tensor) in ("cpu", "cuda")


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        getattr(torch, device.type).synchronize(*[device] * (device.type != "mps"))


def seconds(run: Callable[[], object], device: torch.device, calls: int) -> float:
    """For each of several calls in a row, so that launches overlap with work as they do in a network."""
    synchronize(device)
    start = time.perf_counter()
    for _ in range(calls):
        run()
    synchronize(device)
    return (time.perf_counter() - start) / calls
