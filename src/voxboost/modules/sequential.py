"""A `Sequential` that fuses runs of convolution, norm and activation."""

import functools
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
_REROUTING = (*COMPUTING_METHODS, "_compiled_call_impl")  # which `module.compile()` sets


class Sequential(nn.Sequential):
    def forward(self, input: Any) -> Any:
        if (
            torch_versions.is_intercepted()
            or not isinstance(input, torch.Tensor)
            or not devices.uses_channels_last(input)
        ):
            return super().forward(input)
        return _run(list(_steps(self)), input)

    def _voxboost_shortcut(self: Any, x: torch.Tensor, leaves: bool) -> Any:
        """Layers at the start that go to stock need no boundary. None if there are none."""
        if not (leaves and self._voxboost_options.channels_last and boundary.is_simple(x)):
            return None
        steps = list(_steps(self))
        for position, step in enumerate(steps):
            if not _hands_over(step, x):
                return boundary.cross(functools.partial(_run, steps[position:]), False, (x,), {}) if position else None
            x = step._voxboost_run_stock(x)
        return x


def _hands_over(step: Any, x: Any) -> bool:
    return isinstance(step, layers.Layer) and is_transparent(step) and step._voxboost_hands_over(x, False)


def _run(steps: Sequence[Any], x: Any) -> Any:
    position = 0
    while position < len(steps):
        if _hands_over(step := steps[position], x):
            x, taken = step._voxboost_run_stock(x), 1
        else:
            x, taken = _run_fused(steps[position : position + 3], x) or _run_alone(step, x)
        position += taken
    return x


def is_patched(module: nn.Module) -> bool:
    """Whether one of the methods that compute was replaced on the instance."""
    return not vars(module).keys().isdisjoint(COMPUTING_METHODS)


def is_transparent(module: nn.Module) -> bool:
    """Whether the module is known to do nothing but its stock class's work, with nobody watching."""
    return (
        type(module).__dict__.get("_voxboost_is_plain", False)
        and module.__dict__.keys().isdisjoint(_REROUTING)
        and not torch_versions.has_hooks(module)
    )


def _is_idle(module: Any) -> bool:
    idle = type(module) is nn.Identity or (type(module) in _DROPOUTS and not (module.training and module.p))
    return idle and not is_patched(module) and not torch_versions.has_hooks(module)


def _steps(sequence: nn.Sequential) -> Iterator[Any]:
    for module in sequence:
        if isinstance(module, Sequential) and is_transparent(module):
            yield from _steps(module)
        elif isinstance(module, layers.Layer) or not _is_idle(module):
            yield module


def _run_alone(module: nn.Module, x: Any) -> tuple[Any, int]:
    if hasattr(module, "_voxboost_options"):
        return module(x), 1
    return boundary.call_with_hooks(module, module, (x,), {}), 1


def _run_fused(steps: Sequence[nn.Module], x: Any) -> tuple[torch.Tensor, int] | None:
    """The result of the longest run at the start of `steps` that we can fuse, and that run's length."""
    pending = list(steps)

    def take(*kinds: type) -> Any:
        return pending.pop(0) if pending and isinstance(pending[0], kinds) and is_transparent(pending[0]) else None

    convolution = take(layers.Convolution)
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
