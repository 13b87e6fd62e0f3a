"""Lets MONAI resample a large volume a few planes at a time, with the same arithmetic and so the same ties."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

_MOST_VOXELS = 1 << 20  # whose coordinates are held at once; torch takes 56 bytes for each


class InSlabs(TorchFunctionMode):
    """For MONAI's own `Spacing`, which does nothing with its affine grid but sample at it."""

    def __init__(self) -> None:
        super().__init__()
        self._grid: torch.Tensor | None = None
        self._resample: Callable[..., torch.Tensor]

    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is F.affine_grid and len(args) == 2 and _is_large_volume(args[1]):
            self._grid = torch.empty(1, *args[1][2:], 3, dtype=args[0].dtype, device="meta")
            self._resample = functools.partial(_sample, args[0], args[1], kwargs["align_corners"])
            return self._grid
        if function is F.grid_sample and args[1] is self._grid:
            return self._resample(args[0], kwargs)
        return function(*args, **kwargs)


def _is_large_volume(size: Sequence[int]) -> bool:
    return len(size) == 5 and size[0] == 1 and size[2] * size[3] * size[4] > _MOST_VOXELS


def _sample(
    theta: torch.Tensor, size: Sequence[int], align_corners: bool, volume: torch.Tensor, options: dict[str, Any]
) -> torch.Tensor:
    """In float32, which MONAI converts the result to."""
    depth, height, width = (_coordinates(int(side), theta.dtype, align_corners) for side in size[2:])
    result = torch.empty(1, volume.shape[1], len(depth), len(height), len(width), dtype=torch.float32)
    planes = max(_MOST_VOXELS // (len(height) * len(width)), 1)
    base = theta.new_ones(planes, len(height), len(width), 4)
    base[..., 0], base[..., 1] = width, height[:, None]
    for start in range(0, len(depth), planes):
        part = base[: len(depth) - start]
        part[..., 2] = depth[start : start + planes, None, None]
        grid = part.view(1, -1, 4).bmm(theta.transpose(1, 2)).view(len(part), 1, *part.shape[1:3], 3)
        values = F.grid_sample(volume.expand(len(part), -1, -1, -1, -1), grid, **options)  # threads share a batch
        result[0, :, start : start + planes] = values[:, :, 0].transpose(0, 1)
    return result


def _coordinates(length: int, dtype: torch.dtype, align_corners: bool) -> torch.Tensor:
    identity = torch.eye(3, 4, dtype=dtype)[None]
    return torch.affine_grid_generator(identity, (1, 1, 1, 1, length), align_corners)[0, 0, 0, :, 0]
