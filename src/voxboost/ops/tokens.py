"""Linear layers in inference, as 1×1×1 convolutions over a line of tokens.

A layer that widens its tokens waits, as do the activation and the layer after it, so that all three can be one kernel.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from voxboost.core.geometry import Axis, Convolution, dense_strides
from voxboost.cpu import self_test
from voxboost.cpu.convolution import pointwise
from voxboost.ops import activations, checks, convolution, handover
from voxboost.ops.checks import Declined, require
from voxboost.ops.convolution_nodes import Layer
from voxboost.ops.operator import BINDERS, How, aten
from voxboost.pending import borrowing, history, placeholders
from voxboost.pending.lazy import Lazy
from voxboost.pending.placeholders import Shown

LINEARS = {F.linear, aten.linear.default}

_LEAST_PRODUCTS, _LEAST_TOKENS = 50e6, 48  # stock finishes a smaller layer first
_WIDEST_BOUND_BY_MEMORY = 96  # features of a token
_MOST_WAITING_WEIGHTS = 1 << 17  # more would not be fused


def _waiting(x: object) -> placeholders.Cell | None:
    cell = placeholders.cell_of(x)
    return cell if cell and cell.holds_tokens else None


def concerns(function: Any, tensors: Sequence[torch.Tensor]) -> bool:
    return function in LINEARS or any(map(_waiting, tensors))


def answer(
    function: Any, args: Sequence[Any], kwargs: dict[str, Any], tensors: Sequence[torch.Tensor], how: How
) -> torch.Tensor:
    """Raises `Declined` for any other call, once its tokens are revealed. They lie as stock's do, so that is free."""
    try:
        require(not (history.needs_gradient(*tensors) or torch.is_autocast_enabled("cpu") or self_test.failure()))
        return _linear(how, *args, **kwargs) if function in LINEARS else _activate(how, function, *args, **kwargs)
    except (Declined, TypeError):
        placeholders.reveal(list(filter(_waiting, tensors)))
        raise Declined("no layer on tokens that a kernel takes") from None


def _as_volume(x: torch.Tensor) -> torch.Tensor:
    """Of contiguous tokens."""
    shape = 1, x.shape[-1], 1, 1, x.numel() // x.shape[-1]
    return x.detach().as_strided(shape, dense_strides(shape, channels_first=False))


def _as_tokens(volume: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """The same tensor, and so no view."""
    volume.data = volume.movedim(1, -1).view(*like.shape[:-1], volume.shape[1])
    if cell := placeholders.cell_of(volume):
        cell.holds_tokens = True
    return volume


def _whole(x: torch.Tensor) -> Lazy | None:
    cell = _waiting(x)
    return cell.value if cell and x.is_contiguous() and cell.is_whole(_as_volume(x)) else None


def _linear(how: How, input: Any, weight: Any, bias: Any = None) -> torch.Tensor:
    for each in (input, weight) if bias is None else (input, weight, bias):
        require(isinstance(each, torch.Tensor) and checks.is_plain(each) and each.dtype == torch.float32)
    require(input.dim() >= 2 and weight.dim() == 2 and input.shape[-1] == weight.shape[1] and weight.is_contiguous())
    (outputs, inputs), count = weight.shape, math.prod(input.shape[:-1])
    checks.check_per_channel(outputs, bias)
    geometry = Convolution(1, 1, inputs, outputs, tuple(Axis(n, n, 1, 1, 0, 1) for n in (1, 1, count)))
    require(pointwise.fits(geometry) and count > 1)
    require((geometry.products >= _LEAST_PRODUCTS and count >= _LEAST_TOKENS) or not handover.ENABLED)
    require(not handover.stock_multiplies_faster())
    placeholders.reveal([weight, bias])
    source = _whole(input)
    waits = (outputs > inputs or bool(source and source.is_pending)) and weight.numel() <= _MOST_WAITING_WEIGHTS
    if handover.has_tuned_matrix_products() and not how.is_half:
        require(waits and min(inputs, outputs) <= _WIDEST_BOUND_BY_MEMORY)
    if source is None:
        shape = 1, inputs, 1, 1, count
        with torch.no_grad():  # or else it would follow the placeholder into stock's layout
            tokens = history.opened(input, is_read_later=waits).contiguous()
        source = borrowing.borrowed(tokens, waits, shape, dense_strides(shape, False))
    layer = Layer(geometry, how.winograd, how.is_half, "linear")
    value = convolution.convolved(layer, torch.float32, source, weight, bias, waits)
    return _as_tokens(history.record(value, Shown(channels_first=False, waits=waits)), input)


def _activate(how: How, function: Any, x: Any = None, *args: Any, **kwargs: Any) -> torch.Tensor:
    require(function in BINDERS and _whole(x))
    call = BINDERS[function](_as_volume(x), *args, **kwargs)
    if call is None or call.operator is not activations.activate or call.activation.slopes is not None:
        raise Declined("no activation, or one whose slopes do not run along the features")
    require(not call.inplace or history.may_be_written(x))
    run, operands = activations.decide(call, how)
    y = run(Shown(channels_first=False), *operands)
    return x if call.inplace else _as_tokens(y, x)
