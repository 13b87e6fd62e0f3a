"""Turns each finished slab of logits into labels on the output's grid."""

import functools
import numbers
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy
import torch

from voxboost.core.geometry import Samples
from voxboost.jit import buffers
from voxboost.ops import labels as label_operators
from voxboost.windows import blending
from voxboost.windows.probabilities import Probabilities

View = Callable[[numpy.ndarray], numpy.ndarray]  # turns and crops an array's last three axes, without copying

_MOST_VALUES = 1 << 25  # resampled at once


class Placement(NamedTuple):
    """Where results go: into an array of `shape`, of which `view` picks and turns the part that is computed."""

    shape: Sequence[int]
    view: View = lambda array: array
    nearest_axes: Sequence[int] = ()  # of the view; the others are interpolated
    samples: Sequence[Samples] = ()  # along the view's axes, unless it covers just what the logits do
    mixes_probabilities: bool = False  # in place of logits, as it interpolates


class Member(NamedTuple):
    """One of several ways to predict a scan."""

    sweep: blending.Sweep
    volume: torch.Tensor
    placement: Placement


def label(
    sweep: blending.Sweep,
    volume: torch.Tensor,
    placement: Placement,
    regions: Sequence[int] | None = None,
    probabilities: Probabilities | None = None,
) -> numpy.ndarray:
    """With `regions`, each class is a sigmoid that paints its label over those before it."""
    member = Member(sweep, volume, placement)
    canvas = _Canvas(member, regions, probabilities)
    for planes, scores, samples in _scores(member, canvas.order[0], regions):
        is_sigmoid = canvas.prepare(scores.shape[-1])
        centred = scores - 0.5 if is_sigmoid and placement.mixes_probabilities else scores
        canvas.paint(planes, label_operators.choose(centred, samples, is_sigmoid))
        if probabilities:
            values = label_operators.resample(scores, samples)
            canvas.keep(planes, values if placement.mixes_probabilities else _activated(values, regions))
    return canvas.labels


def label_by_mean(
    members: Sequence[Member], regions: Sequence[int] | None, probabilities: Probabilities | None
) -> numpy.ndarray:
    """Of their probabilities. They cover the same voxels, and advance together, so that each holds only its slab."""
    canvas = _Canvas(members[0], regions, probabilities)
    wanted = [_stored_axes(members[0].placement)[axis] for axis in canvas.order]

    def planes_of(member: Member) -> Iterator[torch.Tensor]:
        first, second, third = map(_stored_axes(member.placement).index, wanted)
        for _, logits, samples in _scores(member, first, regions):
            values = _activated(label_operators.resample(logits, samples), regions)
            yield from values if second < third else values.transpose(1, 2)

    for number, planes in enumerate(zip(*map(planes_of, members), strict=True)):
        mean, place = sum(planes[1:], planes[0])[None] / len(planes), slice(number, number + 1)
        is_sigmoid = canvas.prepare(mean.shape[-1])
        unchanged = [Samples.between(length, length) for length in mean.shape[:3]]
        canvas.paint(place, label_operators.choose(mean - 0.5 if is_sigmoid else mean, unchanged, is_sigmoid))
        canvas.keep(place, mean)
    return canvas.labels


def _stored_axes(placement: Placement) -> list[int]:
    """For each axis of the view, the array's own."""
    marked = numpy.lib.stride_tricks.as_strided(numpy.zeros(1, numpy.uint8), placement.shape, (1, 2, 3))
    return [abs(stride) - 1 for stride in placement.view(marked).strides]


