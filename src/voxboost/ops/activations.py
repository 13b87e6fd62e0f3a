"""ReLU, leaky ReLU, PReLU, ELU, SiLU and GELU."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from voxboost.core import devices
from voxboost.core.fusion import Activation
from voxboost.core.geometry import has_adjacent_channels, memory_order
from voxboost.ops import autocast, checks, handover, norm_gradients
from voxboost.ops.checks import Declined, require
from voxboost.ops.norm_gradients import FROZEN
from voxboost.ops.operator import Call, How, aten, binds, operator
from voxboost.pending import fusion, history, norm_history, placeholders
from voxboost.pending.values import Activate, Normalize, Value, snapshot


def _stock_is_faster(call: Call, how: How) -> bool:
    cell = placeholders.cell_of(call.input)
    is_fused = cell is not None and cell.value.tensor is None
    return not is_fused and (call.inplace or handover.applies(handover.activation, call.input))


@operator("activate", layout=lambda call: memory_order(call.input) == "last", cost=_stock_is_faster, is_public=False)
def activate(input: torch.Tensor, activation: Activation, inplace: bool = False) -> torch.Tensor:
    """The callers of an operator that works in place run stock themselves, if it has no part to play."""
    return activation.stock(input)


def _bind(x: Any, kind: str, alpha: Any = 0.0, inplace: bool = False, slopes: Any = None) -> Call | None:
    is_ordered = isinstance(x, torch.Tensor) and x.layout is torch.strided and not x.is_nested and x.dim() == 5
    is_ordered = is_ordered and memory_order(x) is not None
    return activate.bind(x, Activation(kind, alpha, slopes), inplace) if is_ordered else None


def _relu(input: Any, inplace: bool = False) -> Call | None:
    return _bind(input, "relu", inplace=inplace)


def _leaky_relu(input: Any, negative_slope: Any = 0.01, inplace: bool = False) -> Call | None:
    return _bind(input, "leaky_relu", negative_slope, inplace)


def _elu(input: Any, alpha: Any = 1.0, scale: Any = 1, input_scale: Any = 1, inplace: bool = False) -> Call | None:
    return _bind(input, "elu", alpha, inplace) if (scale, input_scale) == (1, 1) else None


def _silu(input: Any, inplace: bool = False) -> Call | None:
    return _bind(input, "silu", inplace=inplace)


for _binder, _pure, _in_place in (
    (
        _relu,
        (F.relu, torch.relu, torch.Tensor.relu, aten.relu.default),
        (F.relu_, torch.Tensor.relu_, aten.relu_.default),
    ),
    (_leaky_relu, (F.leaky_relu, aten.leaky_relu.default), (F.leaky_relu_, aten.leaky_relu_.default)),
    (_elu, (aten.elu.default,), (F.elu_, aten.elu_.default)),
    (_silu, (F.silu, aten.silu.default), (aten.silu_.default,)),
):
    binds(*_pure)(_binder)
    binds(*_in_place)(functools.partial(_binder, inplace=True))


@binds(F.elu)
def _functional_elu(input: Any, alpha: Any = 1.0, inplace: bool = False) -> Call | None:
    return _elu(input, alpha, inplace=inplace)


@binds(F.gelu, aten.gelu.default)
def _gelu(input: Any, *, approximate: str = "none") -> Call | None:
    kind = {"none": "gelu", "tanh": "gelu_tanh"}.get(approximate)
    return _bind(input, kind) if kind else None


@binds(F.prelu, torch.Tensor.prelu, aten.prelu.default)
def _prelu(input: Any, weight: Any) -> Call | None:
    return _bind(input, "prelu", slopes=weight) if isinstance(weight, torch.Tensor) else None


def _check(x: torch.Tensor, activation: Activation) -> None:
    require(isinstance(activation.alpha, (int, float)))
    if (slopes := activation.slopes) is not None:
        checks.check_tensor(slopes, x)
        require(slopes.shape in ((1,), (x.shape[1],)) and not placeholders.cell_of(slopes))
        if x.dtype != (autocast.dtype(x.device.type) or slopes.dtype):
            raise Declined("PReLU would change the dtype")


@activate.kernel("cpu")
def _activate(call: Call, how: How) -> torch.Tensor:
    x, activation, _ = call
    if x.shape[1] == 1 or not has_adjacent_channels(x):
        raise Declined("channels-first input, which stock handles without converting")
    _check(x, activation)

    def run() -> torch.Tensor:
        statistics = _unit_statistics(x)
        return norm_gradients.normalize(x, None, None, *statistics, FROZEN, 0.0, _as_stock_saves(activation))[0]

    if activation.kind == "relu" and history.needs_gradient(x):  # stock saves its result, and lets its input change
        return history.VoxboostPending.apply(None, lambda: (y := run(), [y]), _relu_gradient, x)
    return run()


def _unit_statistics(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """With these, a norm's kernels apply only their activation."""
    zeros = torch.zeros(x.shape[:2], dtype=torch.float64)
    return zeros, zeros + 1


def _as_stock_saves(activation: Activation) -> Activation:
    """PReLU saves a view of its slopes, which does not see new `.data`."""
    return activation if activation.slopes is None else activation._replace(slopes=activation.slopes[...])


@activate.role("cpu")
@activate.role("cuda")
def activate_later(call: Call, how: How) -> torch.Tensor:
    x, activation, in_place = call
    cell = placeholders.cell_of(x)
    if cell is None or not cell.is_whole(x) or (in_place and not history.can_overwrite(x)):
        raise Declined("it follows no result of ours")
    _check(x, activation)
    source, trains = cell.value, history.needs_gradient(x, activation.slopes)
    if trains and not norm_history.is_pending_norm(x):
        if activation.kind == "relu" and not in_place and devices.back_end(x) == "cpu":
            return _rectify(call, source)
        raise Declined("only a norm's backward pass takes an activation on")
    if isinstance(source.recipe, Normalize) and not source.recipe.takes(source.inputs[0], activation, trains):
        raise Declined("the norm's kernel is faster without it")
    value = source.then(Activate(activation._replace(slopes=snapshot(activation.slopes))))
    if trains:
        return norm_history.record_activation(value, x, _as_stock_saves(activation), in_place)
    return history.record(value, not activate.layout(call), x if in_place else None)


def _rectify(call: Call, source: Value) -> torch.Tensor:
    """Like stock, it saves its result, so that the model may go on to change its input."""
    value, link = source.then(Activate(call.activation)), history.link(call.input)
    data, value.is_pinned = fusion.compute(value), True
    channels_first = not activate.layout(call)
    return history.record(
        value, channels_first, None, [link], _relu_gradient, lambda y: [history.alias_of_result(y, data)]
    )


def _relu_gradient(gradient: torch.Tensor, saved: Sequence[Any], wanted: Sequence[bool]) -> Sequence[Any]:
    (y,) = saved
    if torch.is_grad_enabled() or not has_adjacent_channels(y) or handover.applies(handover.activation, y):
        return [aten.threshold_backward(gradient, y, 0)]
    operands, options = [y, None, None, None, *_unit_statistics(y)], (FROZEN, 0.0, "relu", 0.0)
    return norm_gradients.gradients(gradient, operands, options, [True, False, False, False])[:1]
