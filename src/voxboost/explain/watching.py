"""Runs a model under a timeline. Hooks would change what is fused, so it uses none."""

import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from voxboost.core import devices, timeline, torch_tracing
from voxboost.core.timeline import Origin, Step, Timeline
from voxboost.modules.trees import tensors_in

# With the separator, since torchvision and torchio lie beside torch and hold models.
_LIBRARIES = (f"{Path(torch.__file__).parent}{os.sep}", f"{Path(__file__).parents[1]}{os.sep}", contextlib.__file__)


def watch(model: nn.Module, arguments: tuple[Any, ...], entrance: str) -> tuple[list[Step], float]:
    """The steps of a second call, since the first compiles; and its seconds. Steps start at 0."""
    names = {id(module): name.replace("_orig_mod.", "") for name, module in model.named_modules()}
    device = next((each.device for each in tensors_in(arguments)), torch.device("cpu"))
    watcher = Timeline(lambda: _locate(names), lambda: devices.synchronize(device))
    with torch.no_grad(), _unchanged(model):
        model(*_copy(arguments))
        arguments = _copy(arguments)
        # Under `torch.compile`, a mode would be traced with the model. Graphs report their own stock steps.
        with _watching(watcher, sees_stock=entrance == "modules"):
            watcher.wait()
            start = time.perf_counter()
            model(*arguments)
            watcher.wait()
            seconds = time.perf_counter() - start
    for step in watcher.steps:
        step.start -= start
    return _with_reasons(watcher.steps), seconds


def _copy(arguments: tuple[Any, ...]) -> Any:
    leaves, structure = torch_tracing.flatten(arguments)
    return torch_tracing.unflatten([x.clone() if isinstance(x, torch.Tensor) else x for x in leaves], structure)


@contextlib.contextmanager
def _unchanged(model: nn.Module) -> Iterator[None]:
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers() if not nn.parameter.is_lazy(buffer)]
    held = [(module._buffers, dict(module._buffers.items())) for module in model.modules()]
    gpus = {parameter.device for parameter in model.parameters() if parameter.is_cuda}
    try:
        with torch.random.fork_rng(list(gpus)):
            yield
    finally:
        for current, before in held:
            for name in (name for name in before if current[name] is not before[name]):
                current[name] = before[name]
        for buffer, value in buffers:
            if buffer.shape == value.shape and not torch.equal(buffer, value):
                buffer.data.copy_(value)


@contextlib.contextmanager
def _watching(watcher: Timeline, sees_stock: bool) -> Iterator[None]:
    timeline.watched.timeline, timeline.watched.modes = watcher, int(sees_stock)
    try:
        with _StockCalls(watcher) if sees_stock else contextlib.nullcontext():
            yield
    finally:
        timeline.watched.timeline, timeline.watched.modes = None, 0


class _StockCalls(TorchFunctionMode):
    def __init__(self, watcher: Timeline) -> None:
        super().__init__()
        self._watcher = watcher

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", "").strip("_"), kwargs or {}
        if self._watcher.open is not None or name in ("get", "dim", "size", "stride", "is_contiguous"):
            return func(*args, **kwargs)
        result = self._watcher.run_stock(name, None, lambda: func(*args, **kwargs), args[0] if args else None)
        if not any(tensor.dim() > 1 for tensor in tensors_in(result)):
            self._watcher.steps.pop()  # bookkeeping
        return result


def _locate(names: dict[int, str]) -> Origin:
    """The innermost layer that is running, and the innermost line of the model's own code."""
    layer, place = None, None
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code is not watch.__code__ and (layer is None or place is None):
        code = frame.f_code
        if layer is None and code.co_varnames[:1] == ("self",):
            layer = names.get(id(frame.f_locals.get("self")))
        if place is None and not code.co_filename.startswith(_LIBRARIES):
            place = code.co_filename, frame.f_lineno
        frame = frame.f_back
    return Origin(layer or "", *(place or ("", 0)))


def _with_reasons(steps: list[Step]) -> list[Step]:
    """A layer's refusal, and the stock call that follows it, become one step."""
    merged: list[Step] = []
    refusals: dict[str, str] = {}
    for step in steps:
        if step.fallback and step.is_refusal:
            refusals[step.origin.layer] = step.fallback
            continue
        if step.is_stock:
            step.fallback = refusals.pop(step.origin.layer, None)
        merged.append(step)
    return merged
