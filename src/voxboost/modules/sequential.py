"""A `Sequential` that fuses runs of convolution, norm and activation."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from voxboost.core import devices, torch_versions
from voxboost.core.fusion import IDENTITY, Fused
from voxboost.modules import boundary, layers
from voxboost.ops import dispatch

_DROPOUTS = (nn.Dropout, nn.Dropout3d, nn.AlphaDropout, nn.FeatureAlphaDropout)
COMPUTING_METHODS = ("forward", "__call__", "__iter__", "_conv_forward", "_apply_instance_norm", "_check_input_dim")


class Sequential(nn.Sequential):
    def forward(self, input: Any) -> Any:
        if (
            torch_versions.is_intercepted()
            or not isinstance(input, torch.Tensor)
            or not devices.uses_channels_last(input)
        ):
            return super().forward(input)
        steps, position = list(_steps(self)), 0
        while position < len(steps):
            input, taken = _run_fused(steps[position : position + 3], input) or _run_alone(steps[position], input)
            position += taken
        return input


def is_patched(module: nn.Module) -> bool:
    """Whether one of the methods that compute was replaced on the instance."""
    return not vars(module).keys().isdisjoint(COMPUTING_METHODS)


def _is_transparent(module: nn.Module) -> bool:
    """Whether the module is known to do nothing but its stock class's work, with nobody watching."""
    return (
        vars(type(module)).get("_voxboost_is_plain", False)
        and not is_patched(module)
        and not torch_versions.has_hooks(module)
    )


def _is_idle(module: Any) -> bool:
    idle = type(module) is nn.Identity or (type(module) in _DROPOUTS and not (module.training and module.p))
    return idle and not is_patched(module) and not torch_versions.has_hooks(module)


def _steps(sequence: nn.Sequential) -> Iterator[nn.Module]:
    for module in sequence:
        if isinstance(module, Sequential) and _is_transparent(module):
            yield from _steps(module)
        elif not _is_idle(module):
            yield module


def _run_alone(module: nn.Module, x: Any) -> tuple[Any, int]:
    if hasattr(module, "_voxboost_options"):
        return module(x), 1
    return boundary.call_with_hooks(module, module, (x,), {}), 1


def _run_fused(steps: Sequence[nn.Module], x: Any) -> tuple[torch.Tensor, int] | None:
    """The result of the longest run at the start of `steps` that we can fuse, and that run's length."""
    pending = list(steps)

    def take(*kinds: type) -> Any:
        return pending.pop(0) if pending and isinstance(pending[0], kinds) and _is_transparent(pending[0]) else None

    convolution = take(layers.Conv3d, layers.ConvTranspose3d)
    producer = convolution or take(layers.MaxPool3d, layers.AvgPool3d, layers.Upsample)
    norm, nonlinearity = take(layers.Norm), take(layers.Nonlinearity)
    run = [layer for layer in (producer, norm, nonlinearity) if layer is not None]
    activation = nonlinearity._voxboost_activation() if nonlinearity else IDENTITY
    if len(run) < 2 or activation is None or not isinstance(x, torch.Tensor) or x.dim() != 5:
        return None

    def result(y: torch.Tensor | None, taken: int) -> tuple[torch.Tensor, int] | None:
        if y is None:
            return None
        keeps_layout = all(layer._voxboost_stock_keeps_layout for layer in run[:taken])
        return boundary.deliver(y, x, run[0]._voxboost_options.channels_last, keeps_layout), taken

    has_epilogue = convolution and devices.back_end(x) == "cpu"
    if has_epilogue and not dispatch.needs_gradient(x, *(p for layer in run for p in layer.parameters())):
        statistics = norm._voxboost_fixed_statistics() if isinstance(norm, layers.BatchNorm3d) else None
        epilogue = Fused(statistics, activation) if statistics or not norm else None
        if epilogue and (fused := result(convolution._voxboost_run(x, epilogue), len(run))):
            return fused
    y = producer._voxboost_run(x) if producer else x
    if not isinstance(y, torch.Tensor):  # declined, or a pooling that also gave its indices
        return None
    finished = norm._voxboost_run(y, activation, y is not x) if norm else nonlinearity._voxboost_run(y, owned=True)
    return result(finished, len(run)) or (result(y, 1) if producer else None)
