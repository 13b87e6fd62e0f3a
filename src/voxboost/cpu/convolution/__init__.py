"""Convolution and its gradients. `algorithms` explains the method, and `dense` is the main kernel."""

import torch

from voxboost.core.fusion import Epilogue
from voxboost.core.geometry import Convolution
from voxboost.cpu import layout
from voxboost.cpu.convolution import depthwise, plans
from voxboost.jit import threads


def convolve(
    x: torch.Tensor, weight: torch.Tensor, geometry: Convolution, epilogue: Epilogue, dtype: torch.dtype, winograd: bool
) -> torch.Tensor:
    x, weight = layout.adjacent_channels(x), weight.contiguous()
    y = layout.empty(geometry.output_shape, dtype)
    if geometry.is_depthwise:
        depthwise.convolve(x, weight, y, geometry, epilogue)
        return y
    strides = x.stride(), y.stride()
    if not plans.Forward(geometry, strides, weight.dtype, winograd, threads.count())(x, weight, y, epilogue):
        plans.Forward(geometry, strides, weight.dtype, False, threads.count())(x, weight, y, epilogue)
    return y


def weight_gradient(
    x: torch.Tensor, gradient: torch.Tensor, geometry: Convolution, dtype: torch.dtype, winograd: bool
) -> torch.Tensor:
    if geometry.transposed:
        x, gradient, geometry = gradient, x, geometry.adjoint()
    x, gradient = layout.adjacent_channels(x), layout.adjacent_channels(gradient)
    strides = x.stride(), gradient.stride()
    if geometry.is_depthwise:
        result = depthwise.weight_gradient(x, gradient, geometry, dtype)
    else:
        result = plans.WeightGradient(geometry, strides, dtype, winograd, threads.count())(x, gradient)
    if result is None:
        result = plans.WeightGradient(geometry, strides, dtype, False, threads.count())(x, gradient)
    assert result is not None  # a direct plan always answers
    return result
