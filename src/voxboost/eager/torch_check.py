"""Checks, at first use, that this torch works as we expect. If it does not, everything runs on stock."""

import sys
import threading
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from voxboost.core import devices, recorder, torch_bindings, torch_probes, torch_versions
from voxboost.core.messages import cause
from voxboost.core.settings import Settings
from voxboost.cpu import self_test

_TOLERANCE = 1e-4

Entrance = Callable[..., Any]  # `watching.call`

_has_run = False


def failure(entrance: Entrance) -> str | None:
    """Why we must not run our own code on this torch, or None."""
    if not (_has_run or torch_bindings.faults or torch_bindings.checking.is_on):
        _check_in_a_thread(entrance)
    if not torch_bindings.faults:
        return None
    return f"torch {torch.__version__} is not supported, since {torch_bindings.faults[0]}"


def _check_in_a_thread(entrance: Entrance) -> None:
    """The caller may be under autocast, a checkpoint, a mode or a profiler. A new thread is under none of them."""
    if torch_versions.are_all_threads_intercepted():  # so this call runs on stock, and a later one checks
        return
    thread = threading.Thread(target=_check, args=(entrance,), name="voxboost-check")
    try:
        thread.start()
    except RuntimeError as error:
        torch_bindings.faults.append(f"it cannot be checked ({cause(error)})")
    else:
        thread.join()


def _check(entrance: Entrance) -> None:
    global _has_run
    torch_bindings.checking.is_on = True
    sys.setprofile(None)
    fault = torch_probes.difference() or _model_difference(entrance)
    if fault and torch_versions.are_all_threads_intercepted():  # another thread has begun to compile meanwhile
        return
    if fault:
        torch_bindings.faults.append(fault)
    _has_run = True


class _Doubles(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor) -> torch.Tensor:
        return x * 2


def _model(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """Reads a pending result in each of the ways that a session must notice."""
    x = F.conv3d(x, weight, padding=1)
    x = torch.from_dlpack(torch.utils.dlpack.to_dlpack(x))  # as an extension does
    x = F.conv3d(x, weight, padding=1)
    with torch_versions.without_function_modes():  # as TorchScript does
        x = x.neg()
    return _Doubles.apply(F.conv3d(x, weight, padding=1))


def _model_difference(entrance: Entrance) -> str | None:
    x, weight = self_test.operands()  # whose kernel is compiled anyway
    if devices.back_end(x) != "cpu":  # a benchmark or a test has another device's code stand in
        return None
    try:
        has_kernels = not self_test.failure()
        with torch.no_grad(), recorder.recording() as steps:
            y = entrance(_model, (x, weight), {}, Settings())
        expected = _model(x.double(), weight.double())
        error = float((y - expected).norm() / expected.norm())
    except Exception as raised:
        return f"a test model failed ({cause(raised)})"
    if not error < _TOLERANCE:  # which NaN is not
        return f"a test model was wrong by {error:.1e}"
    if has_kernels and not any(step.kernels for step in steps):
        return "a test model reached no kernel"
    return None
