"""A placeholder whose channels a `permute` has moved to the end, as before a hand-written layer norm.

Stock's element-wise results keep such a view's strides, and so are the same view of a channels-first volume.
"""

import math
from collections.abc import Sequence

import torch

from voxboost.core.geometry import viewed
from voxboost.pending import placeholders


def _is_permuted(x: torch.Tensor) -> bool:
    cell = placeholders.cell_of(x)
    if not (cell and cell.channels_first and x.dim() in (4, 5) and min(x.shape[1:-1]) > 1):
        return False
    return cell.is_whole(viewed(x.movedim(-1, 1), 5))


def decide_layout(operands: Sequence[torch.Tensor]) -> bool:
    """Whether such views do, because every other operand has one value for each channel, or for each voxel."""
    views = list(filter(_is_permuted, operands))
    if not views or max(x.shape[-1] for x in views) < max(x.shape[-1] for x in operands if x.dim()):
        return False
    voxelwise = (*views[0].shape[:-1], 1)
    return all(
        (_is_permuted(x) and x.shape[:-1] == voxelwise[:-1])
        or (x.dim() <= len(voxelwise) and math.prod(x.shape[:-1]) == 1)
        or (x.shape == voxelwise and x.is_contiguous())
        for x in operands
    )


def deciding(operands: Sequence[torch.Tensor]) -> torch.Tensor:
    """The widest of such views."""
    return max(filter(_is_permuted, operands), key=lambda x: x.shape[-1])


def undone(x: torch.Tensor, rank: int) -> torch.Tensor:
    return x[(None,) * (rank - x.dim())].movedim(-1, 1)
