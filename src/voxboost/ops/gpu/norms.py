"""Norms on CUDA."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

from voxboost.core.fusion import IDENTITY, Activation
from voxboost.ops import dispatch, layout, normalization
from voxboost.ops.dispatch import Declined, require
from voxboost.ops.gpu import gradients, trial
from voxboost.ops.normalize import parameter_gradients

Optional = torch.Tensor | None


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: Optional, bias: Optional, slopes: Optional, how: "_How") -> Any:
        from voxboost.cuda import normalization as kernels

        volume = gradients.dense(x)
        mean, variance = how.frozen or kernels.statistics(volume, how.groups)
        y = kernels.apply(volume, kernels.Norm(mean, variance, weight, bias, *how.options(slopes)), how.dtype)
        ctx.how = how
        ctx.save_for_backward(x, weight, bias, slopes, mean, variance)
        if how.frozen:
            return y
        ctx.mark_non_differentiable(mean, variance)
        return y, mean, variance

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor, *_: Any) -> Any:
        from voxboost.cuda import normalization as kernels

        x, weight, bias, slopes, mean, variance = ctx.saved_tensors
        if gradients.needs_definition(gradient):
            return *gradients.through_definition(
                ctx.how.in_float32, (x, weight, bias, slopes), ctx.needs_input_grad[:4], gradient
            ), None
        norm = kernels.Norm(mean, variance, weight, bias, *ctx.how.options(slopes))
        for_input, rows = kernels.backward(gradients.dense(x), gradients.dense(gradient), norm, bool(ctx.how.frozen))
        return for_input, *parameter_gradients(rows, (weight, bias, slopes), ctx.needs_input_grad[1:4]), None


@dataclass
class _How:
    """One norm and its activation, as functions of the input, the weight, the bias and PReLU's slopes."""

    kind: str
    groups: int
    eps: float
    activation: Activation
    frozen: Any  # the running mean and variance, if they stand in for the input's own; else empty
    dtype: torch.dtype  # of the result

    def options(self, slopes: Optional) -> tuple[int, float, Activation]:
        return self.groups, self.eps, self.activation._replace(slopes=slopes)

    def stock(self, x: torch.Tensor, weight: Optional, bias: Optional, slopes: Optional) -> torch.Tensor:
        if self.kind == "group":
            y = F.group_norm(x, self.groups, weight, bias, self.eps)
        else:
            running = [each.to(x.dtype if weight is None else weight.dtype) for each in self.frozen] or (None, None)
            y = getattr(F, f"{self.kind}_norm")(x, *running, weight, bias, not self.frozen, 0.0, self.eps)
        layout.keep_gradient_channels_first(y)
        return gradients.dense(self.activation._replace(slopes=slopes).stock(y))

    def in_float32(self, x: torch.Tensor, *parameters: Optional) -> torch.Tensor:
        return self.stock(x.float().contiguous(), *(None if each is None else each.float() for each in parameters))

    def __call__(self, *operands: Optional) -> Any:
        return _Normalize.apply(*operands, self)


def _stock_group_norm(x: torch.Tensor) -> torch.Tensor:
    return F.group_norm(x.expand(1, 1, 1, 1, 2), 1)


def _normalize(
    kind: str,
    x: torch.Tensor,
    weight: Optional,
    bias: Optional,
    groups: int,
    eps: float,
    activation: Activation,
    frozen: Any = (),
) -> Any:
    normalization.check_layout(x)
    normalization.check_arguments(x, eps, activation, weight, bias, *frozen)
    dtype = dispatch.output_dtype(_stock_group_norm, x) if kind == "group" else x.dtype  # autocast widens only this
    if activation.slopes is not None and dtype != x.dtype:
        raise Declined("PReLU would change the dtype")
    how, operands = _How(kind, groups, eps, activation, frozen, dtype), (x, weight, bias, activation.slopes)
    details = x.shape[1], groups, activation.kind, bool(frozen)
    return trial.choose(f"{kind} norm", details, trial.triton(how), how.stock, operands)(*operands)


def _tracked(
    kind: str,
    x: torch.Tensor,
    running_mean: Optional,
    running_var: Optional,
    weight: Optional,
    bias: Optional,
    own_statistics: bool,
    momentum: float,
    eps: float,
    activation: Activation = IDENTITY,
    _shortcuts: object = None,
    expected_channels: int | None = None,
) -> torch.Tensor:
    require(expected_channels in (None, x.shape[1]))
    normalization.check_running(x, running_mean, running_var, momentum, required=not own_statistics)
    if not own_statistics:
        return _normalize(kind, x, weight, bias, 0, eps, activation, (running_mean, running_var))
    count = math.prod(x.shape[2:]) * (len(x) if kind == "batch" else 1)
    require(count > 1)
    y, mean, variance = _normalize(kind, x, weight, bias, 0 if kind == "batch" else x.shape[1], eps, activation)
    normalization.update_running(
        (running_mean, running_var), mean.view(-1, x.shape[1]), variance.view(-1, x.shape[1]), count, momentum
    )
    return y


batch_norm, instance_norm = functools.partial(_tracked, "batch"), functools.partial(_tracked, "instance")


def group_norm(
    x: torch.Tensor,
    groups: int,
    weight: Optional,
    bias: Optional,
    eps: float,
    activation: Activation = IDENTITY,
    *_: object,
) -> torch.Tensor:
    require(type(groups) is int and groups > 0 and x.shape[1] % groups == 0 and x.numel() > groups)
    return _normalize("group", x, weight, bias, groups, eps, activation)[0]
