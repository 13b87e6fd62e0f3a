"""Where a patch visits a volume, and how much each of its voxels counts."""

import bisect
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

USUAL_OVERLAP = 0.5
_SIGMA = 1 / 8  # of the patch
_SLICE_BATCH_VOXELS = 1 << 19  # enough to repay preparing a 2D network's weights


class Tiling(NamedTuple):
    starts: Sequence[Sequence[int]]  # along each axis; negative where the patch is larger than the volume
    weights: torch.Tensor  # of the patch's shape
    fill: float = 0.0  # what the patch sees outside the volume
    margin: Sequence[int] = (0, 0, 0)  # that a network with valid padding reads on either side of its result

    @classmethod
    def even(cls, size: Sequence[int], patch: Sequence[int], overlap: float, gaussian: bool = True) -> "Tiling":
        """nnU-Net's rule: as few windows as give this overlap, evenly spread. A 2D patch visits every slice."""
        if len(patch) == 2:
            return cls.even([1, *size[1:]], [1, *patch], overlap, gaussian).over_slices(size[0])
        starts = []
        for length, side in zip(size, patch, strict=True):
            gaps = math.ceil(max(length - side, 0) / (side * (1 - overlap)))
            starts.append(
                [round((length - side) / gaps * i) for i in range(gaps + 1)] if gaps else [centred(length, side)]
            )
        depth, height, width = (bell(side) if gaussian else torch.ones(side) for side in patch)
        return cls(starts, depth[:, None, None] * height[:, None] * width)

    @classmethod
    def for_network(
        cls, size: Sequence[int], patch: Sequence[int], overlap: float | None, margin: Sequence[int] = (0, 0, 0)
    ) -> "Tiling":
        """The windows are those of its results. Valid padding leaves no edges to hide, so it needs no overlap."""
        result = [side - 2 * each for side, each in zip(patch, margin[-len(patch) :], strict=True)]
        usual = 0 if any(margin) else USUAL_OVERLAP
        return cls.even(size, result, usual if overlap is None else overlap)._replace(margin=tuple(margin))

    def over_slices(self, count: int) -> "Tiling":
        """From the tiling of one slice. A window takes a batch of them."""
        batches = math.ceil(count / max(_SLICE_BATCH_VOXELS // self.weights.numel(), 1))
        depth = math.ceil(count / batches)
        return self._replace(
            starts=[range(0, count, depth), *self.starts[1:]], weights=self.weights.repeat(depth, 1, 1)
        )

    @property
    def windows(self) -> int:
        return math.prod(map(len, self.starts))

    def reaching(self, axis: int, part: slice) -> Sequence[int]:
        """The starts of the windows that cover some of this part of an axis."""
        starts, side = self.starts[axis], self.weights.shape[axis]
        return starts[bisect.bisect_right(starts, part.start - side) : bisect.bisect_left(starts, part.stop)]

    def within(self, region: Sequence[slice]) -> "Tiling":
        """The windows that reach a box of the volume, counted from its corner."""
        return self._replace(
            starts=[[at - part.start for at in self.reaching(axis, part)] for axis, part in enumerate(region)]
        )

    def longest_axis(self, size: Sequence[int]) -> int:
        """In patches. Moving along it keeps the least of the volume open."""
        return max(range(3), key=lambda axis: size[axis] / self.weights.shape[axis])


def reflections(mirror: Sequence[int]) -> list[tuple[int, ...]]:
    """Every combination of these axes."""
    return [axes for count in range(len(mirror) + 1) for axes in itertools.combinations(mirror, count)]


def centred(length: int, side: int) -> int:
    return -((side - length) // 2)


def bell(side: int) -> torch.Tensor:
    return ((torch.arange(side, dtype=torch.float32) - side // 2) / (side * _SIGMA)).square().mul(-0.5).exp()