class _Canvas:
    """Takes results a few planes at a time, across the first axis of `order`."""

    def __init__(self, member: Member, regions: Sequence[int] | None, probabilities: Probabilities | None) -> None:
        sweep, volume, self._placement = member
        self._regions, self._probabilities = regions, probabilities
        self.labels: Any = numpy.zeros(self._placement.shape, numpy.uint8)
        # A file is best filled in its own order.
        axis = _stored_axes(self._placement).index(0) if probabilities else sweep.tiling.longest_axis(volume.shape[1:])
        self.order = blending.axis_first(axis)

    def prepare(self, classes: int) -> bool:
        """Gives whether they are sigmoids."""
        self._regions = _checked_regions(self._regions, classes)
        largest = max(self._regions) if self._regions else classes - 1
        if largest > numpy.iinfo(self.labels.dtype).max:
            self.labels = self.labels.astype(numpy.int16 if largest < 2**15 else numpy.int32)
        return bool(self._regions)

    def paint(self, planes: slice, chosen: torch.Tensor) -> None:
        values = numpy.take([0, *self._regions], chosen.cpu().numpy()) if self._regions else chosen.cpu().numpy()
        self._placement.view(self.labels).transpose(self.order)[planes] = values

    def keep(self, planes: slice, values: torch.Tensor) -> None:
        if self._probabilities:
            with self._probabilities.open(values.shape[-1], self._placement.shape, not self._regions) as array:
                part = self._placement.view(array).transpose(0, *(1 + each for each in self.order))
                part[:, planes] = values.permute(3, 0, 1, 2).cpu().numpy()


def _activated(logits: torch.Tensor, regions: Sequence[int] | None) -> torch.Tensor:
    return logits.sigmoid_() if _checked_regions(regions, logits.shape[-1]) else logits.softmax(-1)


def _scores(
    member: Member, axis: int, regions: Sequence[int] | None
) -> Iterator[tuple[slice, torch.Tensor, list[Samples]]]:
    sweep, volume, placement = member
    size = placement.view(numpy.broadcast_to(0, placement.shape)).shape
    samples = placement.samples or [
        Samples.between(volume.shape[1 + i], size[i], i in placement.nearest_axes) for i in range(3)
    ]
    chunks = map(_finite, blending.finished_planes(sweep, volume, axis))
    if placement.mixes_probabilities:
        chunks = map(functools.partial(_activated, regions=regions), chunks)
    return _blocks(chunks, [samples[i] for i in blending.axis_first(axis)])


def _finite(logits: torch.Tensor) -> torch.Tensor:
    if not torch.stack(logits.aminmax()).isfinite().all():
        raise ValueError("the model gave NaN or infinite logits")
    return logits


def region_labels(regions: Any) -> list[int]:
    """Of any sequence or array, as a user gave it. The widest labels are int32."""
    labels = regions.tolist() if isinstance(regions, (numpy.ndarray, torch.Tensor)) else regions
    if not isinstance(labels, Collection) or not all(
        isinstance(each, numbers.Integral) and 0 <= int(each) < 2**31 for each in labels
    ):
        raise ValueError(f"regions must list a label from 0 to 2³¹ − 1 for each class, not {regions!r}")
    return list(map(int, labels))


def _checked_regions(regions: Sequence[int] | None, classes: int) -> Sequence[int] | None:
    if regions is None:
        return [1] if classes == 1 else None  # the argmax of one class would be all background
    if len(regions) != classes:
        raise ValueError(f"there are {len(regions)} regions, but the model gives {classes} classes: give each a label")
    return regions


def _blocks(
    chunks: Iterator[torch.Tensor], samples: Sequence[Samples]
) -> Iterator[tuple[slice, torch.Tensor, list[Samples]]]:
    """Output planes as soon as they can be made, with the logits that they need and their samples in those."""
    depth, height, width = samples
    last_plane, seen, written = None, 0, 0
    for chunk in chunks:
        logits = chunk
        if last_plane is not None and written < len(depth.below) and depth.below[written] < seen:
            logits = torch.cat([last_plane, chunk], out=buffers.beside(chunk, (len(chunk) + 1, *chunk.shape[1:])))
        last_plane, seen = chunk[-1:], seen + len(chunk)
        ready = int(torch.searchsorted(depth.above, seen))
        step = max(_MOST_VALUES // (len(height.share) * len(width.share) * logits.shape[-1]), 2)
        for start in range(written, ready, step):
            stop = min(start + step, ready)
            yield slice(start, stop), logits, [depth.part(start, stop, seen - len(logits)), height, width]
        written = ready
