"""Differentiable conversion between channels-first and channels-last."""

from typing import Any

import torch

from voxboost.core import devices, recorder, torch_versions
from voxboost.core.geometry import dense_strides, has_adjacent_channels, is_channels_last, is_dense
from voxboost.cpu import layout, self_test
from voxboost.ops import checks, library

_LEAST_KERNEL_COPY = 1 << 16  # elements


def _relayout(x: torch.Tensor, channels_first: bool) -> torch.Tensor:
    return layout.convert(x, channels_first)


def _remember_layout(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    ctx.channels_first = not has_adjacent_channels(inputs[0])


def gradient_as(gradient: torch.Tensor, channels_first: bool) -> torch.Tensor:
    """For backward passes, whose tensors need no further checks."""
    if has_adjacent_channels(gradient) != channels_first:
        return gradient
    if self_test.has_kernels_for(gradient):
        return relayout(gradient, channels_first)
    return gradient.contiguous(memory_format=torch.contiguous_format if channels_first else torch.channels_last_3d)


relayout = library.register(
    _relayout,
    lambda x, channels_first: library.fake_volume(x, x.shape, x.dtype, channels_first),
    lambda ctx, gradient: (gradient_as(gradient, ctx.channels_first), None),
    _remember_layout,
)


def _convert(x: torch.Tensor, channels_first: bool) -> torch.Tensor:
    with recorder.step("convert"):
        if _has_kernel(x):
            return checks.batched_like(relayout(checks.batched(x), channels_first), x)
        recorder.note_conversion(channels_first, x.nbytes)
        return x.contiguous() if channels_first else x.contiguous(memory_format=torch.channels_last_3d)


def _has_kernel(x: torch.Tensor) -> bool:
    is_plain = x.dim() in (4, 5) and x.numel() > 0 and checks.is_plain(x)
    return is_plain and not torch_versions.is_intercepted() and self_test.has_kernels_for(x)


def contiguous(x: torch.Tensor) -> torch.Tensor:
    return x if x.is_contiguous() else _convert(x, True)


def channels_last(x: torch.Tensor) -> torch.Tensor:
    """Of a batched volume."""
    return x if is_dense(x, channels_first=False) else _convert(x, False)


def exactly(y: torch.Tensor, channels_first: bool) -> torch.Tensor:
    """A new batched volume with a dense layout's own strides, on axes of size 1 too: stock reads those as a wish."""
    y, strides = quickly_as(y, channels_first), dense_strides(y.shape, channels_first)
    if y.stride() != strides:
        y.data = y.detach().as_strided(y.shape, strides)
    return y


def quickly_as(x: torch.Tensor, channels_first: bool) -> torch.Tensor:
    """For an image or a volume. Unlike `channels_last`, it may pass its gradient on in either layout."""
    if channels_first:
        return x.contiguous() if x.numel() < _LEAST_KERNEL_COPY else contiguous(x)
    if x.dim() == 4:
        return x.contiguous(memory_format=torch.channels_last)
    return x.contiguous(memory_format=torch.channels_last_3d) if x.numel() < _LEAST_KERNEL_COPY else channels_last(x)


def like_input(y: Any, x: torch.Tensor, single_channel: bool = False) -> Any:
    """Results for the volume `x`, in its layout. With `single_channel`, one channel counts as channels-last."""
    if isinstance(y, tuple):
        return tuple(like_input(each, x, single_channel) for each in y)
    if not devices.uses_channels_last(x):
        return y
    if not (is_channels_last(x) or (single_channel and x.shape[-4] == 1)):
        return y if y.is_contiguous() else quickly_as(y, True)
    return quickly_as(y, False) if y.dim() == 5 else quickly_as(y[None], False)[0]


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
