"""Pooling and upsampling of channels-last volumes on CUDA."""

import functools
import math
from collections.abc import Hashable
from typing import Any

import torch
import torch.nn.functional as F

from voxboost import cuda
from voxboost.core import devices
from voxboost.core.geometry import Windows, is_channels_last
from voxboost.ops import autocast, checks, max_pooling, resampling, resampling_weights
from voxboost.ops.checks import Declined
from voxboost.ops.gpu import at_once, gradients, networks, trial
from voxboost.ops.gpu.contest import Contest, Run, Verdict
from voxboost.ops.operator import Call, Decision, How
from voxboost.ops.resampling import Request
from voxboost.pending import history, placeholders

_MOST_TAPS = 2**15 - 1  # what an int16 can number


def _check_layout(x: torch.Tensor) -> None:
    checks.require(x.dim() == 5)
    if not is_channels_last(placeholders.likeness(x)):
        raise Declined("channels-first input, which stock handles without converting")


def _judge(name: str, details: Hashable, call: Call, how: How, ours: Run) -> Verdict:
    operands = [placeholders.likeness(call.input)]

    def prepare() -> Contest:
        return Contest(trial.triton(ours), lambda x: call.operator.definition(x, *call[1:]), operands)

    return trial.won(trial.judge(name, (call.input.shape[1], details), operands, how.place, prepare), how.place)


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


def _max_pool(where: Windows, with_indices: bool, x: torch.Tensor) -> Any:
    if x.requires_grad and torch.is_grad_enabled():
        y, indices = _MaxPool.apply(x, where, with_indices)
    else:
        y, indices, _ = _plan(x, where).pool(gradients.dense(x), False, with_indices)
    return (y, indices) if with_indices else y


@max_pooling.max_pool3d.node("cuda")
def _decide_max_pooling(call: Call, how: How) -> Decision:
    _check_layout(call.input)
    where, with_indices = max_pooling.sliding_windows(call), bool(call.return_indices)
    ours = functools.partial(_max_pool, where, with_indices)
    verdict = _judge("max pooling", (_windows_without_sizes(where), with_indices), call, how, ours)
    return at_once.decision(call, how, verdict, ours, [call.input])


@functools.lru_cache(1024)
def _windows_without_sizes(where: Windows) -> tuple[Any, ...]:
    if math.prod(axis.kernel for axis in where.axes) > _MOST_TAPS or math.prod(where.input_size) >= 2**31:
        raise Declined("the window or one channel is too large")
    return tuple(axis[2:] for axis in where.axes)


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


def _resample(request: Request, dtype: torch.dtype, is_fixed: bool, x: torch.Tensor) -> torch.Tensor:
    if not is_fixed:
        return _Resample.apply(x, request, False, dtype)
    tables = networks.current().kept(request, lambda: _tables(request, False, x.device))
    return cuda.kernels("resampling").resample(gradients.dense(x), tables, dtype)


@resampling.avg_pool3d.node("cuda")
@resampling.interpolate.node("cuda")
def _decide_resampling(call: Call, how: How) -> Decision:
    x, request, is_fixed = call.input, resampling.request_of(call), bool(how.place and how.place.is_fixed)
    _check_layout(x)
    if devices.is_capturing(x.device) and not is_fixed:
        raise Declined("a CUDA graph would outlive this kernel's tables")
    ours = functools.partial(_resample, request, autocast.output_dtype(resampling.STOCK[request.method], x))
    ratios = tuple((axis.kernel, round(math.log2(axis.output / axis.input))) for axis in request.where.axes)
    verdict = _judge(f"{request.method} resampling", ratios, call, how, functools.partial(ours, False))
    return at_once.decision(call, how, verdict, functools.partial(ours, is_fixed), [x])
