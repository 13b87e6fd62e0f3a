"""Norms on CUDA."""

import functools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from voxboost import cuda
from voxboost.core import recorder
from voxboost.core.fusion import FROZEN, IDENTITY, Activation
from voxboost.ir.nodes import primitive
from voxboost.ops import autocast, conversions, norms
from voxboost.ops.checks import Declined
from voxboost.ops.gpu import at_once, gradients, networks, trial
from voxboost.ops.gpu.contest import Contest, Verdict
from voxboost.ops.gpu.networks import Place
from voxboost.ops.operator import Call, Decision, How
from voxboost.pending import borrowing, computing, history, norm_history, placeholders
from voxboost.pending.lazy import Lazy, snapshot
from voxboost.pending.placeholders import Shown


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
    dtype: torch.dtype  # of the result
    frozen: Any = ()  # the running mean and variance, if they stand in for the input's own. The tape keeps none.
    activation: str = "identity"
    alpha: float = 0.0

    def then(self, activation: Activation) -> "_Layer":
        return _Layer(*self[:5], activation.kind, activation.alpha)

    def plan(self, x: torch.Tensor) -> Any:
        return cuda.kernels("normalization").plan(x.shape, max(self.groups, 0), self.eps, self.activation, self.alpha)

    def forward(self, x: torch.Tensor, *parameters: Any, known: Any = None) -> tuple[torch.Tensor, ...]:
        """The result, the mean and the variance."""
        x, plan = gradients.dense(x), self.plan(x)
        statistics = known or self.frozen or plan.statistics(x)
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

    def verdict(self, operands: Sequence[Any], place: Place | None) -> Verdict:
        """The operands need have no values."""
        x, is_frozen = operands[0], self.groups == FROZEN

        def prepare() -> Contest:
            dtype = (x if operands[1] is None else operands[1]).dtype  # running statistics have their weight's
            running = (torch.linspace(0.5, end, x.shape[1], dtype=dtype, device=x.device) for end in (-1, 2))
            layer = self._replace(frozen=tuple(running) if is_frozen else ())
            return Contest(trial.triton(layer.run), layer._stock, operands)

        details = x.shape[1], self.groups, self.activation
        return trial.judge(self.operator.replace("_", " "), details, operands, place, prepare)

    def _stock(self, x: torch.Tensor, weight: Any, bias: Any, slopes: Any) -> torch.Tensor:
        if self.operator == "group_norm":
            y = F.group_norm(x, self.groups, weight, bias, self.eps)
        else:
            running = [each.to(x.dtype if weight is None else weight.dtype) for each in self.frozen] or (None, None)
            y = getattr(F, self.operator)(x, *running, weight, bias, not self.frozen, 0.0, self.eps)
        conversions.keep_gradient_channels_first(y)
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


class _Norm(NamedTuple):
    """What the tape keeps of a call."""

    layer: _Layer
    momentum: float
    saving: norms.Saving
    verdict: Verdict
    place: Place | None
    fused: dict[Hashable, Verdict]  # for each activation that has followed it


class _Pending(NamedTuple):
    label: str
    layer: _Layer
    norm: _Norm
    number: int | None  # of its call in the network
    likenesses: Sequence[Any]  # of its operands, for their sizes and whether they need gradients
    activation: Activation = IDENTITY

    def takes(self, dtype: torch.dtype, activation: Activation) -> bool:
        """If it was tried with this activation, those times replace the norm's own."""
        norm, slopes = self.norm, activation.slopes
        if slopes is not None and self.layer.dtype != dtype:
            return False
        form = slopes is not None and (slopes.shape, slopes.dtype, slopes.requires_grad)
        key = activation.kind, form, torch.is_grad_enabled(), networks.conditions(self.likenesses[0].device)
        try:
            if key not in norm.fused:
                norm.fused[key] = norm.layer.then(activation).verdict((*self.likenesses, slopes), norm.place)
            trial.note(norm.fused[key], norm.place, self.number)
        except Declined:
            return False
        return True


@primitive("norm", is_only_defined=True)
def _STATISTICS(norm: _Pending, x: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return norm.layer.frozen or norm.layer.plan(x).statistics(gradients.dense(x))


@primitive("norm", takes_activation=True, is_norm=True, is_only_defined=True)
def _NORMALIZE(norm: _Pending, x: torch.Tensor, known: Any, *parameters: Any) -> torch.Tensor:
    """Without `known` statistics, it finds them."""
    if (step := recorder.open_step()) and norm.activation != IDENTITY:
        step.fused.append(norm.activation.kind)
    return norm.layer.then(norm.activation).forward(x, *parameters, known=known)[0]


@norms.batch_norm.node("cuda")
@norms.instance_norm.node("cuda")
@norms.group_norm.node("cuda")
def _decide(call: Call, how: How) -> Decision:
    x, weight, bias, groups, eps, running, momentum = norms.checked(call)
    is_widened = call.operator is norms.group_norm  # the only one that autocast may widen
    dtype = autocast.output_dtype(_stock_group_norm, x) if is_widened else x.dtype
    layer = _Layer(call.operator.name, groups, eps, dtype)
    verdict = trial.won(layer.verdict((placeholders.likeness(x), weight, bias, None), how.place), how.place)
    norm = _Norm(layer, momentum, norms.Saving.of(call), verdict, how.place, {})
    return Decision(functools.partial(_run, norm), [x, weight, bias, *running])


def _run(norm: _Norm, shown: Shown, x: torch.Tensor, weight: Any, bias: Any, *running: Any) -> torch.Tensor:
    layer, place = norm.layer, norm.place
    if layer.groups == FROZEN:
        layer = layer._replace(frozen=tuple(map(snapshot, running)))
    updates, trains = running[0] is not None and not layer.frozen, history.needs_gradient(x, weight, bias)
    request = norms.Request(x, weight, bias, layer.groups, layer.eps, running, norm.momentum) if updates else None
    operands = norm.saving.operands(x, weight, bias) if trains else (x, weight, bias)
    if not shown.waits:
        compute = functools.partial(_normalize, layer, request)
        return at_once.run(layer.operator, norm.verdict, place, compute, shown, *operands)

    trial.note(norm.verdict, place)
    number, may_change = networks.current().number if place else None, not (place and place.is_fixed)
    pending = _Pending(layer.operator, layer, norm, number, (placeholders.likeness(x), weight, bias))
    x, weight, bias = operands
    source = placeholders.value_of(x)
    known: Any = Lazy(_STATISTICS, pending, [source], (), torch.float32) if updates or trains else None
    inputs = source, known, borrowing.parameter(weight, may_change), borrowing.parameter(bias, may_change), None
    value = Lazy(_NORMALIZE, pending, inputs, source.shape, layer.dtype)
    if request:
        _update(request, computing.compute(known))
    if not trains:
        return history.record(value, shown)
    return norm_history.record_norm(value, x, weight, bias, shown, functools.partial(_differentiate, layer))


def _normalize(layer: _Layer, request: norms.Request | None, x: torch.Tensor, weight: Any, bias: Any) -> torch.Tensor:
    y, *statistics = layer.run(x, weight, bias, None)
    if request:
        _update(request, statistics)
    return y


def _update(request: norms.Request, statistics: Sequence[torch.Tensor]) -> None:
    request.update_running(*(each.view(-1, request.x.shape[1]) for each in statistics))


def _differentiate(
    layer: _Layer, gradient: torch.Tensor, operands: Sequence[Any], known: Any, activation: Activation, wanted: Any
) -> Sequence[Any]:
    return layer.then(activation).gradients(gradient, [*operands, *known], wanted)
