"""Differentiable convolution. Its two large gradients are convolutions again, so every order runs on kernels."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from voxboost.core import torch_versions
from voxboost.core.fusion import Epilogue, Source
from voxboost.core.geometry import Convolution, has_adjacent_channels, viewed
from voxboost.cpu import convolution as kernels
from voxboost.ops import checks, conversions, library, sums


def _flatten(geometry: Convolution) -> list[int]:
    return [*geometry[:4], int(geometry.transposed), *library.flatten_axes(geometry.axes)]


def _unflatten(numbers: list[int]) -> Convolution:
    batch, groups, inputs, outputs, transposed, *axes = numbers
    return Convolution(batch, groups, inputs, outputs, library.unflatten_axes(axes), bool(transposed))


def convolve_as(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    geometry: Convolution,
    dtype: torch.dtype,
    winograd: bool,
) -> torch.Tensor:
    return convolve(x, weight, bias, _flatten(geometry), dtype, winograd)


def _convolve(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    geometry: list[int],
    dtype: torch.dtype,
    winograd: bool,
) -> torch.Tensor:
    """The weight may be an image's or a line's."""
    return kernels.convolve([Source(x)], weight, _unflatten(geometry), Epilogue(shift=bias), dtype, winograd)


class Gradients(NamedTuple):
    """The backward pass of one call."""

    geometry: Convolution
    winograd: bool
    input_dtype: torch.dtype
    bias_dtype: torch.dtype | None

    def __call__(
        self, gradient: torch.Tensor, weight: torch.Tensor, read: Callable[[bool], Any], wanted: Sequence[bool]
    ) -> list[torch.Tensor | None]:
        """Of the input, the weight and the bias. `read` gives the input, or if it may, sources that make it up."""
        gradient = conversions.gradient_as(gradient, channels_first=False)
        for_input = for_weight = for_bias = None
        if wanted[1]:  # first, so that a recomputed input is gone before the input's gradient is allocated
            for_weight = viewed(self._of_weight(gradient, read, weight), weight.dim())
        if wanted[2]:
            for_bias = sums.voxel_sums(gradient).sum(0).to(self.bias_dtype)
        if wanted[0]:
            for_input = convolve_as(gradient, weight, None, self.geometry.adjoint(), self.input_dtype, self.winograd)
        return [for_input, for_weight, for_bias]

    def _of_weight(self, gradient: torch.Tensor, read: Callable[[bool], Any], weight: torch.Tensor) -> torch.Tensor:
        geometry, is_watched = self.geometry, torch.is_grad_enabled() or torch_versions.is_intercepted()
        can_look = checks.is_plain(weight) and not torch_versions.is_intercepted()
        dtype, winograd = weight.dtype, self.winograd and can_look and kernels.is_learned(weight)
        x = read(geometry.groups == 1 and not (geometry.transposed or is_watched) and checks.is_plain(gradient))
        if isinstance(x, torch.Tensor):
            return weight_gradient(x, gradient, _flatten(geometry), dtype, winograd)
        return kernels.weight_gradient(x, gradient, geometry, dtype, winograd)


def _save_operands(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    x, weight, bias, geometry, _, winograd = inputs
    ctx.gradients = Gradients(_unflatten(geometry), winograd, x.dtype, None if bias is None else bias.dtype)
    ctx.save_for_backward(x, weight)


def _differentiate(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    x, weight = ctx.saved_tensors
    for_input, *others = ctx.gradients(gradient, weight, lambda _: x, torch_versions.wanted_gradients(ctx))
    for_input = None if for_input is None else conversions.gradient_as(for_input, not has_adjacent_channels(x))
    return for_input, *others, None, None, None


convolve = library.register(
    _convolve,
    lambda x, weight, bias, geometry, dtype, winograd: library.fake_volume(x, _unflatten(geometry).output_shape, dtype),
    _differentiate,
    _save_operands,
)


def _weight_gradient(
    x: torch.Tensor, gradient: torch.Tensor, geometry: list[int], dtype: torch.dtype, winograd: bool
) -> torch.Tensor:
    return kernels.weight_gradient([Source(x)], gradient, _unflatten(geometry), dtype, winograd)


def _save_factors(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    x, gradient, geometry, _, ctx.winograd = inputs
    ctx.geometry = _unflatten(geometry)
    ctx.save_for_backward(x, gradient)


def _differentiate_weight_gradient(ctx: Any, weight: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    (x, gradient), wanted = ctx.saved_tensors, torch_versions.wanted_gradients(ctx)
    for_input = (
        convolve_as(gradient, weight, None, ctx.geometry.adjoint(), x.dtype, ctx.winograd) if wanted[0] else None
    )
    for_gradient = convolve_as(x, weight, None, ctx.geometry, gradient.dtype, ctx.winograd) if wanted[1] else None
    return for_input, for_gradient, None, None, None


weight_gradient = library.register(
    _weight_gradient,
    lambda x, gradient, geometry, dtype, winograd: x.new_empty(_unflatten(geometry).weight_shape, dtype=dtype),
    _differentiate_weight_gradient,
    _save_factors,
)
