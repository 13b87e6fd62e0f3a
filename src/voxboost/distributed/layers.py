"""Rules for the operators that mix voxels: convolution, pooling, resampling, padding and norms."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from voxboost.core.geometry import padded_position
from voxboost.distributed import norms as sharded_norms
from voxboost.distributed import operators, voxelwise, windowed
from voxboost.distributed.volume import Sharded, Unsupported, Waiting, rule_for
from voxboost.ops import autocast, combination, convolution, max_pooling, norms, resampling, resampling_weights
from voxboost.ops.operator import Call
from voxboost.pending import history

_accepted: set[Any] = set()  # the calls that stock has seen


def _outline(value: Any) -> Any:
    return value.shape if isinstance(value, torch.Tensor) else repr(value)


def _hollow(value: Any) -> Any:
    return torch.empty(value.shape, device="meta") if isinstance(value, torch.Tensor) else value


def _checked(rule: Callable[[Call], Any]) -> Callable[[Call], Any]:
    """Stock sees the call first, on tensors without data, and so raises its own errors."""

    @functools.wraps(rule)
    def checked(call: Call) -> Any:
        if not isinstance(call.input, Sharded) or any(isinstance(each, Sharded) for each in call[1:]):
            raise Unsupported(f"{call.operator.name} with a sharded weight")
        if (outline := (call.operator, *map(_outline, call))) not in _accepted:
            call.operator.definition(*map(_hollow, call))
            _accepted.add(outline)
        return rule(call)

    return checked


def _run(operator: windowed.Windowed, x: Sharded) -> Sharded:
    return x.holding(windowed.run(operator, x.held, x.team), [reach.output for reach in operator.reaches])


@rule_for(convolution.conv3d, convolution.conv_transpose3d)
@_checked
def _convolve(call: Call) -> Sharded:
    (x, weight, bias), geometry = call[:3], convolution.geometry_for(call)
    if geometry.is_unpadded and (padding := x.take_over_padding()):
        x, geometry = padding.source, geometry.padded(padding.source.shape[2:], padding.before, padding.mode)
    local = x.held
    if dtype := autocast.dtype(local.device.type):
        local, weight, bias = x.local.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
    if any(each is not None and (each.dtype, each.device) != (local.dtype, local.device) for each in (weight, bias)):
        raise RuntimeError(
            f"the input is {local.dtype} on {local.device}, but the weight is {weight.dtype} on {weight.device}"
        )
    y = windowed.run(operators.Convolve(geometry, x.winograd), local, x.team, weight, bias)
    return x.holding(
        history.wrap(y, channels_first=False, is_saved=False) if windowed.has_kernels(y) else y,
        geometry.output_shape[2:],
    )


@rule_for(max_pooling.max_pool3d)
@_checked
def _max_pool(call: Call) -> Sharded:
    if call.return_indices:
        raise Unsupported("max_pool3d_with_indices")
    return _run(operators.MaxPool(max_pooling.sliding_windows(call).axes), call.input)


@rule_for(resampling.avg_pool3d, resampling.adaptive_avg_pool3d, resampling.interpolate)
@_checked
def _resample(call: Call) -> torch.Tensor:
    x, request = call.input, resampling.request_of(call)
    if request.method == "area" and request.where.output_size == [1, 1, 1]:
        return voxelwise.reduce(torch.mean, x, (2, 3, 4), keepdim=True)
    return _run(operators.Resample(x.shape[2:], resampling_weights.by_axis(*request)), x)


@rule_for(combination.pad)
@_checked
def _pad(call: Call) -> Sharded:
    x, pad, mode, value = call
    if any(pad[6:]) or value:
        raise Unsupported("padding of the channels or the batch, or with a value other than 0")
    if not any(pad):
        return x.holding(x.local.clone())
    amounts, mode = [*pad, 0, 0, 0, 0][:6], "zeros" if mode == "constant" else mode
    before, after = amounts[4::-2], amounts[5::-2]
    sources = [
        [padded_position(position, size, mode) for position in range(-first, size + last)]
        for size, first, last in zip(x.shape[2:], before, after, strict=True)
    ]
    operator = operators.Resample(
        x.shape[2:], [[[] if each is None else [(each, 1.0)] for each in axis] for axis in sources]
    )
    if min(amounts) < 0:
        return _run(operator, x)
    local = x.local
    return x.holding(Waiting(lambda: windowed.run(operator, local, x.team), x, before, mode), list(map(len, sources)))


@rule_for(norms.batch_norm, norms.instance_norm, norms.group_norm)
@_checked
def _normalize(call: Call) -> Sharded:
    x, whole = call.input, norms.Request.of(call)
    statistics = sharded_norms.Statistics(x.team, x.shape, whole.groups)
    return x.holding(sharded_norms.normalize(call.operator.label, whole, x.held, statistics))
