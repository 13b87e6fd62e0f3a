"""Runs a compiled function on several threads: those of an OpenMP runtime if there is one, or else a pool's."""

import ctypes
import functools
import os
import sys
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import NamedTuple

from voxboost.jit.compiler import Function

OpenMP = Callable[[int, int, int, int], None]  # `GOMP_parallel`


class Pauses(NamedTuple):
    """The addresses of C functions that a waiting thread calls with the number 1."""

    yielding: int
    sleeping: int


@functools.cache
def pauses() -> Pauses:
    if sys.platform == "win32":
        functions = ctypes.windll.kernel32.SwitchToThread, ctypes.windll.kernel32.Sleep
    else:
        functions = ctypes.CDLL(None).sched_yield, ctypes.CDLL(None).usleep
    return Pauses(*(ctypes.cast(each, ctypes.c_void_p).value or 0 for each in functions))


def run(function: Function, frame: int, threads: int, openmp: OpenMP | None) -> None:
    if threads == 1:
        function.call(frame)
    elif openmp:
        openmp(function.address, frame, threads, 0)
    else:
        _run_on_own_pool(function, frame, threads)


@functools.cache
def _own_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="voxboost")


def _run_on_own_pool(function: Function, frame: int, threads: int) -> None:
    helpers: list[Future[None]] = []
    try:
        helpers.extend(_own_pool().submit(function.call, frame) for _ in range(threads - 1))
        function.call(frame)
    finally:
        # Even on Ctrl-C, the buffers must outlive every thread that writes to them.
        wait([helper for helper in helpers if not helper.cancel()])
