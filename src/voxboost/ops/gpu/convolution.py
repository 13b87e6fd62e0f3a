"""Convolution on CUDA: cuDNN's, on the operands that suit it best."""

import functools
from typing import Any

import torch

from voxboost.core import devices
from voxboost.core.geometry import is_channels_last
from voxboost.cuda import cudnn
from voxboost.ops import autocast, checks, convolution
from voxboost.ops.checks import Declined, require
from voxboost.ops.gpu import trial
from voxboost.ops.gpu.contest import Contest
from voxboost.ops.gpu.networks import Network
from voxboost.ops.operator import Call, How
from voxboost.pending import history, placeholders
from voxboost.pending.values import Head, Value, snapshot

LAST, PADDED, FIRST = "cuDNN channels-last", "cuDNN padded", "cuDNN channels-first"


def _result_dtype(call: Call) -> torch.dtype:
    """After the checks."""
    x, weight, bias = call[:3]
    if x.dim() != 5:
        raise Declined("only batched convolutions are fed to cuDNN")
    checks.check_tensor(weight, x)
    require(weight.dim() == 5 and type(call.groups) is int)
    checks.check_per_channel(_outputs(call), bias, like=x)
    cast = autocast.dtype(devices.type_of(x))
    require(cast or (weight.dtype == x.dtype and (bias is None or bias.dtype == x.dtype)))
    return cast or x.dtype


def _outputs(call: Call) -> int:
    return call.weight.shape[1] * call.groups if call.operator is convolution.conv_transpose3d else len(call.weight)


def _run(
    method: str, call: Call, dtype: torch.dtype, network: Network | None, x: torch.Tensor, weight: Any, bias: Any
) -> torch.Tensor:
    """With these operands in place of the call's."""
    if method == FIRST:  # which moves the volumes and not the weights, and so suits the deepest layers
        y = call.operator.definition(x.contiguous(), weight, bias, *call[3:])
        return y.contiguous(memory_format=torch.channels_last_3d)
    prepare = functools.partial(cudnn.parameters if method == LAST else cudnn.padded_parameters, weight, bias, dtype)
    if network and network.is_fixed and isinstance(weight, torch.nn.Parameter):
        parameters = network.kept((method, id(weight), id(bias), dtype), lambda: (*prepare(), weight, bias))[:2]
    else:
        parameters = prepare()
    x = cudnn.channels_last(x, dtype) if method == LAST else cudnn.padded_input(x, dtype)
    y = call.operator.definition(x, *parameters, *call[3:])
    if method == PADDED and y.shape[1] != _outputs(call):
        return y[:, : _outputs(call)].clone(memory_format=torch.channels_last_3d)
    return y.contiguous(memory_format=torch.channels_last_3d)


@convolution.conv3d.kernel("cuda")
@convolution.conv_transpose3d.kernel("cuda")
def _convolve(call: Call, how: How) -> torch.Tensor:
    dtype, operands = _result_dtype(call), call[:3]
    x, weight, _ = operands

    def prepare() -> Contest:
        methods = [LAST]
        if call.groups == 1 and any(cudnn.missing_channels(count, dtype) for count in weight.shape[:2]):
            methods.append(PADDED)
        if how.place or is_channels_last(x):
            methods.append(FIRST)
        candidates = {method: functools.partial(_run, method, call, dtype, None) for method in methods}
        return Contest(candidates, lambda *own: call.operator.definition(*own, *call[3:]), operands, keeps_layout=True)

    layouts = is_channels_last(x), weight.is_contiguous()
    details = call.operator.name, x.shape[1], weight.shape, repr(call[3:]), layouts
    method = trial.choose("convolution", details, operands, how.place, prepare)
    try:
        return _run(method, call, dtype, how.place and how.place.network, *operands)
    except RuntimeError as error:
        if not devices.is_out_of_memory(error) or devices.is_capturing(x.device):
            raise
    raise Declined("there was no memory for channels-last copies")  # outside the handler, which keeps them alive


@convolution.conv3d.role("cuda")
def _head_later(call: Call, how: How) -> torch.Tensor:
    """In a sliding window, a layer that may be the head waits, so that its few inputs can be blended in its place."""
    x, weight, bias = call[:3]
    require(how.place and how.place.network.in_window and not history.needs_gradient(x, weight, bias))
    dtype = _result_dtype(call)
    geometry = convolution.geometry_for(call)
    require(geometry.is_pointwise and geometry.inputs < geometry.outputs)
    weight, bias = snapshot(weight), snapshot(bias)
    recipe = Head(weight, bias, functools.partial(_pointwise, weight, bias, dtype))
    value = Value(geometry.output_shape, dtype, x.device, recipe, [placeholders.value_of(x)])
    return history.record(value, not call.operator.layout(call))


def _pointwise(weight: torch.Tensor, bias: torch.Tensor | None, dtype: torch.dtype, x: torch.Tensor) -> torch.Tensor:
    return torch.conv3d(cudnn.channels_last(x, dtype), *cudnn.parameters(weight, bias, dtype))
