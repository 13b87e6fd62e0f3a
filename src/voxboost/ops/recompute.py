"""Lets a convolution recompute its input in the backward pass, rather than keep it.

A norm already saves its own input, and its activated output is one cheap pass away from that. When
the next convolution saves the same tensors, a block holds one activation where stock holds two.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from voxboost.core import torch_versions

Saved = Sequence[torch.Tensor | None]


def offer(ctx: Any, replay: Callable[[Saved, bool], Any]) -> None:
    """Declares that `replay(ctx.saved_tensors, defer)` equals the first output of this node.

    With `defer`, it may give a pending Source in place of a tensor.
    """
    if not torch_versions.saved_tensors_are_hooked():
        ctx.replay_output = replay


def save(ctx: Any, weight: torch.Tensor | None, x: torch.Tensor) -> None:
    ctx.replay_input = None
    ingredients = _ingredients(x)
    if ingredients is None:
        ctx.save_for_backward(weight, x)
        return
    ctx.replay_input = x.grad_fn.replay_output  # type: ignore[union-attr]
    # This shares the version counter of `x` but not its memory, so a later change still raises.
    witness = x.detach()
    witness.data = x.new_empty(0)
    ctx.save_for_backward(weight, witness, *ingredients)


def restore(ctx: Any) -> tuple[torch.Tensor, Callable[..., Any]]:
    """The weight, and a function that gives the input."""
    weight, x, *ingredients = ctx.saved_tensors
    return weight, lambda defer=False: ctx.replay_input(ingredients, defer) if ctx.replay_input else x


def _ingredients(x: torch.Tensor) -> Saved | None:
    # Checkpointing must save the same tensors on both of its runs, and may hide the node on one.
    if not hasattr(x.grad_fn, "replay_output") or torch_versions.saved_tensors_are_hooked():
        return None
    if torch_versions.version_of(x) != 0:
        return None
    try:
        return x.grad_fn.saved_tensors  # type: ignore[union-attr]
    except RuntimeError:  # they were changed, or freed by an earlier backward pass
        return None
