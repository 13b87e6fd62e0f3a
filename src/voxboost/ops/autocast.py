"""The dtypes that stock would give under autocast."""

import contextlib
import functools
from collections.abc import Callable, Iterator

import torch

from voxboost.core import devices
from voxboost.jit import machine
from voxboost.ops.checks import Declined


def dtype(device_type: str = "cpu") -> torch.dtype | None:
    return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None


def dtypes() -> tuple[torch.dtype | None, ...]:
    return tuple(map(dtype, devices.BACK_ENDS))


@contextlib.contextmanager
def without_cast_cache() -> Iterator[None]:
    """Autocast would keep its copies of weights alive, or free those that a CUDA graph still reads."""
    before = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(before)


def output_dtype(stock: Callable[[torch.Tensor], torch.Tensor], x: torch.Tensor) -> torch.dtype:
    """What `stock` returns for this input's dtype. Autocast's rules differ between versions, so we ask it."""
    active = dtype(devices.type_of(x))
    if active is None:
        return x.dtype
    result = _probe(stock, x.dtype, x.device, active)
    if result == torch.float16 and x.is_cpu and not machine.host().converts_float16:
        raise Declined("this processor cannot convert float16")
    return result


@functools.cache
def _probe(
    stock: Callable[[torch.Tensor], torch.Tensor], given: torch.dtype, device: torch.device, active: torch.dtype
) -> torch.dtype:
    try:
        return stock(torch.zeros(1, 1, 1, 1, 1, dtype=given, device=device)).dtype
    except RuntimeError as error:
        raise Declined(f"stock has no answer for {given} under autocast") from error
