"""A large kernel over one channel, as a small kernel over eight, which Winograd's method can then shorten.

Along each axis the taps fall into two groups: the phases of a stride of 2, or else the two halves.
"""

import torch
import torch.nn.functional as F

from voxboost.core.geometry import Axis, Convolution
from voxboost.cpu import layout
from voxboost.cpu.convolution import costs

_TAPS = 4  # in a group
_LEAST_OUTPUTS = 32


def suits(geometry: Convolution) -> bool:
    is_large = all(6 <= axis.kernel <= 2 * _TAPS and axis.stride <= 2 and axis.dilation == 1 for axis in geometry.axes)
    is_plain = not geometry.transposed and geometry.padding_mode == "zeros" and geometry.groups == geometry.inputs == 1
    return is_large and is_plain and geometry.outputs >= _LEAST_OUTPUTS and costs.is_ordinary(geometry)


def folded(geometry: Convolution) -> Convolution:
    axes = tuple(Axis(axis.output + _TAPS - 1, axis.output, _TAPS, 1, 0, 1) for axis in geometry.axes)
    return geometry._replace(inputs=8, axes=axes)


def _grouped(padded: torch.Tensor, lengths: list[int], geometry: Convolution) -> torch.Tensor:
    """A view of [·, 1, D, H, W] as [·, 2, 2, 2, *lengths]."""
    pairs = list(zip(geometry.axes, padded.stride()[2:], strict=True))
    between = [step * (1 if axis.stride == 2 else _TAPS) for axis, step in pairs]
    along = [step * axis.stride for axis, step in pairs]
    return padded.as_strided((len(padded), 2, 2, 2, *lengths), (padded.stride(0), *between, *along))


def folded_input(x: torch.Tensor, geometry: Convolution) -> torch.Tensor:
    amounts = []
    for axis in reversed(geometry.axes):
        amounts += [axis.padding, (axis.output - 1) * axis.stride + 2 * _TAPS - axis.padding - axis.input]
    lengths = [axis.input for axis in folded(geometry).axes]
    result = layout.empty((len(x), 8, *lengths), x.dtype)
    groups = _grouped(F.pad(x.detach(), amounts), lengths, geometry)
    result.unflatten(1, (2, 2, 2)).copy_(groups)
    return result


def folded_weight(weight: torch.Tensor, geometry: Convolution) -> torch.Tensor:
    amounts = [amount for axis in reversed(geometry.axes) for amount in (0, 2 * _TAPS - axis.kernel)]
    return _grouped(F.pad(weight.detach(), amounts), [_TAPS] * 3, geometry).flatten(1, 3).contiguous()


def unfolded_weight(weight: torch.Tensor, geometry: Convolution) -> torch.Tensor:
    padded = weight.new_empty(len(weight), 1, *[2 * _TAPS] * 3)
    _grouped(padded, [_TAPS] * 3, geometry).copy_(weight.unflatten(1, (2, 2, 2)))
    depth, height, width = (axis.kernel for axis in geometry.axes)
    return padded[..., :depth, :height, :width].contiguous()
