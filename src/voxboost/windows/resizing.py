"""Resizes a scan with splines, as scikit-image's `resize` does with `mode="edge"` and no smoothing; and labels."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch

from voxboost.core.geometry import Samples

_POLE = 3**0.5 - 2  # of the filter that turns samples into cubic B-spline coefficients
_REACH = 14  # voxels, beyond which the cubic's weights are under 1e-8
_BLOCK = 64  # outputs for each matrix product, which keeps the work linear in the length


class Resizing(NamedTuple):
    """With `separate_axis`, each slice across it is resized first, and then that axis."""

    before: Sequence[int]
    size: Sequence[int]
    order: int
    separate_axis: int | None = None
    separate_order: int = 0

    @property
    def overshoots(self) -> bool:
        """A cubic does, so it is held within the extremes of the volume, or of each separate slice."""
        return self.order > 1

    def inputs_for(self, box: Sequence[slice]) -> list[slice]:
        """What `part` needs for this box of the result."""
        return [self._inputs_along(axis, part) for axis, part in enumerate(box)]

    def _inputs_along(self, axis: int, part: slice) -> slice:
        if self.before[axis] == self.size[axis]:
            return part
        first, last = _positions(self.before[axis], self.size[axis], part.start, part.stop)[[0, -1]].tolist()
        reach = _REACH + 2 if (self.separate_order if axis == self.separate_axis else self.order) > 1 else 1
        return slice(max(int(first) - reach, 0), min(int(last) + reach + 1, self.before[axis]))

    def part(self, x: torch.Tensor, box: Sequence[slice], extremes: Sequence[torch.Tensor] = ()) -> torch.Tensor:
        """Of the result, from float32 `inputs_for` it. `extremes` are needed if it overshoots."""
        held, separate = self.inputs_for(box), self.separate_axis
        axes = [axis for axis in range(3) if axis != separate]
        for axis in sorted(axes, key=lambda axis: self.size[axis] / self.before[axis]):
            x = self._along(x, axis, held[axis], box[axis], self.order)
        x = x.clamp(*extremes) if self.overshoots else x
        return x if separate is None else self._along(x, separate, held[separate], box[separate], self.separate_order)

    def _along(self, x: torch.Tensor, axis: int, held: slice, wanted: slice, order: int) -> torch.Tensor:
        inputs, outputs, count = self.before[axis], self.size[axis], wanted.stop - wanted.start
        if inputs == outputs:
            return x
        if order == 0:
            nearest = (_positions(inputs, outputs, wanted.start, wanted.stop) + 0.5).floor().long()
            return x.index_select(axis, nearest.clamp(0, inputs - 1) - held.start)
        rows = x.reshape(x.shape[:axis].numel(), x.shape[axis], -1)
        result = x.new_empty(len(rows), count, rows.shape[2])
        # An output's weights are those that it has in the whole volume, whichever part is wanted.
        for start in range(wanted.start - wanted.start % _BLOCK, wanted.stop, _BLOCK):
            first, weights = _weights(_positions(inputs, outputs, start, min(start + _BLOCK, outputs)), inputs, order)
            top, bottom = max(start, wanted.start), min(start + _BLOCK, wanted.stop)
            left, right = max(first, held.start), min(first + weights.shape[1], held.stop)
            weights = weights[top - start : bottom - start, left - first : right - first]
            part = rows[:, left - held.start : right - held.start]
            product = (part[..., 0] @ weights.T)[..., None] if axis == 2 else weights @ part
            result[:, top - wanted.start : bottom - wanted.start] = product
        return result.view(*x.shape[:axis], count, *x.shape[axis + 1 :])


def resize(
    channel: torch.Tensor, size: Sequence[int], order: int, separate_axis: int | None = None, separate_order: int = 0
) -> torch.Tensor:
    """Of float32 [D, H, W]."""
    resizing = Resizing(channel.shape, size, order, separate_axis, separate_order)
    axes, box = [axis for axis in range(3) if axis != separate_axis], [slice(0, length) for length in size]
    held = resizing.inputs_for(box)
    across = tuple(slice(None) if axis in axes else held[axis] for axis in range(3))
    extremes = [each(axes, keepdim=True)[across] for each in (channel.amin, channel.amax) if resizing.overshoots]
    return resizing.part(channel[tuple(held)], box, extremes)


def resize_labels(labels: torch.Tensor, size: Sequence[int], nearest_axes: Sequence[int]) -> torch.Tensor:
    """Each voxel gets the label whose mask, resized linearly, is largest there. A tie goes to the nearest voxel."""
    depth, height, width = (Samples.between(labels.shape[i], size[i], i in nearest_axes) for i in range(3))
    result = labels.new_empty(tuple(size))
    for plane in range(size[0]):
        corners = list(itertools.product(*map(_nearest_first, (depth.part(plane, plane + 1, 0), height, width))))
        votes = torch.stack([labels[d][0][h][:, w] for (d, _), (h, _), (w, _) in corners])
        result[plane] = votes[0]
        rows, columns = (votes != votes[0]).any(0).nonzero(as_tuple=True)
        shares = torch.stack([d * h[rows] * w[columns] for (_, d), (_, h), (_, w) in corners])
        votes = votes[:, rows, columns]
        scores = ((votes[:, None] == votes) * shares).sum(1)
        result[plane, rows, columns] = votes.gather(0, scores.argmax(0, keepdim=True))[0]
    return result


def _nearest_first(samples: Samples) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """The two inputs of each output, with their shares."""
    below, above, share = samples
    is_above, far_share = share >= 0.5, torch.minimum(share, 1 - share).double()
    return [(above.where(is_above, below), 1 - far_share), (below.where(is_above, above), far_share)]


def _positions(inputs: int, outputs: int, start: int, stop: int) -> torch.Tensor:
    """Of these outputs' centres, counted in inputs."""
    return inputs / outputs * (torch.arange(start, stop, dtype=torch.float64) + 0.5) - 0.5


def _weights(positions: torch.Tensor, inputs: int, order: int) -> tuple[int, torch.Tensor]:
    """The first input that these outputs read, and their weights from there on. The edges repeat for ever."""
    nodes = torch.arange(int(positions[0]) - _REACH, int(positions[-1]) + _REACH + 1)
    distance = (positions[:, None] - nodes).abs()
    if order == 1:
        weights = (1 - distance).clamp_min(0)
    else:
        spline = ((2 - distance).clamp_min(0) ** 3 - 4 * (1 - distance).clamp_min(0) ** 3) / 6
        gaps = (nodes[:, None] - nodes).abs()
        weights = spline @ (3**0.5 * _POLE ** gaps.double() * (gaps <= _REACH))
    nodes = nodes.clamp(0, inputs - 1)
    folded = weights.new_zeros(len(positions), int(nodes[-1] - nodes[0]) + 1).index_add_(1, nodes - nodes[0], weights)
    return int(nodes[0]), folded.float()
