"""Images and lines as volumes, and back, without copies.

Each twin shares its memory and its count of writes, but is no view, so that an operator may write to it.
"""

import functools
from typing import Any

import torch

from voxboost.core.geometry import viewed
from voxboost.pending import aliases, history, placeholders


def twin(x: torch.Tensor, rank: int) -> torch.Tensor:
    return reshown(x, functools.partial(viewed, rank=rank), functools.partial(viewed, rank=x.dim()))


def lifted(x: torch.Tensor) -> torch.Tensor:
    """Its twin as a volume, which knows its `original`."""
    volume: Any = twin(x, 5)
    volume.voxboost_original = x
    return volume


def original(x: Any) -> Any:
    return getattr(x, "voxboost_original", x)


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


def is_held_image(x: object) -> bool:
    """Whether it is an image or a line whose values are still ours."""
    return isinstance(x, torch.Tensor) and x.dim() in (3, 4) and placeholders.cell_of(x) is not None
