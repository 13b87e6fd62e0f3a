"""Operands on which cuDNN picks its channels-last kernels. Parameters are copied, never restrided."""

from collections.abc import Callable

import torch
import torch.nn.functional as F

Convolve = Callable[[torch.Tensor, torch.Tensor, torch.Tensor | None], torch.Tensor]
_ALIGNED_BYTES = 16  # tensor cores want a voxel's channels to fill a multiple of this


def channels_last(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """With one channel either layout fits, and torch reads which is meant from the channel's stride."""
    if x.shape[1] == 1:
        return x.to(dtype).contiguous().squeeze(1).unsqueeze(-1).permute(0, 4, 1, 2, 3)
    return x.to(dtype, memory_format=torch.channels_last_3d).contiguous(memory_format=torch.channels_last_3d)


def missing_channels(count: int, dtype: torch.dtype) -> int:
    return -count % (_ALIGNED_BYTES // dtype.itemsize)


def convolve(
    run: Convolve, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, dtype: torch.dtype
) -> torch.Tensor:
    y = run(channels_last(x, dtype), channels_last(weight, dtype), None if bias is None else bias.to(dtype))
    return y.contiguous(memory_format=torch.channels_last_3d)


def convolve_padded(
    run: Convolve,
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    dtype: torch.dtype,
    transposed: bool,
) -> torch.Tensor:
    """With zero channels added at both ends of a convolution of one group."""
    outputs = weight.shape[int(transposed)]
    first, second = (missing_channels(count, dtype) for count in weight.shape[:2])
    if extra := missing_channels(x.shape[1], dtype):
        x = F.pad(x.permute(0, 2, 3, 4, 1), (0, extra)).permute(0, 4, 1, 2, 3)
    bias = None if bias is None else F.pad(bias, (0, missing_channels(outputs, dtype)))
    y = convolve(run, x, F.pad(weight, (0, 0, 0, 0, 0, 0, 0, second, 0, first)), bias, dtype)
    return y if y.shape[1] == outputs else y[:, :outputs].clone(memory_format=torch.channels_last_3d)
