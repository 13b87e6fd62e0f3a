"""Operands on which cuDNN picks its channels-last kernels. Parameters are copied, never restrided."""

import torch
import torch.nn.functional as F

Parameters = tuple[torch.Tensor, torch.Tensor | None]  # the weight and the bias
_ALIGNED_BYTES = 16  # tensor cores want a voxel's channels to fill a multiple of this


def channels_last(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """With one channel either layout fits, and torch reads which is meant from the channel's stride."""
    if x.shape[1] == 1:
        return x.to(dtype).contiguous().squeeze(1).unsqueeze(-1).permute(0, 4, 1, 2, 3)
    if x.dtype == dtype:
        return x.contiguous(memory_format=torch.channels_last_3d)
    return x.to(dtype, memory_format=torch.channels_last_3d).contiguous(memory_format=torch.channels_last_3d)


def missing_channels(count: int, dtype: torch.dtype) -> int:
    return -count % (_ALIGNED_BYTES // dtype.itemsize)


def padded_input(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """With zero channels added, as `padded_parameters` expects."""
    if extra := missing_channels(x.shape[1], dtype):
        x = F.pad(x.to(dtype).permute(0, 2, 3, 4, 1), (0, extra)).permute(0, 4, 1, 2, 3)
    return channels_last(x, dtype)


def parameters(weight: torch.Tensor, bias: torch.Tensor | None, dtype: torch.dtype) -> Parameters:
    return channels_last(weight, dtype), bias if bias is None or bias.dtype == dtype else bias.to(dtype)


def padded_parameters(weight: torch.Tensor, bias: torch.Tensor | None, dtype: torch.dtype) -> Parameters:
    """With zero channels added at both ends of a convolution of one group."""
    first, second = (missing_channels(count, dtype) for count in weight.shape[:2])
    bias = None if bias is None else F.pad(bias, (0, missing_channels(len(bias), dtype)))
    return parameters(F.pad(weight, (0, 0, 0, 0, 0, 0, 0, second, 0, first)), bias, dtype)
