"""Batch, instance and group norm."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from voxboost.core import torch_versions
from voxboost.core.fusion import FROZEN, IDENTITY, OVER_BATCH, Activation
from voxboost.core.geometry import has_adjacent_channels, is_dense
from voxboost.cpu import normalization as kernels
from voxboost.cpu import statistics
from voxboost.ir.graphs import Graph
from voxboost.ir.nodes import Node, primitive
from voxboost.ops import checks, combination, handover, norm_gradients
from voxboost.ops.checks import Declined, require
from voxboost.ops.operator import Call, Decision, How, always_channels_first, aten, binds, follows_input, operator
from voxboost.pending import borrowing, computing, history, norm_history, placeholders
from voxboost.pending.lazy import Lazy
from voxboost.pending.placeholders import Shown
from voxboost.plan import draft
from voxboost.plan.buffers import Buffer


def _stock_is_faster(call: Call, how: How) -> bool:
    return not placeholders.cell_of(call.input) and handover.applies(handover.norm, call.input)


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
        borrowing.stop(self.running)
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
    require(mean is None or (mean.is_contiguous() and variance.is_contiguous()))
    if call.operator is group_norm:
        require(x.shape[1] % request.groups == 0 and x.numel() > request.groups)
    else:
        require(mean is not None if request.groups == FROZEN else request.count > 1)
    return request


class Saving(NamedTuple):
    """What stock copies, and so lets the model change before the backward pass. It saves no bias at all."""

    copies_input: bool
    is_instance_norm: bool  # which is a batch norm of a view, with the samples side by side

    @classmethod
    def of(cls, call: Call) -> "Saving":
        x = call.input
        if call.operator is group_norm and not is_dense(x, channels_first=not call.operator.layout(call)):
            return cls(torch_versions.group_norm_saves_a_copy(), False)
        return cls(call.operator is instance_norm and not x.is_contiguous(), call.operator is instance_norm)

    def operands(self, x: torch.Tensor, weight: Any, bias: Any) -> tuple[Any, Any, Any]:
        if not history.needs_gradient(x, weight, bias):
            return x, weight, bias
        x = combination.private_copy(x) if self.copies_input else x[...] if self.is_instance_norm else x
        weight = weight.clone() if self.is_instance_norm and weight is not None else weight
        return x, weight, None if bias is None else bias.clone()


class Norm(NamedTuple):
    label: str
    groups: int
    eps: float
    activation: Activation = IDENTITY

    def takes(self, dtype: torch.dtype, activation: Activation) -> bool:
        """Whether it can add this activation, for an input of this dtype."""
        return True


@primitive("norm")
def STATISTICS(norm: Norm, x: torch.Tensor) -> torch.Tensor:
    return norm_gradients.statistics_of(x.double(), norm.groups)


@STATISTICS.lowering
def _measure(node: Node, graph: Graph, x: Buffer) -> Buffer:
    with draft.noting(method="in its reader"):
        sums = graph.moments.get(node.inputs[0]) or kernels.moments(x)
        return statistics.measured(sums, node.attributes.groups, math.prod(x.shape[2:]))


class Frozen(NamedTuple):
    label: str
    samples: int


@primitive("norm", is_part_of_reader=True)
def FROZEN_STATISTICS(frozen: Frozen, mean: torch.Tensor, variance: torch.Tensor) -> torch.Tensor:
    return torch.stack([mean, variance]).repeat(frozen.samples, 1, 1)


FROZEN_STATISTICS.lowering(lambda node, graph, mean, variance: statistics.frozen(mean, variance, node.shape[0]))


@primitive("norm", takes_activation=True, is_norm=True)
def NORMALIZE(norm: Norm, x: torch.Tensor, known: torch.Tensor, *parameters: Any) -> torch.Tensor:
    return norm_gradients.definition([x, *parameters], known, norm.eps, norm.activation)


@NORMALIZE.lowering
def _apply(node: Node, graph: Graph, x: Buffer, known: Buffer, weight: Any, bias: Any, slopes: Any) -> Buffer:
    norm = node.attributes
    draft.note_fused(norm.activation.kind)
    with draft.noting(method="normalization"):
        scaling = statistics.Scaling(known, weight, bias, norm.eps)
        return kernels.apply(x, scaling, norm.activation._replace(slopes=slopes))


@batch_norm.node("cpu")
@instance_norm.node("cpu")
@group_norm.node("cpu")
def _decide(call: Call, how: How) -> Decision:
    x, weight, bias, groups, eps, running, momentum = checked(call)
    run = functools.partial(_run, Norm(call.operator.label, groups, eps), momentum, Saving.of(call))
    return Decision(run, [x, weight, bias, *running])


def _run(
    norm: Norm, momentum: float, saving: Saving, shown: Shown, x: Any, weight: Any, bias: Any, *running: Any
) -> Any:
    x, weight, bias = saving.operands(x, weight, bias)
    source, waits, shape = placeholders.value_of(x, shown.waits), shown.waits, (len(x), 2, x.shape[1])
    if norm.groups == FROZEN:
        given = [borrowing.borrowed(each, waits) for each in running]
        known = Lazy(FROZEN_STATISTICS, Frozen(norm.label, shape[0]), given, shape, torch.float64)
    else:
        known = Lazy(STATISTICS, norm, [source], shape, torch.float64)
    value = source.then(
        NORMALIZE, norm, known, borrowing.parameter(weight, waits), borrowing.parameter(bias, waits), None
    )
    if norm.groups != FROZEN and running[0] is not None:  # which the model's code can see at once
        request = Request(x, weight, bias, norm.groups, norm.eps, running, momentum)
        request.update_running(*computing.compute(known).unbind(1))
    gradients = functools.partial(norm_gradients.gradients, norm.groups, norm.eps)
    return norm_history.record_norm(value, x, weight, bias, shown, gradients)
