"""Convolution on CUDA: cuDNN's, on the operands that suit it best."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from voxboost.core import devices, recorder
from voxboost.core.geometry import Convolution, is_channels_last
from voxboost.cuda import cudnn
from voxboost.ops import autocast, checks, convolution
from voxboost.ops.checks import require
from voxboost.ops.gpu import at_once, networks, trial
from voxboost.ops.gpu.contest import Contest
from voxboost.ops.gpu.heads import HEAD, Head
from voxboost.ops.operator import Call, Decision, How
from voxboost.pending import borrowing, history, placeholders
from voxboost.pending.lazy import Lazy
from voxboost.pending.placeholders import Shown

LAST, PADDED, FIRST = "cuDNN channels-last", "cuDNN padded", "cuDNN channels-first"


class _Layer(NamedTuple):
    definition: Callable[..., torch.Tensor]
    options: tuple[Any, ...]  # the arguments after the bias
    geometry: Convolution
    dtype: torch.dtype  # of the result

    @classmethod
    def of(cls, call: Call) -> "_Layer":
        """After the checks."""
        x, weight, bias = call[:3]
        require(x.dim() == 5)
        checks.check_tensor(weight, x)
        geometry, cast = convolution.geometry_for(call), autocast.dtype(devices.type_of(x))
        checks.check_per_channel(geometry.groups * geometry.outputs, bias, like=x)
        require(cast or (weight.dtype == x.dtype and (bias is None or bias.dtype == x.dtype)))
        options = tuple(tuple(each) if isinstance(each, list) else each for each in call[3:])  # a list may be changed
        return cls(call.operator.definition, options, geometry, cast or x.dtype)

    def stock(self, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        return self.definition(x, weight, bias, *self.options)


def _run(method: str, layer: _Layer, is_fixed: bool, x: torch.Tensor, weight: Any, bias: Any) -> torch.Tensor:
    if method == FIRST:  # which moves the volumes and not the weights, and so suits the deepest layers
        return layer.stock(x.contiguous(), weight, bias).contiguous(memory_format=torch.channels_last_3d)
    prepare, dtype = cudnn.parameters if method == LAST else cudnn.padded_parameters, layer.dtype
    if is_fixed and isinstance(weight, torch.nn.Parameter):
        key = method, id(weight), id(bias), dtype
        parameters = networks.current().kept(key, lambda: (*prepare(weight, bias, dtype), weight, bias))[:2]
    else:
        parameters = prepare(weight, bias, dtype)
    y = layer.stock(cudnn.channels_last(x, dtype) if method == LAST else cudnn.padded_input(x, dtype), *parameters)
    if method == PADDED and y.shape[1] != layer.geometry.outputs:
        return y[:, : layer.geometry.outputs].clone(memory_format=torch.channels_last_3d)
    return y.contiguous(memory_format=torch.channels_last_3d)


def _convolve(method: str, layer: _Layer, is_fixed: bool, x: torch.Tensor, weight: Any, bias: Any) -> torch.Tensor:
    if step := recorder.open_step():
        step.products = layer.geometry.products
    try:
        return _run(method, layer, is_fixed, x, weight, bias)
    except RuntimeError as error:
        if not devices.is_out_of_memory(error) or devices.is_capturing(x.device):
            raise
    recorder.note_fallback("there was no memory for channels-last copies")
    return layer.stock(x, weight, bias)  # outside the handler, which keeps the copies alive


@convolution.conv3d.node("cuda")
@convolution.conv_transpose3d.node("cuda")
def _decide(call: Call, how: How) -> Decision:
    layer, place = _Layer.of(call), how.place
    geometry, dtype = layer.geometry, layer.dtype
    may_be_head = place and place.in_window and geometry.is_pointwise and geometry.inputs < geometry.outputs
    if may_be_head and not history.needs_gradient(*call[:3]):
        return Decision(functools.partial(_head, Head(geometry, dtype)), call[:3])
    x, weight, _ = likenesses = placeholders.likeness(call.input), call.weight, call.bias

    def prepare() -> Contest:
        methods = [LAST]
        if geometry.groups == 1 and any(cudnn.missing_channels(count, dtype) for count in weight.shape[:2]):
            methods.append(PADDED)
        if place or is_channels_last(x):
            methods.append(FIRST)
        candidates = {method: functools.partial(_run, method, layer, False) for method in methods}
        return Contest(candidates, layer.stock, likenesses, keeps_layout=True)

    layouts = is_channels_last(x), weight.is_contiguous()
    details = call.operator.name, x.shape[1], weight.shape, repr(layer.options), layouts
    verdict = trial.won(trial.judge("convolution", details, likenesses, place, prepare), place)
    compute = functools.partial(_convolve, str(verdict.winner), layer, bool(place and place.is_fixed))
    return at_once.decision(call, how, verdict, compute, call[:3])


def _head(head: Head, shown: Shown, x: torch.Tensor, weight: torch.Tensor, bias: Any) -> torch.Tensor:
    """In a sliding window, a layer that may be the head waits, so that its few inputs can be blended in its place."""
    inputs = placeholders.value_of(x), borrowing.borrowed(weight, True), borrowing.parameter(bias, True)
    return history.record(Lazy(HEAD, head, inputs, head.geometry.output_shape, head.dtype), shown)
