"""A bundle's network as MONAI's inferers and evaluators call it, running on our kernels."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from voxboost.core import devices
from voxboost.core.settings import Settings
from voxboost.eager import watching
from voxboost.windows.ensemble import settings_of


class Accelerated(nn.Module):
    """It takes and gives tensors on the CPU, wherever the network is."""

    def __init__(
        self,
        network: nn.Module,
        runnable: Any,
        settings: Settings,
        device: torch.device,
        mirror: Sequence[int],
        count: Callable[[int], None],
    ) -> None:
        """`runnable` is what `ready` made of the network. `count` is told how many windows each call had."""
        super().__init__()
        vars(self).update(_network=network, _runnable=runnable)  # not as children, whose mode an evaluator would set
        self._settings, self._device = settings_of(runnable, settings), device
        self._mirror, self._count, self.training = mirror, count, False

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["_network"], name)

    def parameters(self, recurse: bool = True) -> Iterator[nn.Parameter]:
        return self._network.parameters(recurse)

    def forward(self, x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        result = self._run(x, *args, **kwargs)
        axes = [2 + axis for axis in self._mirror if 2 + axis < x.dim()]
        reflections = [each for count in range(len(axes)) for each in itertools.combinations(axes, count + 1)]
        if reflections and (args or kwargs or not isinstance(result, torch.Tensor) or result.dim() != x.dim()):
            raise ValueError("--mirror needs a network that takes one image and gives one")
        for each in reflections:
            result = result + self._run(x.flip(each)).flip(each)
        self._count(len(x))
        return result / (len(reflections) + 1) if reflections else result

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        def uploaded(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.as_subclass(torch.Tensor).to(self._device, copy=True)  # a network may overwrite its input

        def downloaded(tensor: torch.Tensor) -> torch.Tensor:
            dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
            return tensor.to("cpu", dtype).contiguous()

        args, kwargs = _mapped(uploaded, (args, kwargs))
        is_half = devices.is_cuda(self._device) and self._settings.precision == "half"
        with torch.no_grad(), torch.autocast("cuda", torch.float16) if is_half else contextlib.nullcontext():
            result = watching.call(self._runnable, args, kwargs, self._settings, model=self._runnable)
        return _mapped(downloaded, result)


def _mapped(change: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _mapped(change, each) for key, each in value.items()}
    if isinstance(value, (list, tuple)):
        items = [_mapped(change, each) for each in value]
        return getattr(value, "_make", type(value))(items)  # a named tuple has `_make`
    return change(value) if isinstance(value, torch.Tensor) else value
