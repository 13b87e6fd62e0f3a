"""Norms on CUDA."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F

from voxboost.core.fusion import IDENTITY, Activation
from voxboost.ops import autocast, layout, norms
from voxboost.ops.checks import Declined
from voxboost.ops.gpu import gradients, trial
from voxboost.ops.norm_gradients import FROZEN, parameter_gradients
from voxboost.ops.operator import Call, How
from voxboost.pending import fusion, history
from voxboost.pending.values import Value, snapshot


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: torch.Tensor,
        weight: torch.Tensor | None,
        bias: torch.Tensor | None,
        slopes: torch.Tensor | None,
        how: "_How",
    ) -> Any:
        from voxboost.cuda import normalization as kernels

        mean, variance = how.frozen or kernels.statistics(gradients.dense(x), how.groups)
        y = how.apply(x, weight, bias, slopes, mean, variance)
        ctx.how = how
        ctx.save_for_backward(x, weight, bias, slopes, mean, variance)
        if how.frozen:
            return y
        ctx.mark_non_differentiable(mean, variance)
        return y, mean, variance

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor, *_: Any) -> Any:
        return *ctx.how.gradients(gradient, ctx.saved_tensors, ctx.needs_input_grad[:4]), None


@dataclass
class _How:
    """One norm and its activation, as functions of the input, the weight, the bias and PReLU's slopes."""

    kind: str
    groups: int
    eps: float
    activation: Activation
    frozen: Any  # the running mean and variance, if they stand in for the input's own; else empty
    dtype: torch.dtype  # of the result

    def _for_kernels(self, weight: Any, bias: Any, slopes: Any, mean: torch.Tensor, variance: torch.Tensor) -> Any:
        from voxboost.cuda import normalization as kernels

        return kernels.Norm(
            mean, variance, weight, bias, self.groups, self.eps, self.activation._replace(slopes=slopes)
        )

    def apply(self, x: torch.Tensor, *others: Any) -> torch.Tensor:
        from voxboost.cuda import normalization as kernels

        return kernels.apply(gradients.dense(x), self._for_kernels(*others), self.dtype)

    def gradients(self, gradient: torch.Tensor, saved: Sequence[Any], wanted: Sequence[bool]) -> Sequence[Any]:
        from voxboost.cuda import normalization as kernels

        if gradients.needs_definition(gradient):
            return history.through_definition(self.in_float32, saved[:4], wanted, gradient)
        x, gradient = gradients.dense(saved[0]), gradients.dense(gradient)
        for_input, rows = kernels.backward(x, gradient, self._for_kernels(*saved[1:]), bool(self.frozen))
        return for_input, *parameter_gradients(rows, saved[1:4], wanted[1:])

    def chosen(self, *operands: Any) -> trial.Run:
        details = operands[0].shape[1], self.groups, self.activation.kind, bool(self.frozen)
        return trial.choose(f"{self.kind} norm", details, trial.triton(self), self.stock, operands)

    def stock(
        self, x: torch.Tensor, weight: torch.Tensor | None, bias: torch.Tensor | None, slopes: torch.Tensor | None
    ) -> torch.Tensor:
        if self.kind == "group":
            y = F.group_norm(x, self.groups, weight, bias, self.eps)
        else:
            running = [each.to(x.dtype if weight is None else weight.dtype) for each in self.frozen] or (None, None)
            y = getattr(F, f"{self.kind}_norm")(x, *running, weight, bias, not self.frozen, 0.0, self.eps)
        layout.keep_gradient_channels_first(y)
        return gradients.dense(self.activation._replace(slopes=slopes).stock(y))

    def in_float32(self, x: torch.Tensor, *parameters: torch.Tensor | None) -> torch.Tensor:
        return self.stock(x.float().contiguous(), *(None if each is None else each.float() for each in parameters))

    def __call__(self, *operands: torch.Tensor | None) -> Any:
        return _Normalize.apply(*operands, self)


def _stock_group_norm(x: torch.Tensor) -> torch.Tensor:
    return F.group_norm(x.expand(1, 1, 1, 1, 2), 1)


def _how(call: Call, request: norms.Request) -> _How:
    x, kind, is_frozen = request.x, call.operator.name.removesuffix("_norm"), request.groups == FROZEN
    dtype = autocast.output_dtype(_stock_group_norm, x) if kind == "group" else x.dtype  # autocast widens only this
    frozen = tuple(map(snapshot, request.running)) if is_frozen else ()
    return _How(kind, 0 if is_frozen else request.groups, request.eps, IDENTITY, frozen, dtype)


@norms.batch_norm.kernel("cuda")
@norms.instance_norm.kernel("cuda")
@norms.group_norm.kernel("cuda")
def _normalize(call: Call, _: How) -> torch.Tensor:
    request = norms.checked(call)
    operands = request.x, request.weight, request.bias, None
    result = _how(call, request).chosen(*operands)(*operands)
    if request.updates_running:
        request.update_running(*(each.view(-1, request.x.shape[1]) for each in result[1:]))
    return result if request.groups == FROZEN else result[0]


@norms.batch_norm.role("cuda")
@norms.instance_norm.role("cuda")
@norms.group_norm.role("cuda")
def _normalize_later(call: Call, _: How) -> torch.Tensor:
    request = norms.checked(call)
    how = _how(call, request)
    how.chosen(history.opened(request.x), request.weight, request.bias, None)
    weight, bias = snapshot(request.weight), snapshot(request.bias)
    recipe = _Pending(call.operator.label, weight, bias, request.groups, request.eps, how.frozen, False, how)
    return norms.later(request, recipe, not call.operator.layout(call), how.dtype)


@dataclass
class _Pending(norms.PendingNorm):
    how: Any = None

    def measure(self, x: Value) -> None:
        from voxboost.cuda import normalization as kernels

        self.statistics = kernels.statistics(gradients.dense(x.tensor), self.groups)

    def takes(self, x: Value, activation: Activation, trains: bool) -> bool:
        operands = fusion.compute(x), self.weight, self.bias, activation.slopes
        try:
            replace(self.how, activation=activation).chosen(
                *(None if each is None else each.detach().requires_grad_(trains) for each in operands)
            )
        except Declined:
            return False
        return activation.slopes is None or self.how.dtype == x.dtype

    def apply(self, x: torch.Tensor, activation: Activation, in_place: bool) -> torch.Tensor:
        how = replace(self.how, activation=activation)
        return how.apply(x, self.weight, self.bias, activation.slopes, *self.statistics)

    def gradients(
        self, gradient: torch.Tensor, operands: Sequence[Any], activation: Activation, wanted: Sequence[bool]
    ) -> Sequence[torch.Tensor | None]:
        return replace(self.how, activation=activation).gradients(gradient, [*operands, *self.statistics], wanted)
