"""Autograd for the Triton kernels."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from voxboost.core import torch_versions
from voxboost.ops import dispatch


def dense(x: torch.Tensor) -> torch.Tensor:
    return x.contiguous(memory_format=torch.channels_last_3d)


def needs_definition(gradient: torch.Tensor) -> bool:
    """Whether this backward pass is itself differentiated, batched or watched, which a raw kernel would defeat."""
    return torch.is_grad_enabled() or torch_versions.is_intercepted() or not torch_versions.owns_memory(gradient)


def through_definition(
    definition: Callable[..., torch.Tensor], operands: Sequence[Any], wanted: Sequence[bool], gradient: torch.Tensor
) -> list[torch.Tensor | None]:
    """The operands' gradients, from the same function in stock operators."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad(), dispatch.without_autocast(gradient.device):
        aliases = [each.view_as(each) if want else each for each, want in zip(operands, wanted, strict=True)]
        sources, y = [each for each, want in zip(aliases, wanted, strict=True) if want], definition(*aliases)
        found = iter(torch.autograd.grad(y, sources, gradient.to(y.dtype), create_graph=create_graph))
    return [next(found) if want else None for want in wanted]
