"""Resizes a scan with splines, as scikit-image's `resize` does with `mode="edge"` and no smoothing."""

from collections.abc import Sequence

import torch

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
