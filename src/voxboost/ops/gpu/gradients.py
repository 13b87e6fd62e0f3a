"""Autograd for the Triton kernels."""

import torch

from voxboost.core import torch_versions


def dense(x: torch.Tensor) -> torch.Tensor:
    return x.contiguous(memory_format=torch.channels_last_3d)


def needs_definition(gradient: torch.Tensor) -> bool:
    """Whether this backward pass is itself differentiated, batched or watched, which a raw kernel would defeat."""
    return torch.is_grad_enabled() or torch_versions.is_intercepted() or not torch_versions.owns_memory(gradient)
