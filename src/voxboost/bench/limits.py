"""Measures this machine's arithmetic peak and memory bandwidth."""

import time
from collections.abc import Callable
from typing import NamedTuple

import torch

from voxboost.jit import machine
from voxboost.jit.builder import Builder
from voxboost.jit.values import Real, Value
from voxboost.plan import allocation
from voxboost.plan.kernel import Kernel

_CHAINS = 12
_STEPS = 2_000_000
_COPIED_FLOATS = 1 << 26


class Limits(NamedTuple):
    flops: float  # float32 operations a second
    bandwidth: float  # bytes read and written a second, by a copy


@Kernel
def _multiply_add(k: Builder, spec: None, steps: Value, factor: Real) -> None:
    for _ in k.tasks():
        chains = [k.variable(k.vector(float(i))) for i in range(_CHAINS)]
        for _ in k.range(steps):
            for chain in chains:
                chain.value = chain.value * factor + factor
        for i, chain in enumerate(chains):
            (k.scratch() + i * k.lanes).store(chain.value)


def _fastest(work: Callable[[], object]) -> float:
    def once() -> float:
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    return min(once() for _ in range(50))


def measure() -> Limits:
    threads, floats = torch.get_num_threads(), _CHAINS * machine.host().isa.lanes
    operations = 2 * floats * _STEPS * threads
    arithmetic = _fastest(lambda: _multiply_add(None, threads, operations, floats, steps=_STEPS, factor=0.5))
    source, target = allocation.flat(_COPIED_FLOATS).fill_(1), allocation.flat(_COPIED_FLOATS)
    return Limits(operations / arithmetic, 2 * source.nbytes / _fastest(lambda: target.copy_(source)))
