"""Tells filters that people write down from learned ones, by their values.

Ones, boxes, Gaussians, differences and one-hot gathers are used for their exact zeros, signs and counts. Winograd's
method and 16-bit products keep none of those.
"""

import ctypes
import functools
import operator
from typing import Any

import numpy as np
import torch

from voxboost.core.arithmetic import ceil_div

_LEAST_SAMPLED_FILTERS = 16
_MOSTLY_BLANK = 3 / 4  # of the filters; a trained layer may have some dead channels
_MANY_ZEROS = 1 / 3  # of the taps; a causal mask leaves a little over half
_FEW_MAGNITUDES, _COUNTED_VALUES = 16, 256
_LEAST_LIVE = 1e-6  # smaller weights of a float16 checkpoint repeat by chance


def are_written_down(weight: torch.Tensor) -> bool:
    """Of contiguous weights. It reads a few filters of each output channel, so it costs little beside a launch."""
    if weight.dtype == torch.float32 and _are_plainly_learned(weight):
        return False
    outputs, inputs = weight.shape[:2]
    sample = weight.detach().view(outputs * inputs, -1).index_select(0, _sampled_filters(outputs, inputs))
    filters = sample.float().numpy()
    live = filters[filters.any(1)]
    if len(live) <= (1 - _MOSTLY_BLANK) * len(filters) or np.count_nonzero(live) <= (1 - _MANY_ZEROS) * live.size:
        return True
    if live.min() >= 0 or live.max() <= 0:
        return True
    counted = live.ravel()[:: ceil_div(live.size, _COUNTED_VALUES) | 1]
    if len(np.unique(np.abs(counted))) <= min(_FEW_MAGNITUDES, len(counted) // 2):
        return True
    if (counted == np.rint(counted)).all():
        return True
    return _has_symmetric_channel(np.abs(filters).reshape(outputs, -1, filters.shape[1]))


def _are_plainly_learned(weight: torch.Tensor) -> bool:
    """A quick answer for most layers, from the two end taps of each channel's first filter.

    After a kernel has emptied the caches, the full test's calls to NumPy take as long as a small layer.
    """
    outputs, inputs = weight.shape[:2]
    values = memoryview(_array_of(weight.nbytes).from_address(weight.data_ptr())).cast("B").cast("f")
    row = len(values) // outputs
    firsts, lasts = values[::row].tolist(), values[max(row // inputs - 1, row > 1) :: row].tolist()
    some = firsts[:_FEW_MAGNITUDES] + lasts[:_FEW_MAGNITUDES]
    if len(set(map(abs, some))) < 2 * _FEW_MAGNITUDES - 2 or min(some) >= 0 or max(some) <= 0:
        return False
    return not any(map(float.is_integer, some)) and not any(map(operator.eq, map(abs, firsts), map(abs, lasts)))


@functools.lru_cache(1024)
def _array_of(nbytes: int) -> Any:
    """`Tensor.numpy` would mark the user's weight as one that can never be resized."""
    return ctypes.c_char * nbytes


def _has_symmetric_channel(magnitudes: np.ndarray) -> bool:
    """As in a bank of Gabor filters, or where a box shares a layer with learned filters."""
    if magnitudes.shape[2] == 1:
        return False
    candidates = magnitudes[(magnitudes[:, :, 0] == magnitudes[:, :, -1]).all(1)]
    return any(each.max() > _LEAST_LIVE and (each == each[:, ::-1]).all() for each in candidates)


@functools.lru_cache(1024)
def _sampled_filters(outputs: int, inputs: int) -> torch.Tensor:
    """Each output channel starts at another input, so that no one dead input decides."""
    count = min(inputs, max(2, ceil_div(_LEAST_SAMPLED_FILTERS, outputs)))
    rows = np.arange(outputs)[:, None]
    return torch.from_numpy((rows * inputs + (rows + np.arange(count) * inputs // count) % inputs).ravel())
