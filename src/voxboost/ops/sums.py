"""Accurate sums over all of a volume's voxels."""

from typing import Any

import torch

from voxboost.cpu import normalization
from voxboost.ops import library
from voxboost.ops.conversions import relayout


def _voxel_sums(x: torch.Tensor) -> torch.Tensor:
    """float64 [samples, channels]"""
    return normalization.moments(x)[:, 0].clone(memory_format=torch.contiguous_format)


def _remember_input(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    ctx.shape, ctx.dtype = inputs[0].shape, inputs[0].dtype


def _differentiate(ctx: Any, gradient: torch.Tensor) -> torch.Tensor:
    return relayout(gradient.to(ctx.dtype)[..., None, None, None].expand(ctx.shape), False)


voxel_sums = library.register(
    _voxel_sums, lambda x: x.new_empty(x.shape[:2], dtype=torch.float64), _differentiate, _remember_input
)
