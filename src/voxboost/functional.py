"""Faster versions of functions in `torch.nn.functional`, with the same signatures and results.

A channels-first input gives a channels-first result. A channels-last input gives a channels-last
one, as does a convolution's input with a single channel. Whatever has no kernel goes to PyTorch.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from voxboost.ops import convolution, layout, max_pooling, normalization, resampling
from voxboost.ops.trilinear import bilinear, trilinear

__all__ = [
    "adaptive_avg_pool3d",
    "adaptive_max_pool3d",
    "avg_pool3d",
    "batch_norm",
    "bilinear",
    "conv3d",
    "conv_transpose3d",
    "group_norm",
    "instance_norm",
    "interpolate",
    "max_pool3d",
    "trilinear",
]

_Sizes = int | Sequence[int]
_Optional = torch.Tensor | None


def conv3d(
    input: torch.Tensor,
    weight: torch.Tensor,
    bias: _Optional = None,
    stride: _Sizes = 1,
    padding: _Sizes | str = 0,
    dilation: _Sizes = 1,
    groups: int = 1,
) -> torch.Tensor:
    arguments: Any = input, weight, bias, stride, padding, dilation, groups
    y = convolution.convolution(*arguments, leaves=True)
    return layout.like_input(F.conv3d(*arguments), input, True) if y is None else layout.matching(y, input)


def conv_transpose3d(
    input: torch.Tensor,
    weight: torch.Tensor,
    bias: _Optional = None,
    stride: _Sizes = 1,
    padding: _Sizes = 0,
    output_padding: _Sizes = 0,
    groups: int = 1,
    dilation: _Sizes = 1,
) -> torch.Tensor:
    arguments = input, weight, bias, stride, padding, dilation, groups
    y = convolution.convolution(*arguments, transposed=True, output_padding=output_padding, leaves=True)
    if y is None:
        y = F.conv_transpose3d(input, weight, bias, stride, padding, output_padding, groups, dilation)
        return layout.like_input(y, input, True)
    return layout.matching(y, input)


def batch_norm(
    input: torch.Tensor,
    running_mean: _Optional,
    running_var: _Optional,
    weight: _Optional = None,
    bias: _Optional = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> torch.Tensor:
    arguments = running_mean, running_var, weight, bias, training, momentum, eps
    y = normalization.batch_norm(input, *arguments)
    return normalization.stock(F.batch_norm, input, *arguments) if y is None else y


def instance_norm(
    input: torch.Tensor,
    running_mean: _Optional = None,
    running_var: _Optional = None,
    weight: _Optional = None,
    bias: _Optional = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> torch.Tensor:
    arguments = running_mean, running_var, weight, bias, use_input_stats, momentum, eps
    y = normalization.instance_norm(input, *arguments)
    return normalization.stock(F.instance_norm, input, *arguments) if y is None else y


def group_norm(
    input: torch.Tensor, num_groups: int, weight: _Optional = None, bias: _Optional = None, eps: float = 1e-5
) -> torch.Tensor:
    y = normalization.group_norm(input, num_groups, weight, bias, eps)
    return normalization.stock(F.group_norm, input, num_groups, weight, bias, eps) if y is None else y


def max_pool3d(
    input: torch.Tensor,
    kernel_size: _Sizes,
    stride: _Sizes | None = None,
    padding: _Sizes = 0,
    dilation: _Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    arguments: Any = input, kernel_size, stride, padding, dilation, ceil_mode, return_indices
    y = max_pooling.max_pool(*arguments)
    return layout.like_input(F.max_pool3d(*arguments), input) if y is None else y


def adaptive_max_pool3d(input: torch.Tensor, output_size: Any, return_indices: bool = False) -> Any:
    arguments: Any = input, output_size, return_indices
    y = max_pooling.adaptive_max_pool(*arguments)
    return layout.like_input(F.adaptive_max_pool3d(*arguments), input) if y is None else y


def avg_pool3d(
    input: torch.Tensor,
    kernel_size: _Sizes,
    stride: _Sizes | None = None,
    padding: _Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> torch.Tensor:
    stride = () if stride is None else stride
    arguments: Any = input, kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override
    y = resampling.average_pool(*arguments)
    return layout.like_input(F.avg_pool3d(*arguments), input) if y is None else y


def adaptive_avg_pool3d(input: torch.Tensor, output_size: Any) -> torch.Tensor:
    y = resampling.adaptive_average_pool(input, output_size)
    return layout.like_input(F.adaptive_avg_pool3d(input, output_size), input) if y is None else y


def interpolate(
    input: torch.Tensor,
    size: _Sizes | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> torch.Tensor:
    arguments: Any = input, size, scale_factor, mode, align_corners, recompute_scale_factor, antialias
    y = None if antialias else resampling.interpolate(*arguments[:-1])
    return layout.like_input(F.interpolate(*arguments), input) if y is None else y
