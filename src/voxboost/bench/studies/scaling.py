"""Predicts the parallel efficiency of many threads, on a machine that has few.

Each launch is planned for that many threads, and its tasks are timed one by one. They are then dealt out, each to the
thread that is free first. It assumes that tasks slow each other no more than they do here, so memory never limits.
"""

import ctypes
import heapq
import time
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F

from voxboost.accelerate import accelerate
from voxboost.bench import networks
from voxboost.bench.studies.findings import Findings, Inputs
from voxboost.jit import frame, threads

_GOALS = {16: 0.85, 64: 0.70}
_BARRIER_SECONDS = 10e-6
_ROUNDS = 2


class Prediction(NamedTuple):
    kernels: float  # seconds
    rest: float  # Python and PyTorch's own operators, on one thread


def task_seconds(function: Any, address: int) -> list[float]:
    """Runs a launch a task at a time, by making each the last, and starting the only thread's counter at it."""
    words = ctypes.cast(address, ctypes.POINTER(ctypes.c_int64))
    seconds, words[frame.THREADS] = [], 1
    for task in range(words[frame.TASKS]):
        words[frame.NEXT_THREAD], words[frame.TASKS], words[words[frame.COUNTERS]] = 0, task + 1, task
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

    def launch(function: Any, address: int, workers: int) -> None:
        start = time.perf_counter()
        rounds[-1].append((workers, task_seconds(function, address)))
        rests[-1] -= time.perf_counter() - start

    with mock.patch.object(threads, "count", lambda: count), mock.patch.object(threads, "run", launch):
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
    patch, batch, labels = (
        torch.randn(1, 1, 128, 128, 128),
        torch.randn(2, 1, 96, 96, 96),
        torch.randint(2, (2, 96, 96, 96)),
    )
    optimiser = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.99, nesterov=True)

    def train() -> None:
        optimiser.zero_grad()
        F.cross_entropy(model(batch), labels).backward()
        optimiser.step()

    torch.set_num_threads(1)
    try:
        for name, work in (("patch", torch.no_grad()(lambda: model(patch))), ("training step", train)):
            alone = predict(work, 1)
            for count, goal in _GOALS.items():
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
