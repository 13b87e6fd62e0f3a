"""Turns each finished slab of logits into labels on the output's grid."""

import functools
import math
import numbers
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy
import torch

from voxboost.core import devices
from voxboost.core.geometry import Samples
from voxboost.ops import labels as label_operators
from voxboost.plan import allocation
from voxboost.windows import blending, transfers
from voxboost.windows.confidence import Confidence
from voxboost.windows.ensemble import is_within_unit
from voxboost.windows.probabilities import Probabilities

View = Callable[[numpy.ndarray], numpy.ndarray]  # turns and crops an array's last three axes, without copying

_MOST_VALUES = 1 << 25  # resampled at once, or on a GPU labelled at once if no probabilities are wanted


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
    confidence: Confidence | None = None,
) -> numpy.ndarray:
    """With `regions`, each class is a sigmoid that paints its label over those before it."""
    member = Member(sweep, volume, placement)
    canvas = _Canvas(member, regions, probabilities, stores_classes=probabilities is not None)
    for planes, scores, samples in canvas.scores(member, canvas.order[0], confidence):
        is_sigmoid = canvas.prepare(scores.shape[-1])
        are_activated = placement.mixes_probabilities or sweep.ensemble.gives_probabilities
        canvas.paint(planes, scores, samples, threshold=0.5 if is_sigmoid and are_activated else 0)
        if probabilities:
            canvas.keep(planes, _probabilities(scores, samples, regions, are_activated))
    return canvas.finished()


def label_by_mean(
    members: Sequence[Member],
    regions: Sequence[int] | None,
    probabilities: Probabilities | None,
    confidence: Confidence,
) -> numpy.ndarray:
    """Of their probabilities. They cover the same voxels, and advance together, so that each holds only its slab."""
    canvas = _Canvas(members[0], regions, probabilities, stores_classes=True)
    wanted = [stored_axes(members[0].placement)[axis] for axis in canvas.order]

    def planes_of(member: Member) -> Iterator[torch.Tensor]:
        first, second, third = map(stored_axes(member.placement).index, wanted)
        for _, logits, samples in canvas.scores(member, first):
            values = _probabilities(logits, samples, regions, are_activated=False)
            yield from values if second < third else values.transpose(1, 2)

    for number, planes in enumerate(zip(*map(planes_of, members), strict=True)):
        total = sum((each.to(planes[0].device) for each in planes[1:]), planes[0])
        mean, place = total[None] / len(planes), slice(number, number + 1)
        is_sigmoid = canvas.prepare(mean.shape[-1])
        unchanged = [Samples.between(length, length) for length in mean.shape[:3]]
        canvas.paint(place, mean, unchanged, threshold=0.5 if is_sigmoid else 0)
        canvas.keep(place, mean)
        confidence.add(mean, is_sigmoid, are_probabilities=True, voxels=math.prod(members[0].placement.shape))
    return canvas.finished()


def weigh(
    sweep: blending.Sweep, logits: torch.Tensor, regions: Sequence[int] | None, voxels: int, confidence: Confidence
) -> None:
    """Adds some planes of a volume of that many `voxels` to its confidence."""
    is_sigmoid = bool(checked_regions(regions, logits.shape[-1]))
    confidence.add(logits, is_sigmoid, sweep.ensemble.gives_probabilities, voxels)


def _probabilities(
    scores: torch.Tensor, samples: Sequence[Samples], regions: Sequence[int] | None, are_activated: bool
) -> torch.Tensor:
    def resampled(scores: torch.Tensor) -> torch.Tensor:
        values = label_operators.resample(scores, samples)
        return values if are_activated else _activated(values, regions)

    return transfers.or_on_host(resampled, scores)


def stored_axes(placement: Placement) -> list[int]:
    """For each axis of the view, the array's own."""
    marked = numpy.lib.stride_tricks.as_strided(numpy.zeros(1, numpy.uint8), placement.shape, (1, 2, 3))
    return [abs(stride) - 1 for stride in placement.view(marked).strides]


class _Canvas:
    """Takes results a few planes at a time, across the first axis of `order`."""

    def __init__(
        self, member: Member, regions: Sequence[int] | None, probabilities: Probabilities | None, stores_classes: bool
    ) -> None:
        """With `stores_classes`, every class is resampled into memory."""
        sweep, volume, self._placement = member
        self._regions, self._probabilities, self._stores_classes = regions, probabilities, stores_classes
        self._labels: Any = numpy.zeros(self._placement.shape, numpy.uint8)
        # A file is best filled in its own order.
        axis = stored_axes(self._placement).index(0) if probabilities else sweep.tiling.longest_axis(volume.shape[1:])
        self.order, self._downloads = blending.axis_first(axis), transfers.Downloads()

    def prepare(self, classes: int) -> bool:
        """Gives whether they are sigmoids."""
        self._regions = checked_regions(self._regions, classes)
        self._labels = self._labels.astype(type_for(largest_label(self._regions, classes)), copy=False)
        return bool(self._regions)

    def scores(
        self, member: Member, axis: int, confidence: Confidence | None = None
    ) -> Iterator[tuple[slice, torch.Tensor, list[Samples]]]:
        """Output planes across this axis, with what they are to be resampled from."""
        sweep, volume, placement = member
        size = placement.view(numpy.broadcast_to(0, placement.shape)).shape
        samples = placement.samples or [
            Samples.between(volume.shape[1 + i], size[i], i in placement.nearest_axes) for i in range(3)
        ]

        def checked(logits: torch.Tensor) -> torch.Tensor:
            self._downloads.add(torch.stack(logits.aminmax()), functools.partial(check_range, sweep))
            if confidence:
                weigh(sweep, logits, self._regions, math.prod(volume.shape[1:]), confidence)
            if placement.mixes_probabilities:
                return transfers.or_on_host(functools.partial(_activated, regions=self._regions), logits)
            return logits

        chunks, ordered = map(checked, blending.finished_planes(sweep, volume, axis)), blending.axis_first(axis)
        return resampling_steps(chunks, [samples[i] for i in ordered], self._stores_classes)

    def paint(self, planes: slice, scores: torch.Tensor, samples: Sequence[Samples], threshold: float) -> None:
        def write(numbers: torch.Tensor) -> None:
            self._placement.view(self._labels).transpose(self.order)[planes] = painted(numbers, self._regions)

        self._downloads.add(chosen(scores, samples, self._regions, threshold), write)

    def keep(self, planes: slice, values: torch.Tensor) -> None:
        def write(values: torch.Tensor) -> None:
            assert self._probabilities
            with self._probabilities.open(values.shape[-1], self._placement.shape, not self._regions) as array:
                part = self._placement.view(array).transpose(0, *(1 + each for each in self.order))
                part[:, planes] = values.permute(3, 0, 1, 2).numpy()

        if self._probabilities:
            self._downloads.add(values, write)

    def finished(self) -> numpy.ndarray:
        self._downloads.finish()
        return self._labels


