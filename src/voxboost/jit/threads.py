"""Runs a compiled function on several threads: torch's own where its OpenMP runtime can be reached."""

import ctypes
import functools
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait

import torch

from voxboost.core import torch_versions
from voxboost.jit import resources
from voxboost.jit.compiler import Function

_forked = False


def _note_fork() -> None:
    global _forked
    _forked = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


def count() -> int:
    # A forked child inherits the pool's state without its threads, and would wait for them for ever.
    asked = 1 if _forked else torch.get_num_threads()
    return min(asked, resources.cpu_quota() or asked)


@functools.cache
def openmp() -> Callable[[int, int, int, int], None] | None:
    try:
        start = ctypes.CDLL(torch_versions.extension_path()).GOMP_parallel
    except (OSError, AttributeError):
        return None
    start.argtypes, start.restype = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint], None
    return start


@functools.cache
def _own_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="voxboost")


def run(function: Function, frame: int, threads: int) -> None:
    if threads == 1:
        function.call(frame)
    elif start := openmp():
        start(function.address, frame, threads, 0)
    else:
        _run_on_own_pool(function, frame, threads)


def _run_on_own_pool(function: Function, frame: int, threads: int) -> None:
    helpers: list[Future[None]] = []
    try:
        helpers.extend(_own_pool().submit(function.call, frame) for _ in range(threads - 1))
        function.call(frame)
    finally:
        # Even on Ctrl-C, the buffers must outlive every thread that writes to them.
        wait([helper for helper in helpers if not helper.cancel()])
