"""A 1×1×1 convolution on a GPU, which a sliding window may apply after blending."""

from typing import Any, NamedTuple

import torch

from voxboost.core.geometry import Convolution
from voxboost.cuda import cudnn
from voxboost.ir.nodes import primitive


class Head(NamedTuple):
    geometry: Convolution
    dtype: torch.dtype


@primitive("convolution", is_only_defined=True)
def HEAD(head: Head, x: torch.Tensor, weight: torch.Tensor, bias: Any) -> torch.Tensor:
    return torch.conv3d(cudnn.channels_last(x, head.dtype), *cudnn.parameters(weight, bias, head.dtype))
