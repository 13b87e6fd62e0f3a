"""Runs a model under the recorder. Hooks would change what is fused, so it uses none."""

import contextlib
import functools
import time
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from voxboost.core import devices, recorder, torch_graphs, torch_private
from voxboost.core.recorder import Step
from voxboost.core.trees import tensors_in
from voxboost.graph import origins


def watch(model: nn.Module, arguments: tuple[Any, ...]) -> tuple[list[Step], float]:
    """The steps of a second call, since the first compiles; and its seconds. Steps start at 0."""
    names = origins.names_in(model)
    device = next((each.device for each in tensors_in(arguments)), torch.device("cpu"))
    wait = functools.partial(devices.synchronize, device)
    with torch.no_grad(), _unchanged(model):
        model(*torch_graphs.with_copied_tensors(arguments))
        arguments = torch_graphs.with_copied_tensors(arguments)
        with recorder.recording(lambda: origins.locate(names, watch.__code__), wait) as steps:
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
