"""Images and lines as volumes, and back, without copies.

An image's height becomes the depth, which has the long tiles and the slabs, and a line lies along the width.
Each twin shares its memory and its count of writes, but is no view, so that an operator may write to it.
"""

from typing import Any

import torch

from voxboost.core import torch_versions
from voxboost.pending import history, placeholders


def viewed(x: torch.Tensor, rank: int) -> torch.Tensor:
    while x.dim() != rank:
        x = x.unsqueeze(-2) if x.dim() < rank else x.squeeze(-2)
    return x


def twin(x: torch.Tensor, rank: int) -> torch.Tensor:
    if not history.needs_gradient(x):
        return _alias(x, rank)
    y = _Twin.apply(x, rank)
    if hasattr(x.grad_fn, "norm"):  # for `norm_history`
        y.grad_fn.norm = x.grad_fn.norm  # type: ignore[union-attr]
    return y


def _alias(x: torch.Tensor, rank: int) -> torch.Tensor:
    alias = x.detach()
    alias.data = viewed(x.detach(), rank)
    return alias


class _Twin(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, rank: int) -> torch.Tensor:
        ctx.rank = x.dim()
        ctx.set_materialize_grads(False)
        return _alias(x, rank)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor | None) -> Any:
        return None if gradient is None else viewed(gradient, ctx.rank), None


def follow_write(x: torch.Tensor, volume: torch.Tensor) -> torch.Tensor:
    """Gives `x` the history of its twin, which an operator has just written to. That write is counted already."""
    if not history.needs_gradient(volume):
        return x
    with torch_versions.keeping_version(x):
        return _Overwritten.apply(x, volume)


class _Overwritten(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, volume: torch.Tensor) -> torch.Tensor:
        ctx.mark_dirty(x)
        ctx.set_materialize_grads(False)
        return x

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor | None) -> Any:
        return None, None if gradient is None else viewed(gradient, 5)


def is_held_image(x: object) -> bool:
    """Whether it is an image or a line whose values are still ours."""
    return isinstance(x, torch.Tensor) and placeholders.cell_of(x) is not None and x.dim() in (3, 4)
