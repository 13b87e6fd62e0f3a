"""Pooling and upsampling of channels-last volumes on CUDA."""

import functools
import math
from typing import Any

import torch
import torch.nn.functional as F

from voxboost.core.geometry import Windows, is_channels_last
from voxboost.ops import autocast, checks, max_pooling, resampling, resampling_weights
from voxboost.ops.checks import Declined
from voxboost.ops.gpu import gradients, trial
from voxboost.ops.operator import Call, How
from voxboost.ops.resampling import Request
from voxboost.pending import history

_MOST_TAPS = 2**15 - 1  # what an int16 can number


def _check_layout(x: torch.Tensor) -> None:
    if not is_channels_last(x):
        raise Declined("channels-first input, which stock handles without converting")


class _MaxPool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, where: Windows, with_taps: bool, with_indices: bool) -> Any:
        from voxboost.cuda import max_pooling as kernels

        ctx.passes, ctx.where = kernels.passes(where.axes), where
        y, indices, taps = kernels.pool(gradients.dense(x), ctx.passes, with_taps, with_indices)
        ctx.save_for_backward(x, *taps)
        ctx.set_materialize_grads(False)
        return y, indices

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor | None, _indices: None) -> Any:
        from voxboost.cuda import max_pooling as kernels

        x, *taps = ctx.saved_tensors
        if gradient is None:
            return None, None, None, None
        if gradients.needs_definition(gradient):
            _, _, kernel, stride, padding, dilation = zip(*ctx.where.axes, strict=True)
            depth, height, width = ctx.where.output_size

            def definition(x: torch.Tensor) -> torch.Tensor:  # rounding up never gives fewer outputs
                return F.max_pool3d(x, kernel, stride, padding, dilation, True)[..., :depth, :height, :width]

            return *history.through_definition(definition, [x], [True], gradient), None, None, None
        return kernels.unpool(gradients.dense(gradient), ctx.passes, taps), None, None, None


@max_pooling.max_pool3d.kernel("cuda")
def _max_pool(call: Call, how: How) -> Any:
    x, return_indices = call.input, call.return_indices
    _check_layout(x)
    where = max_pooling.sliding_windows(call)
    if math.prod(axis.kernel for axis in where.axes) > _MOST_TAPS or math.prod(where.input_size) >= 2**31:
        raise Declined("the window or one channel is too large")

    def ours(x: torch.Tensor) -> Any:
        y, indices = _MaxPool.apply(checks.batched(x), where, history.needs_gradient(x), return_indices)
        return (
            (checks.batched_like(y, x), checks.batched_like(indices, x))
            if return_indices
            else checks.batched_like(y, x)
        )

    details = x.shape[-4], tuple(axis[2:] for axis in where.axes), return_indices
    return trial.choose(
        "max pooling", details, trial.triton(ours), lambda x: call.operator.definition(x, *call[1:]), [x]
    )(x)


@functools.lru_cache(256)
def _tables(request: Request, adjoint: bool, device: torch.device) -> Any:
    from voxboost.cuda.resampling import Tables

    by_axis = resampling_weights.by_axis(*request)
    return Tables.of(
        list(map(resampling_weights.transposed, by_axis, request.where.input_size)) if adjoint else by_axis, device
    )


class _Resample(torch.autograd.Function):
    """Its gradient is itself, with transposed weights."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, request: Request, adjoint: bool, dtype: torch.dtype) -> torch.Tensor:
        from voxboost.cuda import resampling as kernels

        ctx.arguments = request, not adjoint, x.dtype
        return kernels.resample(gradients.dense(x), _tables(request, adjoint, x.device), dtype)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return _Resample.apply(gradient, *ctx.arguments), None, None, None


@resampling.avg_pool3d.kernel("cuda")
@resampling.interpolate.kernel("cuda")
def _resample(call: Call, how: How) -> torch.Tensor:
    x, request = call.input, resampling.request_of(call)
    _check_layout(x)
    if trial.is_capturing(x.device):
        raise Declined("a CUDA graph would outlive this kernel's tables")
    dtype = autocast.output_dtype(resampling.STOCK[request.method], x)

    def ours(x: torch.Tensor) -> torch.Tensor:
        return checks.batched_like(_Resample.apply(checks.batched(x), request, False, dtype), x)

    def theirs(x: torch.Tensor) -> torch.Tensor:
        return checks.batched_like(gradients.dense(checks.batched(call.operator.definition(x, *call[1:]))), x)

    ratios = tuple((axis.kernel, round(math.log2(axis.output / axis.input))) for axis in request.where.axes)
    return trial.choose(f"{request.method} resampling", (x.shape[-4], ratios), trial.triton(ours), theirs, [x])(x)
