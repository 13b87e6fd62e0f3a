"""Recognises a network with valid padding, whose result is the middle of its patch."""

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
    ensemble.margin = margin
    if not _keeps_scale(ensemble, (shape[0], *[1, *shape[1:]][-3:])):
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


def _keeps_scale(ensemble: Ensemble, shape: Sequence[int]) -> bool:
    """A stride shrinks a result too, to half or less. But then it does not move as far as its input is moved."""
    doubtful = [axis for axis, margin in enumerate(ensemble.margin) if margin and 4 * margin >= shape[1 + axis] - 1]
    if not doubtful:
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
