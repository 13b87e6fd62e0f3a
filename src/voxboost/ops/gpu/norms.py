"""Norms on CUDA."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from voxboost import cuda
from voxboost.core.fusion import Activation
from voxboost.ops import autocast, layout, norms
from voxboost.ops.checks import Declined
from voxboost.ops.gpu import gradients, trial
from voxboost.ops.gpu.contest import Contest
from voxboost.ops.gpu.networks import Place
from voxboost.ops.norm_gradients import FROZEN
from voxboost.ops.operator import Call, How
from voxboost.pending import history, placeholders
from voxboost.pending.values import Value, snapshot


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: Any, bias: Any, slopes: Any, layer: "_Layer", found: Any) -> Any:
        y, *statistics = layer.forward(x, weight, bias, slopes)
        found += statistics  # as results, each would cost autograd more than a launch
        ctx.layer = layer
        ctx.save_for_backward(x, weight, bias, slopes, *statistics)
        return y

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return *ctx.layer.gradients(gradient, ctx.saved_tensors, ctx.needs_input_grad[:4]), None, None


class _Layer(NamedTuple):
    """One norm and its activation, as functions of the input, the weight, the bias and PReLU's slopes."""

    operator: str
    groups: int
    eps: float
    frozen: Any  # the running mean and variance, if they stand in for the input's own; else empty
    dtype: torch.dtype  # of the result
    activation: str = "identity"
    alpha: float = 0.0

    @classmethod
    def of(cls, call: Call, request: norms.Request) -> "_Layer":
        x, is_frozen = request.x, request.groups == FROZEN
        is_widened = call.operator is norms.group_norm  # the only one that autocast may widen
        dtype = autocast.output_dtype(_stock_group_norm, x) if is_widened else x.dtype
        frozen = tuple(map(snapshot, request.running)) if is_frozen else ()
        return cls(call.operator.name, 0 if is_frozen else request.groups, request.eps, frozen, dtype)

    def then(self, activation: Activation) -> "_Layer":
        return _Layer(*self[:5], activation.kind, activation.alpha)

    def plan(self, x: torch.Tensor) -> Any:
        return cuda.kernels("normalization").plan(x.shape, self.groups, self.eps, self.activation, self.alpha)

    def forward(self, x: torch.Tensor, *parameters: Any) -> tuple[torch.Tensor, ...]:
        """The result, the mean and the variance."""
        x, plan = gradients.dense(x), self.plan(x)
        statistics = self.frozen or plan.statistics(x)
        return plan.apply(x, (*statistics, *_dense(x, *parameters)), self.dtype), *statistics

    def run(self, *operands: Any) -> tuple[torch.Tensor, ...]:
        if not history.needs_gradient(*operands):
            return self.forward(*operands)
        statistics: list[torch.Tensor] = []
        return _Normalize.apply(*operands, self, statistics), *statistics

    def gradients(self, gradient: torch.Tensor, saved: Sequence[Any], wanted: Sequence[bool]) -> Sequence[Any]:
        if gradients.needs_definition(gradient):
            return history.through_definition(self._in_float32, saved[:4], wanted, gradient)
        x, weight, bias, slopes, *statistics = saved
        coefficients = *statistics, *_dense(x, weight, bias, slopes)
        found = self.plan(x).backward(
            gradients.dense(x), gradients.dense(gradient), coefficients, wanted, bool(self.frozen)
        )
        return [*found[:3], found[3].sum_to_size(slopes.shape) if wanted[3] else None]

    def earn_place(self, operands: Sequence[Any], place: Place | None) -> None:
        """Raises `Declined` if stock is to run. The operands need have no values."""
        details = operands[0].shape[1], self.groups, self.activation, bool(self.frozen)
        name = self.operator.replace("_", " ")
        trial.choose(name, details, operands, place, lambda: Contest(trial.triton(self.run), self._stock, operands))

    def _stock(self, x: torch.Tensor, weight: Any, bias: Any, slopes: Any) -> torch.Tensor:
        if self.operator == "group_norm":
            y = F.group_norm(x, self.groups, weight, bias, self.eps)
        else:
            running = [each.to(x.dtype if weight is None else weight.dtype) for each in self.frozen] or (None, None)
            y = getattr(F, self.operator)(x, *running, weight, bias, not self.frozen, 0.0, self.eps)
        layout.keep_gradient_channels_first(y)
        return Activation(self.activation, self.alpha, slopes).stock(y)

    def _in_float32(self, x: torch.Tensor, *parameters: torch.Tensor | None) -> torch.Tensor:
        return self._stock(x.float().contiguous(), *(None if each is None else each.float() for each in parameters))


def _dense(x: torch.Tensor, weight: Any, bias: Any, slopes: Any) -> tuple[Any, ...]:
    """With a value for each channel."""
    return (
        None if weight is None else weight.contiguous(),
        None if bias is None else bias.contiguous(),
        None if slopes is None else slopes.expand(x.shape[1]).contiguous(),
    )


def _stock_group_norm(x: torch.Tensor) -> torch.Tensor:
    return F.group_norm(x.expand(1, 1, 1, 1, 2), 1)


@norms.batch_norm.kernel("cuda")
@norms.instance_norm.kernel("cuda")
@norms.group_norm.kernel("cuda")
def _normalize(call: Call, how: How) -> torch.Tensor:
    request = norms.checked(call)
    layer, operands = _Layer.of(call, request), (request.x, request.weight, request.bias, None)
    layer.earn_place(operands, how.place)
    y, *statistics = layer.run(*operands)
    if request.updates_running:
        request.update_running(*(each.view(-1, request.x.shape[1]) for each in statistics))
    return y


@norms.batch_norm.role("cuda")
@norms.instance_norm.role("cuda")
@norms.group_norm.role("cuda")
def _normalize_later(call: Call, how: How) -> torch.Tensor:
    x, weight, bias, groups, eps, *_ = request = norms.checked(call)
    layer, likenesses = _Layer.of(call, request), (placeholders.likeness(x), weight, bias, None)
    layer.earn_place(likenesses, how.place)
    if not (how.place and how.place.network.is_fixed):
        weight, bias = snapshot(weight), snapshot(bias)
    recipe = _Pending(call.operator.label, weight, bias, groups, eps, layer.frozen, False, layer, how.place, likenesses)
    return norms.later(request, recipe, not call.operator.layout(call), layer.dtype)


@dataclass
class _Pending(norms.PendingNorm):
    layer: Any = None
    place: Place | None = None
    likenesses: Sequence[Any] = ()  # of the norm's operands, for their sizes and whether they need gradients

    def measure(self, x: Value) -> None:
        self.statistics = self.layer.plan(x.tensor).statistics(gradients.dense(x.tensor))

    def takes(self, x: Value, activation: Activation, trains: bool) -> bool:
        if activation.slopes is not None and self.layer.dtype != x.dtype:
            return False
        try:
            self.layer.then(activation).earn_place((*self.likenesses[:3], activation.slopes), self.place)
        except Declined:
            return False
        return True

    def apply(self, x: torch.Tensor, activation: Activation, in_place: bool) -> torch.Tensor:
        coefficients = *self.statistics, *_dense(x, self.weight, self.bias, activation.slopes)
        return self.layer.then(activation).plan(x).apply(gradients.dense(x), coefficients, self.layer.dtype)

    def gradients(
        self, gradient: torch.Tensor, operands: Sequence[Any], activation: Activation, wanted: Sequence[bool]
    ) -> Sequence[torch.Tensor | None]:
        return self.layer.then(activation).gradients(gradient, [*operands, *self.statistics], wanted)
