"""Checks, once in a process, that compiled code runs here and gives right answers."""

import functools

import torch
import torch.nn.functional as F

from voxboost.core import devices
from voxboost.core.fusion import Epilogue, Source
from voxboost.core.geometry import Axis, Convolution
from voxboost.cpu import convolution
from voxboost.jit import machine
from voxboost.jit.machine import KernelUnavailable

_CHANNELS, _SIZE, _TOLERANCE = 8, 12, 1e-5


def _noise(*shape: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)  # the user's random state must not move
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")


def operands() -> tuple[torch.Tensor, torch.Tensor]:
    """A channels-last volume, and the weight of a 3×3×3 convolution that keeps its channels."""
    return _noise(1, _SIZE, _SIZE, _SIZE, _CHANNELS).permute(0, 4, 1, 2, 3), _noise(_CHANNELS, _CHANNELS, 3, 3, 3)


def has_kernels_for(x: torch.Tensor) -> bool:
    """By its device and its dtype."""
    if devices.back_end(x) != "cpu" or failure():
        return False
    return x.dtype in (torch.float32, torch.bfloat16) or (x.dtype == torch.float16 and machine.host().converts_float16)


@functools.cache
def failure() -> str | None:
    """Why kernels must not be used, or None if they work."""
    x, weight = operands()
    geometry = Convolution(1, 1, _CHANNELS, _CHANNELS, (Axis(_SIZE, _SIZE, 3, 1, 1, 1),) * 3)
    try:
        y = convolution.convolve([Source(x)], weight, geometry, Epilogue(), torch.float32, winograd=True)
    except KernelUnavailable as error:
        return str(error)
    windows = F.pad(x.double(), [1] * 6).unfold(2, 3, 1).unfold(3, 3, 1).unfold(4, 3, 1)
    expected = torch.einsum("ncdhwijk,ocijk->nodhw", windows, weight.double())  # so that no profile shows a convolution
    difference = float((y - expected).norm() / expected.norm())
    return None if difference < _TOLERANCE else f"a test convolution was wrong by {difference:.1e}"
