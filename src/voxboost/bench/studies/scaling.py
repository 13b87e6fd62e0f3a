"""Predicts the parallel efficiency of many threads, on a machine that has few.

Each launch is planned for that many threads, and its tasks are timed one by one. They are then dealt out, each to the
thread that is free first. It assumes that tasks slow each other no more than they do here, so memory never limits.
Page faults are left out on both sides.
"""

import contextlib
import ctypes
import functools
import heapq
import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import torch

from voxboost.accelerate import accelerate
from voxboost.bench import networks
from voxboost.bench.studies.findings import Findings, Inputs
from voxboost.jit import frame
from voxboost.jit.routine import Routine
from voxboost.plan import allocation, cache, threads
from voxboost.plan.kernel import Kernel
from voxboost.runtime import team

_GOALS = {"patch": {16: 0.85, 64: 0.70}, "training step": {16: 0.85, 64: 0.50}}
_BARRIER_SECONDS = 10e-6
_ROUNDS = 2


class Prediction(NamedTuple):
    kernels: float  # seconds
    rest: float  # Python, on one thread


def task_seconds(function: Any, address: int) -> list[float]:
    """Runs a launch a task at a time."""
    words = ctypes.cast(address, ctypes.POINTER(ctypes.c_int64))
    seconds, tasks = [], range(words[frame.FIRST_TASK], words[frame.FIRST_TASK] + words[frame.TASKS])
    words[frame.THREADS] = words[frame.TASKS] = 1
    for task in tasks:
        words[frame.NEXT_THREAD], words[frame.FIRST_TASK], words[words[frame.COUNTERS]] = 0, task, 0
        start = time.perf_counter()
        function.call(address)
        seconds.append(time.perf_counter() - start)
    return seconds


def makespan(seconds: list[float], workers: int) -> float:
    busy = [0.0] * workers
    for each in seconds:
        heapq.heapreplace(busy, busy[0] + each)
    return max(busy) + _BARRIER_SECONDS * (workers > 1)


def predict(work: Callable[[], object], count: int) -> Prediction:
    """Noise only adds, so each task counts at its quickest of a few rounds."""
    rounds: list[list[tuple[int, list[float]]]] = []
    rests: list[float] = []

    @functools.cache
    def timed(kernel: Kernel, spec: Any) -> Any:
        """What the native loop calls in place of the kernel."""

        def launch(address: int) -> None:
            start, workers = time.perf_counter(), ctypes.c_int64.from_address(address + 8 * frame.THREADS).value
            rounds[-1].append((workers, task_seconds(Routine.function(kernel, spec), address)))
            rests[-1] -= time.perf_counter() - start

        callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(launch)
        return SimpleNamespace(address=ctypes.cast(callback, ctypes.c_void_p).value, callback=callback)

    def allocate(*arguments: Any, untouched: Callable[..., torch.Tensor] = allocation.allocate) -> torch.Tensor:
        """Whichever task met a new page first would otherwise be charged with all of its fault."""
        start, tensor = time.perf_counter(), untouched(*arguments).zero_()
        rests[-1] -= time.perf_counter() - start
        return tensor

    cache.forget()  # its plans, and those made here, call other functions
    with (
        mock.patch.object(threads, "count", lambda: count),
        mock.patch.object(team, "run", lambda function, address, *_: function.call(address)),
        mock.patch.object(Kernel, "function", lambda kernel, spec: timed(kernel, spec), create=True),
        mock.patch.object(allocation, "allocate", allocate),
        contextlib.ExitStack() as stack,
    ):
        stack.callback(cache.forget)
        for _ in range(1 + _ROUNDS):  # the first compiles
            rounds.append([])
            rests.append(-time.perf_counter())
            work()
            rests[-1] += time.perf_counter()
    launches = zip(*rounds[1:], strict=True)
    kernels = sum(makespan(list(map(min, *(seconds for _, seconds in each))), each[0][0]) for each in launches)
    return Prediction(kernels, min(rests))


def run(inputs: Inputs) -> Findings:
    found, model, before = Findings(), accelerate(networks.nnunet()), torch.get_num_threads()
    patch, batch = torch.randn(1, 1, 128, 128, 128), torch.randn(2, 1, 96, 96, 96)
    gradient = torch.randn(2, 25, 96, 96, 96)

    def train() -> None:
        """Without the loss and the optimiser, which PyTorch shares among its threads in its own way."""
        model.zero_grad()
        model(batch).backward(gradient)

    torch.set_num_threads(1)
    try:
        for name, work in (("patch", torch.no_grad()(lambda: model(patch))), ("training step", train)):
            alone = predict(work, 1)
            for count, goal in _GOALS[name].items():
                many = predict(work, count)
                row = found.rows[f"{name}, {count} threads"] = {
                    "kernel seconds": many.kernels,
                    "other seconds": many.rest,
                    "kernels' efficiency": alone.kernels / many.kernels / count,
                    "efficiency if the rest is serial": sum(alone) / sum(many) / count,
                }
                found.at_least(
                    f"predicted efficiency of the {name} on {count} threads",
                    row["efficiency if the rest is serial"],
                    goal,
                )
    finally:
        torch.set_num_threads(before)
    return found
