"""Recognises a network with valid padding, whose result is the middle of its patch."""

import functools
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch

from voxboost.core import devices, torch_graphs
from voxboost.windows.ensemble import Ensemble, NotSegmentation, Pass

Result = TypeVar("Result")

# A U-Net's result follows its input exactly only for multiples of all its pooling.
_SHIFTS = (32, 27, 24, 18, 16, 12, 9, 8, 6, 4, 3, 2, 1)


def fitting(ensemble: Ensemble, shape: Sequence[int], work: Callable[[], Result]) -> Result:
    """Does work that depends on the ensemble's margin. If the first window shows another, it starts again with that.

    `shape` is the network's input, without the batch.
    """
    try:
        return work()
    except NotSegmentation as surprise:
        margin = None if any(ensemble.margin) else _margin_of(surprise.result, shape[1:])
        if not margin:
            raise
        message = str(surprise)
    if _rounds_down(ensemble, shape, margin[-len(shape) + 1 :]):
        raise ValueError(
            f"{message}. It rounds the size down, which would shift its result: choose a patch that fits it"
        )
    ensemble.margin = margin
    if not _keeps_scale(ensemble, shape):
        ensemble.margin = 0, 0, 0
        raise ValueError(f"{message}, which is a coarser grid and not the middle of the patch")
    return work()


def _margin_of(result: object, patch: Sequence[int]) -> tuple[int, ...] | None:
    y = torch_graphs.first_leaf(result)
    if not isinstance(y, torch.Tensor) or y.dim() != len(patch) + 2:
        return None
    losses = [side - length for side, length in zip(patch, y.shape[2:], strict=True)]
    if not any(losses) or min(losses) < 0 or any(each % 2 for each in losses):
        return None
    return tuple(each // 2 for each in [0, *losses][-3:])


def _length_for(ensemble: Ensemble, shape: Sequence[int], axis: int, side: int) -> int | None:
    """Of the result, if the patch had that side. None if the network cannot take it."""
    try:
        return ensemble.result_size((*shape[: 1 + axis], side, *shape[2 + axis :]))[axis]
    except Exception:  # each network has its own way to refuse
        return None


def _rounds_down(ensemble: Ensemble, shape: Sequence[int], margin: Sequence[int]) -> bool:
    """Pooling drops what is left over at one end, so the result is then not in the middle."""
    for axis in (axis for axis, each in enumerate(margin) if each):
        side, length_for = shape[1 + axis], functools.partial(_length_for, ensemble, shape, axis)
        length = side - 2 * margin[axis]
        if length > 1 and length_for(side - 1) == length and length in (length_for(side + 1), length_for(length)):
            return True
    return False


def _keeps_scale(ensemble: Ensemble, given: Sequence[int]) -> bool:
    """A stride shrinks a result too, to half or less. But then it does not move as far as its input is moved."""
    shape, lacking = (given[0], *[1, *given[1:]][-3:]), 4 - len(given)
    doubtful = [axis for axis, margin in enumerate(ensemble.margin) if margin and 4 * margin >= shape[1 + axis] - 1]
    thin = [axis for axis in doubtful if shape[1 + axis] - 2 * ensemble.margin[axis] == 1]  # which cannot be moved
    growths = [_length_for(ensemble, given, axis - lacking, shape[1 + axis] + 1) for axis in thin]
    if any(each not in (2, None) for each in growths) or (None in growths and len(thin) > 1):
        return False
    if not (doubtful := [axis for axis in doubtful if axis not in thin]):
        return True
    noise = devices.upload(torch.randn(shape, generator=torch.Generator().manual_seed(0)), ensemble.device)

    def result(axis: int, shift: int) -> torch.Tensor:
        return ensemble.features(noise.roll(-shift, 1 + axis), Pass(0, ()))[1].to(torch.float32, copy=True)

    def follows(axis: int, shift: int) -> bool:
        kept = unmoved.shape[axis] - shift
        moved = result(axis, shift).narrow(axis, 0, kept)
        return bool(2 * moved.dist(unmoved.narrow(axis, shift, kept)) < moved.dist(unmoved.narrow(axis, 0, kept)))

    unmoved = result(0, 0)
    return all(any(follows(axis, each) for each in _SHIFTS if each < unmoved.shape[axis]) for axis in doubtful)
