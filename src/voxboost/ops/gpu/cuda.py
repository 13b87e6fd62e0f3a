"""Convolution and labelling on CUDA. Importing it enters every CUDA kernel in the table."""

import functools
from typing import Any

import torch

from voxboost.core.geometry import is_channels_last
from voxboost.cuda import cudnn
from voxboost.ops import autocast, checks, convolution, labels
from voxboost.ops.checks import Declined, require
from voxboost.ops.gpu import norms, pooling, trial  # noqa: F401
from voxboost.ops.operator import Call, How


@convolution.conv3d.kernel("cuda")
@convolution.conv_transpose3d.kernel("cuda")
def _convolve(call: Call, how: How) -> torch.Tensor:
    (x, weight, bias), groups, transposed = call[:3], call.groups, call.operator is convolution.conv_transpose3d
    if x.dim() != 5:
        raise Declined("only batched convolutions are fed to cuDNN")
    checks.check_tensor(weight, x)
    require(weight.dim() == 5)
    checks.check_per_channel(weight.shape[1] * groups if transposed else len(weight), bias, like=x)
    cast = autocast.dtype(x.device.type)
    require(cast or {each.dtype for each in (x, weight, bias) if each is not None} == {x.dtype})
    dtype, operands = cast or x.dtype, (x, weight, bias)

    def run(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        return call.operator.definition(x, weight, bias, *call[3:])

    def stock(*operands: Any) -> torch.Tensor:
        """In half precision the next layer will want channels-last, so stock pays for getting there."""
        y = run(*operands)
        return y if dtype == torch.float32 else y.contiguous(memory_format=torch.channels_last_3d)

    candidates: dict[str, trial.Run] = {"cuDNN channels-last": functools.partial(cudnn.convolve, run, dtype=dtype)}
    if groups == 1 and any(cudnn.missing_channels(count, dtype) for count in weight.shape[:2]):
        candidates["cuDNN padded"] = functools.partial(cudnn.convolve_padded, run, dtype=dtype, transposed=transposed)
    if is_channels_last(x):
        candidates["cuDNN channels-first"] = lambda x, *rest: stock(x.contiguous(), *rest)
    details = repr((x.shape[1], weight.shape, call[3:], transposed, is_channels_last(x)))
    return trial.choose("convolution", details, candidates, stock, operands)(*operands)


@labels.label.kernel("cuda")
def _label(call: Call, how: How) -> torch.Tensor:
    logits, samples, regions = call

    def ours(logits: torch.Tensor) -> torch.Tensor:
        from voxboost.cuda import labels as kernels

        return kernels.label(logits.contiguous(), samples, regions)

    stock = functools.partial(labels.label.definition, samples=samples, regions=regions)
    return trial.choose("labelling", (logits.shape[-1], regions), trial.triton(ours), stock, [logits])(logits)
