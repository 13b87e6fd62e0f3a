"""Runs a model under the recorder. Hooks would change what is fused, so it uses none."""

import contextlib
import functools
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import nn

from voxboost.core import devices, recorder, torch_graphs, torch_private
from voxboost.core.recorder import Origin, Step
from voxboost.core.trees import tensors_in
from voxboost.graph import origins

# With the separator, since torchvision and torchio lie beside torch and hold models.
_LIBRARIES = (f"{Path(torch.__file__).parent}{os.sep}", f"{Path(__file__).parents[1]}{os.sep}", contextlib.__file__)


def watch(model: nn.Module, arguments: tuple[Any, ...]) -> tuple[list[Step], float]:
    """The steps of a second call, since the first compiles; and its seconds. Steps start at 0."""
    names = {id(module): name.replace(f"{torch_private.UNCOMPILED}.", "") for name, module in model.named_modules()}
    device = next((each.device for each in tensors_in(arguments)), torch.device("cpu"))
    wait = functools.partial(devices.synchronize, device)
    with torch.no_grad(), _unchanged(model):
        model(*torch_graphs.with_copied_tensors(arguments))
        arguments = torch_graphs.with_copied_tensors(arguments)
        with recorder.recording(lambda: _locate(names), wait) as steps:
            wait()
            start = time.perf_counter()
            model(*arguments)
            wait()
            seconds = time.perf_counter() - start
    for step in steps:
        step.start -= start
    return steps, seconds


@contextlib.contextmanager
def _unchanged(model: nn.Module) -> Iterator[None]:
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers() if not nn.parameter.is_lazy(buffer)]
    tables: list[Any] = [getattr(module, torch_private.BUFFERS, {}) for module in model.modules()]
    held = [(table, dict(table.items())) for table in tables]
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


def _locate(names: dict[int, str]) -> Origin:
    """The innermost layer that is running, and the innermost line of the model's own code."""
    if step := origins.running.place:
        return origins.origin(step)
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
