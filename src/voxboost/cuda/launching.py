"""What all Triton launches share."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from voxboost.core.geometry import dense_strides

_TILE_ELEMENTS = 1024  # eight for each thread of four warps
_WIDEST_TILE = 64
_LARGEST_NARROW_OFFSET = 2**31 - 2**20  # leaves room for a tile that hangs over the end


def launch(kernel: Any, grid: tuple[int, ...], **arguments: Any) -> None:
    """The kernel's INDEX is the integer type that reaches the end of its largest tensor."""
    tensors = [each for each in arguments.values() if isinstance(each, torch.Tensor)]
    reach = max(sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True)) for x in tensors)
    index = tl.int64 if reach >= _LARGEST_NARROW_OFFSET else tl.int32
    run(kernel, grid, tensors[0].device, {**arguments, "INDEX": index})


def run(kernel: Any, grid: tuple[int, ...], device: torch.device, arguments: dict[str, Any]) -> None:
    with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
        kernel[grid](**arguments)


def tile(channels: int) -> dict[str, int]:
    """A program's voxels and channels."""
    width = min(triton.next_power_of_2(channels), _WIDEST_TILE)
    return {"C": channels, "BLOCK_V": min(_TILE_ELEMENTS // width, 256), "BLOCK_C": width}


def grid_over(voxels: int, channels: int) -> tuple[int, int]:
    sizes = tile(channels)
    return triton.cdiv(voxels, sizes["BLOCK_V"]), triton.cdiv(channels, sizes["BLOCK_C"])


def empty_volume(like: torch.Tensor, size: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    shape = (*like.shape[:2], *size)
    return like.new_empty_strided(shape, dense_strides(shape, channels_first=False), dtype=dtype)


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
