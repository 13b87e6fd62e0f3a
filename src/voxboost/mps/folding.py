"""MPS normalises five dimensions far more slowly than the same data as four."""

from collections.abc import Callable

import torch


def foldable(x: torch.Tensor) -> bool:
    """Whether depth and height merge without a copy, as they do in either dense layout."""
    return x.dim() == 5 and x.numel() > 0 and (1 in x.shape[2:4] or x.stride(2) == x.shape[3] * x.stride(3))


def folded(norm: Callable[[torch.Tensor], torch.Tensor], x: torch.Tensor) -> torch.Tensor:
    """`norm` sees [N, C, D·H, W]. Both changes of shape are views, and so are those of the gradient."""
    return norm(x.flatten(2, 3)).unflatten(2, x.shape[2:4])
