"""Turns each finished slab of logits into labels on the output's grid."""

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


def label(
    sweep: blending.Sweep,
    volume: torch.Tensor,
    placement: Placement,
    regions: Sequence[int] | None = None,
    probabilities: Probabilities | None = None,
) -> numpy.ndarray:
    """With `regions`, each class is a sigmoid that paints its label over those before it."""
    labels: Any = numpy.zeros(placement.shape, numpy.uint8)
    part = placement.view(labels)
    # A file is best filled in its own order.
    axis = int(numpy.argmax(numpy.abs(part.strides))) if probabilities else sweep.tiling.longest_axis(volume.shape[1:])
    order = blending.axis_first(axis)
    samples = [Samples.between(volume.shape[1 + i], part.shape[i], i in placement.nearest_axes) for i in order]
    for planes, logits, own in _blocks(blending.finished_planes(sweep, volume, axis), samples):
        classes = logits.shape[-1]
        regions = _checked_regions(regions, classes)
        largest = max(regions) if regions else classes - 1
        if largest > numpy.iinfo(labels.dtype).max:
            labels = labels.astype(numpy.int16 if largest < 2**15 else numpy.int32)
        chosen = label_operators.choose(logits, own, bool(regions)).cpu().numpy()
        placement.view(labels).transpose(order)[planes] = numpy.take([0, *regions], chosen) if regions else chosen
        if probabilities:
            values = label_operators.resample(logits, own)
            values = (values.sigmoid_() if regions else values.softmax(-1)).permute(3, 0, 1, 2).cpu()
            with probabilities.open(classes, placement.shape, has_background=not regions) as array:
                placement.view(array).transpose(0, *(1 + each for each in order))[:, planes] = values.numpy()
    return labels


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
        raise ValueError(f"there are {len(regions)} regions, but the model gives {classes} classes")
    return regions


def _blocks(
    chunks: Iterator[torch.Tensor], samples: Sequence[Samples]
) -> Iterator[tuple[slice, torch.Tensor, list[Samples]]]:
    """Output planes as soon as they can be made, with the logits that they need and their samples in those."""
    depth, height, width = samples
    last_plane, seen, written = None, 0, 0
    for chunk in chunks:
        if not torch.stack(chunk.aminmax()).isfinite().all():
            raise ValueError("the model gave NaN or infinite logits")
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
