"""Every operator that has a counterpart on CUDA, under its own name."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from voxboost.core.geometry import Samples, is_channels_last
from voxboost.cuda import cudnn
from voxboost.ops import dispatch, labels
from voxboost.ops.dispatch import Declined, require
from voxboost.ops.gpu import trial
from voxboost.ops.gpu.norms import batch_norm, group_norm, instance_norm
from voxboost.ops.gpu.pooling import average_pool, interpolate, max_pool

__all__ = [
    "average_pool",
    "batch_norm",
    "convolution",
    "group_norm",
    "instance_norm",
    "interpolate",
    "max_pool",
    "resampled_argmax",
]


def convolution(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: int,
    *,
    transposed: bool = False,
    output_padding: Any = 0,
    padding_mode: str = "zeros",
    **for_the_cpu: Any,
) -> torch.Tensor:
    if x.dim() != 5 or padding_mode != "zeros" or for_the_cpu.get("epilogue") or for_the_cpu.get("sources"):
        raise Declined("only batched, zero-padded convolutions are fed to cuDNN")
    dispatch.check_tensor(weight, x)
    require(weight.dim() == 5)
    dispatch.check_per_channel(weight.shape[1] * groups if transposed else len(weight), bias, like=x)
    autocast = dispatch.autocast_dtype(x.device.type)
    require(autocast or {each.dtype for each in (x, weight, bias) if each is not None} == {x.dtype})
    dtype, operands = autocast or x.dtype, (x, weight, bias)

    def run(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        if transposed:
            return F.conv_transpose3d(x, weight, bias, stride, padding, output_padding, groups, dilation)
        return F.conv3d(x, weight, bias, stride, padding, dilation, groups)

    def stock(*operands: Any) -> torch.Tensor:
        """In half precision the next layer will want channels-last, so stock pays for getting there."""
        y = run(*operands)
        return y if dtype == torch.float32 else y.contiguous(memory_format=torch.channels_last_3d)

    candidates: dict[str, trial.Run] = {"cuDNN channels-last": functools.partial(cudnn.convolve, run, dtype=dtype)}
    if groups == 1 and any(cudnn.missing_channels(count, dtype) for count in weight.shape[:2]):
        candidates["cuDNN padded"] = functools.partial(cudnn.convolve_padded, run, dtype=dtype, transposed=transposed)
    if is_channels_last(x):
        candidates["cuDNN channels-first"] = lambda x, *rest: stock(x.contiguous(), *rest)
    details = repr((x.shape[1], weight.shape, stride, padding, dilation, groups, transposed, is_channels_last(x)))
    return trial.choose("convolution", details, candidates, stock, operands)(*operands)


def resampled_argmax(logits: torch.Tensor, samples: Sequence[Samples], regions: bool) -> torch.Tensor:
    def ours(logits: torch.Tensor) -> torch.Tensor:
        from voxboost.cuda import labels as kernels

        return kernels.label(logits.contiguous(), samples, regions)

    stock = functools.partial(labels.stock, samples=samples, regions=regions)
    return trial.choose("labelling", (logits.shape[-1], regions), trial.triton(ours), stock, [logits])(logits)
