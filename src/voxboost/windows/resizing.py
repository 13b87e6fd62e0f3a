"""Resizes a scan with splines, as scikit-image's `resize` does with `mode="edge"` and no smoothing; and labels."""

import itertools
from collections.abc import Sequence

import torch

from voxboost.core.geometry import Samples

_POLE = 3**0.5 - 2  # of the filter that turns samples into cubic B-spline coefficients
_REACH = 14  # voxels, beyond which the cubic's weights are under 1e-8
_BLOCK = 64  # outputs for each matrix product, which keeps the work linear in the length


def resize(
    channel: torch.Tensor, size: Sequence[int], order: int, separate_axis: int | None = None, separate_order: int = 0
) -> torch.Tensor:
    """Of float32 [D, H, W]. With `separate_axis`, each slice across it is resized first, and then that axis."""
    axes = [axis for axis in range(3) if axis != separate_axis]
    low, high = channel.amin(axes, keepdim=True), channel.amax(axes, keepdim=True)
    for axis in sorted(axes, key=lambda axis: size[axis] / channel.shape[axis]):
        channel = _along(channel, axis, size[axis], order)
    channel = channel.clamp(low, high) if order > 1 else channel  # a cubic overshoots
    return channel if separate_axis is None else _along(channel, separate_axis, size[separate_axis], separate_order)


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


def _along(x: torch.Tensor, axis: int, outputs: int, order: int) -> torch.Tensor:
    inputs = x.shape[axis]
    if inputs == outputs:
        return x
    positions = inputs / outputs * (torch.arange(outputs, dtype=torch.float64) + 0.5) - 0.5
    if order == 0:
        return x.index_select(axis, (positions + 0.5).floor().long().clamp(0, inputs - 1))
    rows = x.reshape(x.shape[:axis].numel(), inputs, -1)
    result = x.new_empty(len(rows), outputs, rows.shape[2])
    for start in range(0, outputs, _BLOCK):
        first, weights = _weights(positions[start : start + _BLOCK], inputs, order)
        part = rows[:, first : first + weights.shape[1]]
        result[:, start : start + _BLOCK] = (part[..., 0] @ weights.T)[..., None] if axis == 2 else weights @ part
    return result.view(*x.shape[:axis], outputs, *x.shape[axis + 1 :])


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
