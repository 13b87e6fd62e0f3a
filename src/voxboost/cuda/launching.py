"""What all Triton launches share."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from voxboost.core.geometry import dense_strides

PLANS = 1024  # shapes whose launches each operator remembers
_TILE_ELEMENTS = 1024  # eight for each thread of four warps
_WIDEST_TILE = 64
_LARGEST_NARROW_OFFSET = 2**31 - 2**20  # leaves room for a tile that hangs over the end
_ALIGNMENT = 16  # bytes; Triton compiles another kernel for an address that is no multiple of this
_TAKES_CONSTANTS = tuple(map(int, triton.__version__.split(".")[:2])) >= (3, 3)  # as arguments of a compiled kernel


class TritonLaunch:
    """A kernel with its grid and its numbers. A call gives the tensors, which come first in its signature.

    Triton spends longer on finding the compiled kernel for a call's arguments than a GPU does on a small layer. So
    Triton makes only the first launch with each kind of tensors, and later ones go straight to what it compiled.
    """

    def __init__(self, kernel: Any, grid: Sequence[int], elements: int, **numbers: Any) -> None:
        """`elements` is the extent of the largest tensor. The kernel's INDEX is an integer type that can span it."""
        numbers["INDEX"] = tl.int64 if elements >= _LARGEST_NARROW_OFFSET else tl.int32
        self._kernel, self._grid = kernel, (*grid, 1, 1)[:3]
        self._numbers = [numbers[name] for name in kernel.arg_names[-len(numbers) :]]
        self._compiled: dict[Hashable, Callable[..., None]] = {}

    def __call__(self, *tensors: torch.Tensor | None) -> None:
        device = tensors[0].get_device()  # type: ignore[union-attr]
        if device >= 0 and device != torch.cuda.current_device():
            with torch.cuda.device(device):
                return self(*tensors)
        kind = device, *[None if x is None else (x.dtype, x.data_ptr() % _ALIGNMENT == 0) for x in tensors]
        if run := self._compiled.get(kind):
            return run(*tensors, *self._numbers)
        compiled = self._kernel[self._grid](*tensors, *self._numbers)
        if compiled is not None and _TAKES_CONSTANTS:  # the interpreter compiles nothing
            self._compiled[kind] = compiled[self._grid]
        return None


class Volume(NamedTuple):
    """The shape and the strides of a dense channels-last result."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def of(cls, shape: Sequence[int]) -> "Volume":
        return cls(tuple(shape), tuple(dense_strides(shape, channels_first=False)))

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def voxels(self) -> int:
        return self.elements // self.shape[1]

    def beside(self, x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        return x.new_empty_strided(self.shape, self.strides, dtype=dtype)


def tile(channels: int) -> dict[str, int]:
    """A program's voxels and channels."""
    width = min(triton.next_power_of_2(channels), _WIDEST_TILE)
    return {"C": channels, "BLOCK_V": min(_TILE_ELEMENTS // width, 256), "BLOCK_C": width}


def grid_over(voxels: int, channels: int) -> tuple[int, int]:
    sizes = tile(channels)
    return triton.cdiv(voxels, sizes["BLOCK_V"]), triton.cdiv(channels, sizes["BLOCK_C"])


@triton.jit
def coordinates(
    total, depth, height, width, C: tl.constexpr, BLOCK_V: tl.constexpr, BLOCK_C: tl.constexpr, INDEX: tl.constexpr
):
    """This program's voxels as columns: their sample and place, and each element's channel, offset and existence."""
    voxel = (tl.program_id(0).to(INDEX) * BLOCK_V + tl.arange(0, BLOCK_V))[:, None]
    channel = (tl.program_id(1) * BLOCK_C + tl.arange(0, BLOCK_C))[None, :]
    row = voxel // width
    plane = row // height
    exists = (voxel < total) & (channel < C)
    return plane // depth, plane % depth, row % height, voxel % width, channel, voxel * C + channel, exists
