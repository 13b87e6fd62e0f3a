"""Checks the arguments of a pooling, and works out its windows."""

import functools
from typing import Any

import torch

from voxboost.core.arithmetic import ceil_div
from voxboost.core.geometry import Axis, Windows
from voxboost.ops.checks import require, triple


def sliding(x: torch.Tensor, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool) -> Windows:
    require(type(ceil_mode) is bool)
    if stride is None or (isinstance(stride, (tuple, list)) and not stride):
        stride = kernel
    return _sliding(x.shape, triple(kernel, 1), triple(stride, 1), triple(padding, 0), triple(dilation, 1), ceil_mode)


@functools.lru_cache(1024)
def _sliding(
    shape: tuple[int, ...],
    kernels: tuple[int, ...],
    strides: tuple[int, ...],
    paddings: tuple[int, ...],
    dilations: tuple[int, ...],
    ceil_mode: bool,
) -> Windows:
    axes = []
    for size, kernel, stride, padding, dilation in zip(shape[-3:], kernels, strides, paddings, dilations, strict=True):
        room = size + 2 * padding - dilation * (kernel - 1) - 1
        output = (ceil_div(room, stride) if ceil_mode else room // stride) + 1
        if ceil_mode and (output - 1) * stride >= size + padding:
            output -= 1  # a window may not start in the trailing padding
        require(output > 0 and padding <= kernel // 2)
        axes.append(Axis(size, output, kernel, stride, padding, dilation))
    return Windows(tuple(axes))


def adaptive(x: torch.Tensor, output_size: Any) -> Windows:
    sizes = x.shape[-3:]
    if isinstance(output_size, (tuple, list)) and len(output_size) == 3:
        output_size = [size if wanted is None else wanted for size, wanted in zip(sizes, output_size, strict=True)]
    return between(sizes, triple(output_size, 1, single=False))


def between(inputs: tuple[int, ...], outputs: tuple[int, ...]) -> Windows:
    return Windows(tuple(Axis(*sizes, 1, 1, 0, 1) for sizes in zip(inputs, outputs, strict=True)), adaptive=True)