def chosen(
    scores: torch.Tensor, samples: Sequence[Samples], regions: Sequence[int] | None, threshold: float
) -> torch.Tensor:
    """The number of each resampled voxel's class, or of its region counting from 1."""

    def choose(scores: torch.Tensor) -> torch.Tensor:
        numbers = label_operators.choose(scores - threshold if threshold else scores, samples, bool(regions))
        return numbers if numbers.is_cpu or scores.shape[-1] > 255 else numbers.byte()  # less to download

    return transfers.or_on_host(choose, scores)


def painted(numbers: torch.Tensor, regions: Sequence[int] | None) -> numpy.ndarray:
    """The labels for what was `chosen`."""
    return numpy.take([0, *regions], numbers.numpy()) if regions else numbers.numpy()


def _activated(logits: torch.Tensor, regions: Sequence[int] | None) -> torch.Tensor:
    return logits.sigmoid_() if checked_regions(regions, logits.shape[-1]) else logits.softmax(-1)


def check_finite(extremes: torch.Tensor, is_half: bool) -> None:
    if not extremes.isfinite().all():
        advice = " in half precision: try float32" if is_half else ""
        raise ValueError(f"the model gave NaN or infinite logits{advice}")


def check_range(sweep: blending.Sweep, extremes: torch.Tensor) -> None:
    check_finite(extremes, sweep.ensemble.is_half)
    if sweep.ensemble.gives_probabilities and not is_within_unit(extremes):
        raise ValueError("the model gave probabilities at first, and then values that are not between 0 and 1")


def region_labels(regions: Any) -> list[int]:
    """Of any sequence or array, as a user gave it. The widest labels are int32."""
    labels = regions.tolist() if isinstance(regions, (numpy.ndarray, torch.Tensor)) else regions
    if not isinstance(labels, Collection) or not all(
        isinstance(each, numbers.Integral) and 0 <= int(each) < 2**31 for each in labels
    ):
        raise ValueError(f"regions must list a label from 0 to 2³¹ − 1 for each class, not {regions!r}")
    return list(map(int, labels))


def largest_label(regions: Sequence[int] | None, classes: int) -> int:
    return max(checked_regions(regions, classes) or [classes - 1])


def type_for(largest: int) -> numpy.dtype:
    return numpy.dtype(numpy.uint8 if largest < 2**8 else numpy.int16 if largest < 2**15 else numpy.int32)


def checked_regions(regions: Sequence[int] | None, classes: int) -> Sequence[int] | None:
    if regions is None:
        return [1] if classes == 1 else None  # the argmax of one class would be all background
    if len(regions) != classes:
        raise ValueError(f"there are {len(regions)} regions, but the model gives {classes} classes: give each a label")
    return regions


def resampling_steps(
    chunks: Iterator[torch.Tensor], samples: Sequence[Samples], stores_classes: bool
) -> Iterator[tuple[slice, torch.Tensor, list[Samples]]]:
    """Output planes as soon as they can be made, with the logits that they need and their samples in those."""
    depth, height, width = samples
    last_plane, seen, written = None, 0, 0
    for chunk in chunks:
        logits = chunk
        if last_plane is not None and written < len(depth.below) and depth.below[written] < seen:
            logits = transfers.or_on_host(functools.partial(_after, last_plane), chunk)
        last_plane, seen = chunk[-1:], seen + len(chunk)
        ready = int(torch.searchsorted(depth.above, seen))
        per_voxel = logits.shape[-1] if stores_classes or not devices.is_cuda(logits.device) else 1
        step = max(_MOST_VALUES // (len(height.share) * len(width.share) * per_voxel), 2)
        for start in range(written, ready, step):
            stop = min(start + step, ready)
            yield slice(start, stop), logits, [depth.part(start, stop, seen - len(logits)), height, width]
        written = ready


def _after(plane: torch.Tensor, chunk: torch.Tensor) -> torch.Tensor:
    return torch.cat([plane.to(chunk.device), chunk], out=allocation.beside(chunk, (len(chunk) + 1, *chunk.shape[1:])))
