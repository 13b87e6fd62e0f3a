"""Leaves a call to stock where stock is expected to finish first, as it does before a kernel could start.

A rule looks only at shapes, strides, options and the thread count, but never at a clock, so a call always
takes the same path. Times are nanoseconds on two Zen 3 cores, fitted to `voxboost bench sweep`.
"""

import math
from collections.abc import Callable, Hashable
from typing import Any

import torch

from voxboost.core import devices, torch_bindings
from voxboost.core.geometry import Windows, has_adjacent_channels
from voxboost.jit import machine
from voxboost.jit.machine import KernelUnavailable
from voxboost.ops.checks import Declined
from voxboost.pending import placeholders
from voxboost.plan import threads

ENABLED = True  # tests turn it off, so that their small tensors reach the kernels
REASON = "stock is faster for this size and layout"
MATRIX_UNIT = "stock multiplies matrices on this processor's matrix unit"

_REMEMBERED = 1024
_LAUNCH = {False: 120e3, True: 320e3}  # by whether a backward pass follows
_LEAST_NORM = {False: 100_000, True: 200_000}  # elements; a norm is several launches and their small sums
_FRESH_PAGES = 1 << 23  # elements from which the allocator maps new memory, so that our huge pages count
_STOCK_LANES = 8
_FITTED_THREADS = 2
# Elements. The Python before one of our launches takes about 15 µs longer than stock's, in which a GPU reads this many.
_LEAST_GPU_WORK = 1 << 21

Rule = Callable[..., bool]

_answers: dict[Hashable, bool] = {}


def applies(rule: Rule, x: torch.Tensor, *options: Any) -> bool:
    """Whether stock is to take this call. It comes before any check, since those alone outlast a small call.

    `rule(x, trains, *options)` is remembered, so it may look only at the shape and the strides of `x`.
    """
    if not ENABLED or torch_bindings.checking.is_on:  # the check's small model must reach a kernel
        return False
    x = placeholders.likeness(x)
    trains = x.requires_grad and torch.is_grad_enabled()
    try:
        key: Hashable = (
            rule,
            x.shape,
            x.stride(),
            x.dtype,
            x.is_cpu,
            trains,
            torch.is_autocast_enabled("cpu"),
            threads.count(),
            options,
        )
        answer = _answers.get(key)
    except TypeError:  # an option is a list
        answer = _answers.get(key := repr(key))
    except RuntimeError:  # a nested or sparse tensor
        return False
    if answer is None:
        if len(_answers) >= _REMEMBERED:
            _answers.clear()
        answer = _answers[key] = _decide(rule, x, trains, options)
    return answer


def _decide(rule: Rule, x: torch.Tensor, trains: bool, options: tuple[Any, ...]) -> bool:
    if x.dtype != torch.float32 or torch.is_autocast_enabled("cpu"):  # stock's half precision is slow or missing
        return False
    try:
        return devices.back_end(x) == "cpu" and x.dim() in (4, 5) and x.numel() > 0 and rule(x, trains, *options)
    except (Declined, KernelUnavailable):  # the operator will say why
        return False


def stock_multiplies_faster() -> bool:
    """Whether float32 work that is only a product of matrices is stock's, whatever its size."""
    return ENABLED and machine.host().is_apple_silicon


def has_tuned_matrix_products() -> bool:
    """MKL is tuned for Intel's processors, where it beats our product unless that is fused or in half precision."""
    return ENABLED and machine.host().is_intel and torch.backends.mkl.is_available()


def is_too_small_to_launch(work: float) -> bool:
    return ENABLED and work < _LEAST_GPU_WORK


def thread_gain() -> float:
    """How much quicker work is than on the two cores of the fit. The Python before a launch is no quicker.

    The calls in doubt are too small to keep many threads busy, hence the root.
    """
    return math.sqrt(threads.count() / _FITTED_THREADS)


def _launch(trains: bool) -> float:
    return _LAUNCH[trains] * thread_gain()


def norm(x: torch.Tensor, trains: bool) -> bool:
    return x.numel() < _LEAST_NORM[trains] * thread_gain() or x.is_contiguous()


def activation(x: torch.Tensor, trains: bool) -> bool:
    return x.numel() < _FRESH_PAGES or x.is_contiguous() or x.shape[-4] < _STOCK_LANES


def resampling(x: torch.Tensor, trains: bool, method: str, where: Windows) -> bool:
    """`method` is max, or one of `ops.resampling`'s."""
    channels, outputs = x.shape[-4], math.prod(where.output_size) * math.prod(x.shape[:-4])
    is_interleaved = channels > 1 and has_adjacent_channels(x)
    if method == "area" and where.output_size == [1, 1, 1] and channels >= _STOCK_LANES:  # stock takes a plain mean
        return x.numel() < _FRESH_PAGES
    if where.adaptive and not is_interleaved:  # its few outputs in a row would not fill a vector
        return True
    if method in ("max", "average", "area"):
        spans = (axis.input / axis.output if where.adaptive else min(axis.kernel, axis.input) for axis in where.axes)
        each = 0.7 * math.prod(spans) + (7 if is_interleaved else 2)
        is_vectorised = is_interleaved and (method == "max" or where.axes[1].input == 1)  # an image's average is too
        steps = sum(divmod(channels, _STOCK_LANES)) if is_vectorised else channels
        return outputs * steps * each < _launch(trains) + 0.5 * x.numel() * (not is_interleaved)
    if not is_interleaved:  # our pass along the width takes one value at a time, which only beats a trilinear gradient
        return method != "trilinear" or not trains or outputs * channels * 9 < _launch(trains)
    # We spend less on each voxel, and in a forward pass a little more on each channel.
    is_in_cache = outputs * channels < _FRESH_PAGES
    per_voxel, per_channel = (12, 0.08) if method == "trilinear" else (6, 0.15)
    gain = per_voxel + channels * (0.1 if trains else -per_channel if is_in_cache else 0.5)
    return outputs * gain < _launch(trains)
