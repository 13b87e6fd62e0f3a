"""How many threads a plan may use, and torch's own, where its OpenMP runtime can be reached."""

import ctypes
import functools
import os
from contextvars import ContextVar

import torch

from voxboost.core import torch_versions
from voxboost.jit import resources
from voxboost.runtime.team import OpenMP

chosen: ContextVar[int] = ContextVar("chosen", default=0)  # while a plan is made for another machine
_forked = False


def _note_fork() -> None:
    global _forked
    _forked = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


def count() -> int:
    # A forked child inherits the pool's state without its threads, and would wait for them for ever.
    asked = 1 if _forked else torch.get_num_threads()
    return chosen.get() or min(asked, resources.cpu_quota() or asked)


@functools.cache
def openmp() -> OpenMP | None:
    try:
        start = ctypes.CDLL(torch_versions.extension_path()).GOMP_parallel
    except (OSError, AttributeError):
        return None
    start.argtypes, start.restype = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint], None
    return start
