"""Pooling and upsampling of channels-last volumes on CUDA."""

import functools
import math
from typing import Any

import torch
import torch.nn.functional as F

from voxboost import cuda
from voxboost.core import devices
from voxboost.core.geometry import Windows, is_channels_last
from voxboost.ops import autocast, checks, max_pooling, resampling, resampling_weights
from voxboost.ops.checks import Declined
from voxboost.ops.gpu import gradients, trial
from voxboost.ops.gpu.contest import Contest, Run
from voxboost.ops.operator import Call, How
from voxboost.ops.resampling import Request
from voxboost.pending import history

_MOST_TAPS = 2**15 - 1  # what an int16 can number


def _check_layout(x: torch.Tensor) -> None:
    if not is_channels_last(x):
        raise Declined("channels-first input, which stock handles without converting")


def _plan(x: torch.Tensor, where: Windows) -> Any:
    return cuda.kernels("max_pooling").plan(*x.shape[:2], where.axes)


class _MaxPool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, where: Windows, with_indices: bool) -> Any:
        ctx.plan, ctx.where = _plan(x, where), where
        y, indices, taps = ctx.plan.pool(gradients.dense(x), True, with_indices)
        ctx.save_for_backward(x, *taps)
        ctx.set_materialize_grads(False)
        return y, indices

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor | None, _indices: None) -> Any:
        x, *taps = ctx.saved_tensors
        if gradient is None:
            return None, None, None
        if gradients.needs_definition(gradient):
            _, _, kernel, stride, padding, dilation = zip(*ctx.where.axes, strict=True)
            depth, height, width = ctx.where.output_size

            def definition(x: torch.Tensor) -> torch.Tensor:  # rounding up never gives fewer outputs
                return F.max_pool3d(x, kernel, stride, padding, dilation, True)[..., :depth, :height, :width]

            return *history.through_definition(definition, [x], [True], gradient), None, None
        return ctx.plan.unpool(gradients.dense(gradient), taps), None, None


@max_pooling.max_pool3d.kernel("cuda")
def _max_pool(call: Call, how: How) -> Any:
    x, return_indices = call.input, call.return_indices
    _check_layout(x)
    where = max_pooling.sliding_windows(call)
    details = x.shape[-4], _windows_without_sizes(where), bool(return_indices)

    def ours(x: torch.Tensor) -> Any:
        volume = checks.batched(x)
        if x.requires_grad and torch.is_grad_enabled():
            y, indices = _MaxPool.apply(volume, where, return_indices)
        else:
            y, indices, _ = _plan(volume, where).pool(gradients.dense(volume), False, return_indices)
        y = checks.batched_like(y, x)
        return (y, checks.batched_like(indices, x)) if return_indices else y

    trial.choose("max pooling", details, [x], how.place, lambda: _contest(call, ours))
    return ours(x)


@functools.lru_cache(1024)
def _windows_without_sizes(where: Windows) -> tuple[Any, ...]:
    if math.prod(axis.kernel for axis in where.axes) > _MOST_TAPS or math.prod(where.input_size) >= 2**31:
        raise Declined("the window or one channel is too large")
    return tuple(axis[2:] for axis in where.axes)


def _contest(call: Call, ours: Run) -> Contest:
    return Contest(trial.triton(ours), lambda x: call.operator.definition(x, *call[1:]), [call.input])


@functools.lru_cache(256)
def _tables(request: Request, adjoint: bool, device: torch.device) -> Any:
    by_axis = resampling_weights.by_axis(*request)
    if adjoint:
        by_axis = list(map(resampling_weights.transposed, by_axis, request.where.input_size))
    return cuda.kernels("resampling").Tables.of(by_axis, device)


class _Resample(torch.autograd.Function):
    """Its gradient is itself, with transposed weights."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, request: Request, adjoint: bool, dtype: torch.dtype) -> torch.Tensor:
        ctx.arguments = request, not adjoint, x.dtype
        return cuda.kernels("resampling").resample(gradients.dense(x), _tables(request, adjoint, x.device), dtype)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return _Resample.apply(gradient, *ctx.arguments), None, None, None


@resampling.avg_pool3d.kernel("cuda")
@resampling.interpolate.kernel("cuda")
def _resample(call: Call, how: How) -> torch.Tensor:
    x, request = call.input, resampling.request_of(call)
    _check_layout(x)
    fixed = how.place.network if how.place and how.place.network.is_fixed else None
    if devices.is_capturing(x.device) and not fixed:
        raise Declined("a CUDA graph would outlive this kernel's tables")
    dtype = autocast.output_dtype(resampling.STOCK[request.method], x)

    def ours(x: torch.Tensor) -> torch.Tensor:
        return checks.batched_like(_Resample.apply(checks.batched(x), request, False, dtype), x)

    ratios = tuple((axis.kernel, round(math.log2(axis.output / axis.input))) for axis in request.where.axes)
    trial.choose(f"{request.method} resampling", (x.shape[-4], ratios), [x], how.place, lambda: _contest(call, ours))
    if not fixed:
        return ours(x)
    tables = fixed.kept(request, lambda: _tables(request, False, x.device))
    y = cuda.kernels("resampling").resample(gradients.dense(checks.batched(x)), tables, dtype)
    return checks.batched_like(y, x)
