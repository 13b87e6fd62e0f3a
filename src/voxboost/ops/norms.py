"""Batch, instance and group norm."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from voxboost.core import torch_versions
from voxboost.core.fusion import IDENTITY, Activation, Source
from voxboost.core.geometry import has_adjacent_channels, is_dense
from voxboost.cpu import layout
from voxboost.cpu import normalization as kernels
from voxboost.cpu.coefficients import Affine, affine_of
from voxboost.ops import checks, combination, handover, norm_gradients
from voxboost.ops.checks import Declined, require
from voxboost.ops.norm_gradients import FROZEN, OVER_BATCH
from voxboost.ops.operator import Call, How, always_channels_first, aten, binds, follows_input, operator
from voxboost.pending import fusion, history, norm_history, placeholders
from voxboost.pending.values import Convolve, Normalize, Value, snapshot


def _stock_is_faster(call: Call, how: How) -> bool:
    cell = placeholders.cell_of(call.input)
    is_fused = cell is not None and isinstance(cell.value.recipe, Convolve)
    return not is_fused and handover.applies(handover.norm, call.input)


def _is_stock_safe(call: Call) -> bool:
    """On the CPU, channels-last group norm loses all accuracy on a large mean, and its backward pass can crash.

    The other two misread a channels-last gradient by the stride of an axis of size 1.
    """
    x, trains = call.input, torch.is_grad_enabled()
    if call.operator is batch_norm and call.training is False and not trains:
        return True  # with nothing to sum, it is as accurate in either layout
    return x.is_contiguous() and not (trains and 1 in x.shape and call.operator is not group_norm)


_RULES: dict[str, Any] = {"cost": _stock_is_faster, "is_stock_safe": _is_stock_safe}


@operator(
    "batch_norm", F.batch_norm, layout=lambda call: not call.input.is_contiguous() and follows_input(call), **_RULES
)
def batch_norm(
    input: torch.Tensor,
    running_mean: torch.Tensor | None,
    running_var: torch.Tensor | None,
    weight: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> torch.Tensor:
    return F.batch_norm(input, running_mean, running_var, weight, bias, training, momentum, eps)


@operator("instance_norm", F.instance_norm, layout=always_channels_first, **_RULES)
def instance_norm(
    input: torch.Tensor,
    running_mean: torch.Tensor | None = None,
    running_var: torch.Tensor | None = None,
    weight: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> torch.Tensor:
    return F.instance_norm(input, running_mean, running_var, weight, bias, use_input_stats, momentum, eps)


@operator("group_norm", F.group_norm, layout=lambda call: call.input.is_cpu and follows_input(call), **_RULES)
def group_norm(
    input: torch.Tensor,
    num_groups: int,
    weight: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    eps: float = 1e-5,
) -> torch.Tensor:
    return F.group_norm(input, num_groups, weight, bias, eps)


def _weights_first(
    bind: Callable[..., Call], x: Any, weight: Any, bias: Any, mean: Any, variance: Any, *rest: Any
) -> Call | None:
    """aten's order, which ends with a flag for cuDNN."""
    return bind(x, mean, variance, weight, bias, *rest[:3]) if len(rest) == 4 else None


binds(torch.batch_norm, aten.batch_norm.default)(functools.partial(_weights_first, batch_norm.bind))
binds(torch.instance_norm, aten.instance_norm.default)(functools.partial(_weights_first, instance_norm.bind))
binds(torch.group_norm, aten.group_norm.default)(lambda *args, **kwargs: group_norm.bind(*args[:5], **kwargs))


class Request(NamedTuple):
    """Any of the three, in the same words."""

    x: torch.Tensor
    weight: torch.Tensor | None
    bias: torch.Tensor | None
    groups: int  # that share statistics in each sample; or OVER_BATCH, or FROZEN
    eps: float
    running: Sequence[Any] = (None, None)  # the mean and the variance
    momentum: float = 0.0

    @classmethod
    def of(cls, call: Call) -> "Request":
        if call.operator is group_norm:
            return cls(call.input, call.weight, call.bias, checks.whole(call.num_groups, 1), call.eps)
        x, mean, variance, weight, bias, measures, momentum, eps = call
        groups = FROZEN if not measures else OVER_BATCH if call.operator is batch_norm else x.shape[1]
        return cls(x, weight, bias, groups, eps, (mean, variance), momentum)

    @property
    def count(self) -> int:  # type: ignore[override]
        """Of a channel's values that share statistics."""
        return math.prod(self.x.shape[2:]) * (len(self.x) if self.groups == OVER_BATCH else 1)

    @property
    def updates_running(self) -> bool:
        return self.groups != FROZEN and self.running[0] is not None

    def update_running(self, mean: torch.Tensor, variance: torch.Tensor) -> None:
        """From statistics for [samples, channels]."""
        corrections = 1, self.count / (self.count - 1)
        for buffer, observed, correction in zip(self.running, (mean, variance), corrections, strict=True):
            observed = observed[0] if len(observed) == 1 else observed.mean(0)
            # Through `.data`, since stock's update is no change that autograd objects to.
            kept = buffer.to(observed.dtype) * (1 - self.momentum)
            torch.add(kept, observed, alpha=self.momentum * correction, out=buffer.data)


