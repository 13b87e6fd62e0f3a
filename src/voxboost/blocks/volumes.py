"""Volumes whose voxels are read, turned, scaled and resized only as a box of them is asked for."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch

from voxboost.blocks import boxes
from voxboost.blocks.boxes import Box
from voxboost.windows.resizing import Resizing

_MOST_READ = 1 << 24  # voxels that are resized at once


class Volume(Protocol):
    @property
    def shape(self) -> Sequence[int]:
        """[channels, D, H, W]"""

    def read(self, box: Box) -> torch.Tensor:
        """All channels, as finite float32 in memory that the caller may change."""


class Turned(NamedTuple):
    """With its axes in another order, and then cropped."""

    volume: Volume
    order: Sequence[int]
    crop: Box

    @classmethod
    def of(cls, volume: Volume, order: Sequence[int]) -> "Turned":
        return cls(volume, order, boxes.whole([volume.shape[1 + axis] for axis in order]))

    @property
    def shape(self) -> Sequence[int]:
        return self.volume.shape[0], *boxes.size_of(self.crop)

    def read(self, box: Box) -> torch.Tensor:
        moved = [slice(own.start + part.start, own.start + part.stop) for own, part in zip(self.crop, box, strict=True)]
        stored = tuple(moved[self.order.index(axis)] for axis in range(3))
        return self.volume.read(stored).permute(0, *(1 + axis for axis in self.order))


class Scaling(NamedTuple):
    """One channel's normalisation, with its steps in this order."""

    clip_before: Sequence[float] | None = None
    offset: float = 0
    divisor: float = 1
    clip_after: Sequence[float] | None = None
    keeps_zeros: bool = False

    def apply(self, values: torch.Tensor) -> torch.Tensor:
        """In place."""
        zeros = values == 0 if self.keeps_zeros else None
        if self.clip_before:
            values.clamp_(*self.clip_before)
        values.sub_(self.offset).div_(self.divisor)
        if self.clip_after:
            values.clamp_(*self.clip_after)
        return values if zeros is None else values.masked_fill_(zeros, 0)


class Scaled(NamedTuple):
    volume: Volume
    scalings: Sequence[Scaling]  # by channel

    @property
    def shape(self) -> Sequence[int]:
        return self.volume.shape

    def read(self, box: Box) -> torch.Tensor:
        voxels = self.volume.read(box)
        for channel, scaling in zip(voxels, self.scalings, strict=True):
            scaling.apply(channel)
        return voxels


class Resized(NamedTuple):
    volume: Volume
    resizing: Resizing
    # If it overshoots: [channels, lowest and highest, D, H, W], of length 1 except along a separate axis.
    extremes: torch.Tensor | None = None

    @property
    def shape(self) -> Sequence[int]:
        return self.volume.shape[0], *self.resizing.size

    def read(self, box: Box) -> torch.Tensor:
        result = torch.empty(self.shape[0], *boxes.size_of(box), dtype=torch.float32)
        for piece in self._pieces(box):
            needed = tuple(self.resizing.inputs_for(piece))
            for channel, voxels in enumerate(self.volume.read(needed)):
                resized = self.resizing.part(voxels.contiguous(), piece, self._extremes_for(channel, needed))
                result[channel][boxes.within(box, piece)] = resized
        return result

    def _pieces(self, box: Box) -> list[Box]:
        """Shrinking a volume reads far more than it gives."""
        needed, size = boxes.size_of(tuple(self.resizing.inputs_for(box))), boxes.size_of(box)
        if math.prod(needed) <= _MOST_READ or max(size) == 1:
            return [box]
        axis = max(range(3), key=lambda axis: needed[axis] * (size[axis] > 1))
        start, middle, stop = box[axis].start, box[axis].start + size[axis] // 2, box[axis].stop
        halves = ((*box[:axis], half, *box[axis + 1 :]) for half in (slice(start, middle), slice(middle, stop)))
        return [piece for half in halves for piece in self._pieces(half)]

    def _extremes_for(self, channel: int, needed: Box) -> list[torch.Tensor]:
        across = tuple(part if axis == self.resizing.separate_axis else slice(None) for axis, part in enumerate(needed))
        return [] if self.extremes is None else [each[across] for each in self.extremes[channel]]


class Framing(NamedTuple):
    """A volume as the network takes it, and where its results belong."""

    volume: Volume
    size: Sequence[int]  # of the result
    order: Sequence[int]  # for each of the network's axes, the result's
    crop: Box  # along the network's axes, the part of the result that `volume` covers. The rest is 0.
    nearest_axes: Sequence[int] = ()  # of the network; results are interpolated along the others

    def turned(self, box: Box) -> Box:
        return tuple(box[axis] for axis in self.order)
