"""The `forward` of an accelerated class, which calls the stock class's own."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from voxboost.core import devices, torch_versions
from voxboost.core.geometry import is_channels_last, is_dense
from voxboost.core.settings import Settings
from voxboost.core.trees import map_tensors, tensors_in
from voxboost.eager import memory, ties, watching
from voxboost.eager.session import state
from voxboost.ops import checks, combination, conversions, trilinear
from voxboost.pending import placeholders

# Under any torch function mode these would leave their fast path, whose results differ at padded positions.
TRANSFORMERS = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)
_LEAST_WATCHED = 1 << 14  # elements of tokens, from which a linear layer or attention may repay watching


def has_forward(kind: Any) -> bool:
    return kind.forward is not nn.Module.forward


def unhelped_calls(module: nn.Module) -> watching.Unhelped:
    return memory.of(module).unhelped


def watched(stock: Any, settings: Settings) -> Callable[..., Any]:
    if stock.forward is nn.Bilinear.forward:  # which keeps its kernels under `torch.compile` and `torch.func` too
        return _bilinear
    is_torchs_layer = (getattr(stock.forward, "__module__", None) or "").startswith("torch.nn.modules.")

    @functools.wraps(stock.forward)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if watching.is_covered(settings):
            return stock.forward(self, *args, **kwargs)
        # A model's own code must see stock's layouts, as must both runs of a checkpoint, which calls parts alone.
        is_promised = settings.channels_last and not (state.is_inside or torch_versions.may_be_in_checkpoint())
        finish = functools.partial(_in_inputs_layout, args or tuple(kwargs.values()), is_promised)
        return watching.call(
            *(stock.forward, (self, *args), kwargs, settings, finish),
            is_lone_layer=is_torchs_layer and is_promised and not torch_versions.has_children(self),
            unhelped=unhelped_calls(self),
            model=self,
        )

    return forward


def _bilinear(self: nn.Bilinear, input1: torch.Tensor, input2: torch.Tensor) -> torch.Tensor:
    if torch.compiler.is_compiling() or not watching.is_torch_supported():
        return trilinear.bilinear(input1, input2, self.weight, self.bias)
    with watching.unwatched():
        return trilinear.bilinear(input1, input2, self.weight, self.bias)


def unwatched(stock: Any) -> Callable[..., Any]:
    @functools.wraps(stock.forward)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return stock.forward(self, *args, **kwargs)
        return call_part(stock.forward, self, *args, **kwargs)

    return forward


def call_part(function: Callable[..., Any], part: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """For a part with no volume layers, where watching may cost a few microseconds at each call and gain nothing."""
    if not watching.is_on():
        return function(part, *args, **kwargs)
    if not isinstance(part, TRANSFORMERS):
        given = tensors_in((args, kwargs))
        # Only a first call follows tensors, and the two runs of a checkpoint must be alike.
        if placeholders.unrevealed or (ties.follows_any(given) and not torch_versions.may_be_in_checkpoint()):
            return function(part, *args, **kwargs)
        if any(x.dim() == 5 or x.numel() >= _LEAST_WATCHED for x in given):
            return watching.call_unless_unhelped(function, (part, *args), kwargs, unhelped_calls(part))
    with watching.unwatched():
        return function(part, *args, **kwargs)


def _in_inputs_layout(arguments: tuple[Any, ...], is_promised: bool, result: Any) -> Any:
    """A model's results are channels-last if its first volume is, and otherwise channels-first."""
    if not is_promised or torch_versions.is_intercepted():
        return result
    given = tensors_in(arguments[0] if len(arguments) == 1 else arguments)
    first = next((x for x in given if x.dim() in (4, 5) and _may_be_either(x)), None)
    channels_first = first is None or not is_channels_last(first) or not (first.dim() == 5 or _is_image(first))

    def convert(y: torch.Tensor) -> torch.Tensor:
        if y.dim() != 5 or not _may_be_either(y) or is_dense(y, channels_first) or not is_dense(y, not channels_first):
            return y
        if any(y is x for x in given):
            return y
        if type(y) not in checks.PLAIN:  # its own code passes its metadata on
            placeholders.reveal([y])
            return y.contiguous(memory_format=torch.contiguous_format if channels_first else torch.channels_last_3d)
        return (
            combination.copy(placeholders.Shown(channels_first), y)
            if placeholders.cell_of(y)
            else conversions.quickly_as(y, channels_first)
        )

    return map_tensors(convert, result)


def _may_be_either(x: torch.Tensor) -> bool:
    return x.layout is torch.strided and not x.is_nested and devices.uses_channels_last(x)


def _is_image(x: torch.Tensor) -> bool:
    return x.is_contiguous(memory_format=torch.channels_last)