def checked(call: Call) -> Request:
    request = Request.of(call)
    x, (mean, variance) = request.x, request.running
    if x.shape[1] == 1 or not has_adjacent_channels(placeholders.likeness(x)):
        raise Declined("channels-first input, which stock handles without converting")
    parameters = request.weight, request.bias, mean, variance
    checks.check_per_channel(x.shape[1], *parameters, like=x)
    dtypes = {parameter.dtype for parameter in parameters if parameter is not None}
    require(dtypes <= {x.dtype} or dtypes == {torch.float32})
    require(isinstance(request.eps, (int, float)) and request.eps > 0 and isinstance(request.momentum, (int, float)))
    require((mean is None) == (variance is None) and not history.needs_gradient(mean, variance))
    if call.operator is group_norm:
        require(x.shape[1] % request.groups == 0 and x.numel() > request.groups)
    else:
        require(mean is not None if request.groups == FROZEN else request.count > 1)
    return _as_stock_saves(request, call) if history.needs_gradient(x, request.weight, request.bias) else request


def _as_stock_saves(request: Request, call: Call) -> Request:
    """With a copy of whatever stock does not save itself, and so lets the model change before the backward pass."""
    x, weight, bias = request[:3]
    if call.operator is instance_norm:  # which is a batch norm of the samples side by side
        x = x[...] if x.is_contiguous() else combination.private_copy(x)
        weight = None if weight is None else weight.clone()
    elif call.operator is group_norm and not is_dense(x, channels_first=not call.operator.layout(call)):
        x = combination.private_copy(x) if torch_versions.group_norm_saves_a_copy() else x
    return request._replace(x=x, weight=weight, bias=None if bias is None else bias.clone())


@batch_norm.kernel("cpu")
@instance_norm.kernel("cpu")
@group_norm.kernel("cpu")
def _normalize(call: Call, how: How) -> torch.Tensor:
    x, weight, bias, groups, eps, running, _ = request = checked(call)
    mean, variance = running if groups == FROZEN else (None, None)
    y, mean, variance = norm_gradients.normalize(x, weight, bias, mean, variance, groups, eps, IDENTITY)
    if request.updates_running:
        request.update_running(mean, variance)
    return y


@batch_norm.role("cpu")
@instance_norm.role("cpu")
@group_norm.role("cpu")
def _normalize_later(call: Call, how: How) -> torch.Tensor:
    request = checked(call)
    return later(request, PendingNorm.of(call.operator.label, request), not call.operator.layout(call))


def later(
    request: Request, recipe: "PendingNorm", channels_first: bool, dtype: torch.dtype | None = None
) -> torch.Tensor:
    x = placeholders.value_of(request.x)
    value = Value(x.shape, dtype or x.dtype, x.device, recipe, [x])
    if request.updates_running:  # which the model's code can see at once
        fusion.compute(x)
        fusion.measure(value)
        request.update_running(*(each.view(-1, x.shape[1]) for each in recipe.statistics))
    return norm_history.record_norm(value, request.x, request.weight, request.bias, channels_first)


@dataclass
class PendingNorm(Normalize):
    label: str
    weight: torch.Tensor | None
    bias: torch.Tensor | None
    groups: int
    eps: float
    statistics: Sequence[torch.Tensor]
    is_readable: bool = True

    @classmethod
    def of(cls, label: str, request: Request) -> "PendingNorm":
        x, weight, bias, groups, eps, running, _ = request
        frozen = [x.new_empty(x.shape[:2], dtype=torch.float64).copy_(each) for each in running if groups == FROZEN]
        return cls(label, snapshot(weight), snapshot(bias), groups, eps, frozen)

    @property
    def is_frozen(self) -> bool:  # type: ignore[override]
        return self.groups == FROZEN

    def measure(self, x: Value) -> None:
        sums = kernels.moments(layout.dense_as(x.tensor, channels_first=False)) if x.sums is None else x.sums
        self.statistics = norm_gradients.statistics(sums, x.tensor, self.groups)

    def _affine(self) -> Affine:
        mean, variance = self.statistics
        return affine_of(mean, variance, self.weight, self.bias, self.eps)

    def source(self, x: torch.Tensor, activation: Activation) -> Source:
        return kernels.deferred(x, self._affine(), activation)

    def apply(self, x: torch.Tensor, activation: Activation, in_place: bool) -> torch.Tensor:
        dense = layout.dense_as(x, channels_first=False)
        return kernels.apply(dense, self._affine(), activation, in_place or dense is not x)

    def definition(self, x: torch.Tensor) -> torch.Tensor:
        given = self.statistics or (None, None)
        groups = FROZEN if self.statistics else self.groups
        return norm_gradients.definition([x, self.weight, self.bias, None, *given], groups, self.eps, "identity", 0.0)

    def folded(self, bias: torch.Tensor | None) -> tuple[torch.Tensor, torch.Tensor]:
        centre, scale, shift = (torch.from_numpy(each[0]) for each in self._affine())
        return scale, ((0 if bias is None else bias) - centre) * scale + shift

    def gradients(
        self, gradient: torch.Tensor, operands: Sequence[Any], activation: Activation, wanted: Sequence[bool]
    ) -> Sequence[torch.Tensor | None]:
        options = self.groups, self.eps, activation.kind, activation.alpha
        return norm_gradients.gradients(gradient, [*operands, *self.statistics], options, wanted)
