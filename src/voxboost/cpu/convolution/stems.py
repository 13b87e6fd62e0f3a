"""A large kernel over one channel, as a small kernel over eight, which Winograd's method can then shorten.

Along each axis the taps fall into two groups: the phases of a stride of 2, or else the two halves.
"""

from voxboost.core.geometry import Axis, Convolution
from voxboost.cpu import strided
from voxboost.cpu.convolution import costs
from voxboost.plan import buffers
from voxboost.plan.buffers import Buffer

_TAPS = 4  # in a group
_LEAST_OUTPUTS = 32


def suits(geometry: Convolution) -> bool:
    is_large = all(6 <= axis.kernel <= 2 * _TAPS and axis.stride <= 2 and axis.dilation == 1 for axis in geometry.axes)
    is_plain = not geometry.transposed and geometry.padding_mode == "zeros" and geometry.groups == geometry.inputs == 1
    return is_large and is_plain and geometry.outputs >= _LEAST_OUTPUTS and costs.is_ordinary(geometry)


def folded(geometry: Convolution) -> Convolution:
    axes = tuple(Axis(axis.output + _TAPS - 1, axis.output, _TAPS, 1, 0, 1) for axis in geometry.axes)
    return geometry._replace(inputs=8, axes=axes)


def _grouped(padded: Buffer, lengths: list[int], geometry: Convolution) -> Buffer:
    """A view of [·, 1, D, H, W] as [·, 2, 2, 2, *lengths]."""
    pairs = list(zip(geometry.axes, padded.strides[2:], strict=True))
    between = [step * (1 if axis.stride == 2 else _TAPS) for axis, step in pairs]
    along = [step * axis.stride for axis, step in pairs]
    return padded.as_strided((len(padded), 2, 2, 2, *lengths), (padded.strides[0], *between, *along))


def _by_groups(x: Buffer) -> Buffer:
    """A view of [·, 8, D, H, W] as [·, 2, 2, 2, D, H, W]."""
    first, step, *rest = x.strides
    return x.as_strided((len(x), 2, 2, 2, *x.shape[2:]), (first, 4 * step, 2 * step, step, *rest))


def folded_input(x: Buffer, geometry: Convolution) -> Buffer:
    sizes = [(axis.output - 1) * axis.stride + 2 * _TAPS for axis in geometry.axes]
    padded, everything = strided.zeros((len(x), 1, *sizes)), (slice(None),) * 2
    inside = padded[(*everything, *(slice(axis.padding, axis.padding + axis.input) for axis in geometry.axes))]
    strided.copy(inside, x[tuple(map(slice, inside.shape))])
    lengths = [axis.input for axis in folded(geometry).axes]
    result = buffers.volume((len(x), 8, *lengths), x.dtype)
    strided.copy(_by_groups(result), _grouped(padded, lengths, geometry))
    return result


def folded_weight(weight: Buffer, geometry: Convolution) -> Buffer:
    padded = strided.padded(weight, (len(weight), 1, *[2 * _TAPS] * 3))
    return strided.contiguous(_grouped(padded, [_TAPS] * 3, geometry)).view(len(weight), 8, *[_TAPS] * 3)


def unfold_weight(weight: Buffer, geometry: Convolution, result: Buffer) -> None:
    padded = buffers.empty((len(weight), 1, *[2 * _TAPS] * 3), weight.dtype)
    strided.copy(_grouped(padded, [_TAPS] * 3, geometry), _by_groups(weight))
    strided.copy(result, padded[tuple(map(slice, result.shape))])
