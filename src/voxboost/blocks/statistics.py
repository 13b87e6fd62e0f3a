"""A whole volume's statistics, from those of its parts."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy
import torch

from voxboost.blocks import boxes
from voxboost.blocks.boxes import Box
from voxboost.blocks.volumes import Scaling, Volume

PART = (512, 512, 1024)  # that one task reads
_PIECE = (128, 128, 256)
_LEAST_DIVISOR = 1e-8


class Summary(NamedTuple):
    """Each array has a row for each channel."""

    box: numpy.ndarray  # [axis, start and stop] of the part that it describes
    # The same, around the voxels where some channel is not 0. Starts pass stops if there is none.
    filled: numpy.ndarray
    filled_voxels: numpy.ndarray  # their count
    voxels: numpy.ndarray
    nonzero: numpy.ndarray
    mean: numpy.ndarray
    squares: numpy.ndarray  # the sum of the squared distances from the mean
    low: numpy.ndarray  # [channels, slices across one axis]
    high: numpy.ndarray

    @property
    def filled_box(self) -> Box:
        """Everything, if all voxels are 0."""
        return tuple(slice(*each) for each in (self.filled if self.filled_voxels else self.box).tolist())

    def extremes(self, channel: int, axis: int | None) -> torch.Tensor:
        """[lowest and highest, D, H, W], for each slice across the axis that was surveyed, or else for all."""
        if axis is None:
            return torch.tensor([self.low[channel].min(), self.high[channel].max()]).view(2, 1, 1, 1)
        both = torch.from_numpy(numpy.stack([self.low[channel], self.high[channel]]))
        return both.view(2, -1, 1, 1).movedim(1, 1 + axis)

    def standardising(self, channel: int, skips_zeros: bool = False) -> Scaling:
        """To mean 0 and deviation 1."""
        count, mean, squares = int(self.voxels), float(self.mean[channel]), float(self.squares[channel])
        if skips_zeros and (nonzero := int(self.nonzero[channel])):
            own_mean = mean * count / nonzero
            squares -= (count - nonzero) * mean**2 + nonzero * (own_mean - mean) ** 2
            count, mean = nonzero, own_mean
        deviation = (max(squares, 0) / count) ** 0.5
        return Scaling(offset=mean, divisor=max(deviation, _LEAST_DIVISOR), keeps_zeros=skips_zeros)

    def stretching(self, channel: int) -> Scaling:
        """To the range from 0 to 1."""
        low, high = self.low[channel].min(), self.high[channel].max()
        return Scaling(offset=float(low), divisor=max(float(high - low), _LEAST_DIVISOR))


# Reads all of a volume. Its extremes are those of each slice across the axis.
Survey = Callable[[Volume, int], Summary]


def summarise(volume: Volume, axis: int, box: Box, progress: Callable[[float], None]) -> Summary:
    pieces, summaries = list(boxes.pieces(box, _PIECE)), []
    for piece in pieces:
        summaries.append(_of_piece(volume.read(piece), axis, piece))
        progress(len(summaries) / len(pieces))
    return joined(summaries, axis)


def _of_piece(voxels: torch.Tensor, axis: int, box: Box) -> Summary:
    is_nonzero = voxels.numpy() != 0
    is_filled, others = is_nonzero.any(0), [other for other in range(3) if other != axis]
    places = [numpy.flatnonzero(is_filled.any(tuple({0, 1, 2} - {own}))) + part.start for own, part in enumerate(box)]
    filled = [(each[0], each[-1] + 1) if len(each) else (numpy.iinfo(numpy.int64).max, 0) for each in places]
    values = voxels.to(torch.float64, memory_format=torch.contiguous_format).flatten(1)
    mean = values.mean(1)
    return Summary(
        numpy.array([(part.start, part.stop) for part in box]),
        numpy.array(filled),
        numpy.array(numpy.count_nonzero(is_filled)),
        numpy.array(is_filled.size),
        numpy.array([numpy.count_nonzero(channel) for channel in is_nonzero]),
        mean.numpy(),
        values.sub_(mean[:, None]).square_().sum(1).numpy(),
        voxels.amin([1 + other for other in others]).numpy(),
        voxels.amax([1 + other for other in others]).numpy(),
    )


def joined(parts: Sequence[Summary], axis: int) -> Summary:
    def total(name: str) -> numpy.ndarray:
        return functools.reduce(numpy.add, (getattr(each, name) for each in parts))

    def span(name: str) -> numpy.ndarray:
        spans = numpy.stack([getattr(each, name) for each in parts])
        return numpy.stack([spans[..., 0].min(0), spans[..., 1].max(0)], -1)

    box, counts = span("box"), numpy.array([each.voxels for each in parts], numpy.float64)
    means = numpy.stack([each.mean for each in parts])
    mean = counts @ means / counts.sum()
    low = numpy.full((len(mean), box[axis, 1] - box[axis, 0]), numpy.inf, numpy.float32)
    high = -low
    for each in parts:
        own = slice(*each.box[axis] - box[axis, 0])
        low[:, own], high[:, own] = numpy.minimum(low[:, own], each.low), numpy.maximum(high[:, own], each.high)
    squares = total("squares") + counts @ (means - mean) ** 2
    return Summary(
        box, span("filled"), total("filled_voxels"), total("voxels"), total("nonzero"), mean, squares, low, high
    )
