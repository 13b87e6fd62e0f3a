"""Images and lines as volumes, and back, without copies.

An image's height becomes the depth, which has the long tiles and the slabs, and a line lies along the width.
Each twin shares its memory and its count of writes, but is no view, so that an operator may write to it.
"""

import functools
from typing import Any

import torch

from voxboost.core import torch_versions
from voxboost.pending import aliases, history, placeholders


def viewed(x: torch.Tensor, rank: int) -> torch.Tensor:
    while x.dim() != rank:
        x = x.unsqueeze(-2) if x.dim() < rank else x.squeeze(-2)
    return x


def lifted_weight(weight: torch.Tensor) -> torch.Tensor:
    """A view as a volume's weight, which knows its `original`."""
    view: Any = viewed(weight, 5)
    view.voxboost_original = weight
    return view


def original(weight: torch.Tensor) -> torch.Tensor:
    """What a node must save, to see new `.data` that the model gives its weight before the backward pass."""
    return getattr(weight, "voxboost_original", weight)


def twin(x: torch.Tensor, rank: int) -> torch.Tensor:
    y = reshown(x, functools.partial(viewed, rank=rank), functools.partial(viewed, rank=x.dim()))
    node: Any = y.grad_fn
    if node and (norm := getattr(x.grad_fn, "norm", None)) is not None:  # for `norm_history`
        node.norm = norm
    return y


def reshown(x: torch.Tensor, view: aliases.Viewing, back: aliases.Viewing) -> torch.Tensor:
    """A twin in the shape that `view` gives it. `back` takes a gradient to the shape of `x`."""
    return _Twin.apply(x, view, back) if history.needs_gradient(x) else _alias(x, view)


def _alias(x: torch.Tensor, view: aliases.Viewing) -> torch.Tensor:
    alias = x.detach()
    alias.data = view(x.detach())
    aliases.note(x, alias, view)
    return alias


class _Twin(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, view: aliases.Viewing, back: aliases.Viewing) -> torch.Tensor:
        ctx.back = back
        ctx.set_materialize_grads(False)
        return _alias(x, view)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor | None) -> Any:
        return None if gradient is None else ctx.back(gradient), None, None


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
    return isinstance(x, torch.Tensor) and x.dim() in (3, 4) and placeholders.cell_of(x) is not None
