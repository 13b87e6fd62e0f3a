"""Differentiable conversion between channels-first and channels-last."""

from typing import Any

import torch

from voxboost.core import devices, torch_versions
from voxboost.core.geometry import has_adjacent_channels, is_channels_last, is_dense
from voxboost.cpu import layout
from voxboost.ops import dispatch, registry

_LEAST_KERNEL_COPY = 1 << 16  # elements


def _relayout(x: torch.Tensor, channels_first: bool) -> torch.Tensor:
    return layout.convert(x, channels_first)


def _remember_layout(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    ctx.channels_first = not has_adjacent_channels(inputs[0])


def gradient_as(gradient: torch.Tensor, channels_first: bool) -> torch.Tensor:
    """For backward passes, whose tensors need no further checks."""
    return gradient if has_adjacent_channels(gradient) != channels_first else relayout(gradient, channels_first)


relayout = registry.register(
    _relayout,
    lambda x, channels_first: registry.fake_volume(x, x.shape, x.dtype, channels_first),
    lambda ctx, gradient: (gradient_as(gradient, ctx.channels_first), None),
    _remember_layout,
)


@dispatch.operator
def convert(x: torch.Tensor, channels_first: bool) -> torch.Tensor:
    return dispatch.batched_like(relayout(dispatch.batched(x), channels_first), x)


def _has_kernel(x: torch.Tensor) -> bool:
    return x.dtype in dispatch.DTYPES and devices.back_end(x) == "cpu"


def contiguous(x: torch.Tensor) -> torch.Tensor:
    if x.is_contiguous():
        return x
    converted = convert(x, True) if x.dim() in (4, 5) and _has_kernel(x) else None
    return x.contiguous() if converted is None else converted


def channels_last(x: torch.Tensor) -> torch.Tensor:
    """Of a batched volume."""
    if is_dense(x, channels_first=False):
        return x
    converted = convert(x, False) if _has_kernel(x) else None
    return x.contiguous(memory_format=torch.channels_last_3d) if converted is None else converted


def quickly_as(x: torch.Tensor, channels_first: bool) -> torch.Tensor:
    """For an image or a volume. Unlike the two above, it may pass its gradient on in either layout."""
    if channels_first:
        return x.contiguous() if x.numel() < _LEAST_KERNEL_COPY else contiguous(x)
    if x.dim() == 4:
        return x.contiguous(memory_format=torch.channels_last)
    return x.contiguous(memory_format=torch.channels_last_3d) if x.numel() < _LEAST_KERNEL_COPY else channels_last(x)


def like_input(y: Any, x: torch.Tensor, single_channel: bool = False) -> Any:
    """What stock gave for `x`, made channels-last if `x` is, as a kernel's result would be.

    With `single_channel`, an input of one channel counts as channels-last.
    """
    if torch.compiler.is_compiling() or not isinstance(x, torch.Tensor) or x.layout is not torch.strided:
        return y
    if (x.is_contiguous() and not single_channel) or (type(y) is torch.Tensor and is_dense(y, channels_first=False)):
        return y
    if torch_versions.is_intercepted() or not x.is_cpu or x.dim() not in (4, 5):
        return y
    if not (is_channels_last(x) or (single_channel and x.shape[-4] == 1)):
        return y
    if isinstance(y, tuple):
        return tuple(like_input(each, x) for each in y)
    return quickly_as(y, False) if y.dim() == 5 else quickly_as(y[None], False)[0]


def matching(y: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    """A channels-last result `y`, made channels-first unless `x` could be called channels-last."""
    return y if x.shape[-4] == 1 or is_channels_last(x) else contiguous(y)


def keep_gradient_channels_first(y: torch.Tensor) -> None:
    """Shields the code that made `y` from a channels-last gradient.

    Given one at batch 1, stock instance norm returns wrong gradients, without any error.
    """
    if (
        y.grad_fn is not None
        and y.dim() in (4, 5)
        and devices.uses_channels_last(y)
        and y.layout == torch.strided
        and y.is_contiguous()
    ):
        y.register_hook(_channels_first_gradient)


def _channels_first_gradient(gradient: torch.Tensor | None) -> torch.Tensor | None:
    return quickly_as(gradient, True) if gradient is not None and is_channels_last(gradient) else gradient
