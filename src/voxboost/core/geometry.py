"""Shapes and layouts of volumes, and the geometry of sliding windows."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from voxboost.core.arithmetic import ceil_div


def dense_strides(shape: Sequence[int], channels_first: bool) -> tuple[int, ...]:
    _, channels, depth, height, width = shape
    plane = height * width
    if channels_first:
        return channels * depth * plane, depth * plane, plane, width, 1
    return depth * plane * channels, 1, plane * channels, width * channels, channels


def viewed(x: torch.Tensor, rank: int) -> torch.Tensor:
    """An image's height is a volume's depth, which has the long tiles and the slabs. A line lies along the width."""
    while x.dim() != rank:
        x = x.unsqueeze(-2) if x.dim() < rank else x.squeeze(-2)
    return x


def is_dense(volume: Any, channels_first: bool) -> bool:
    return volume.is_contiguous() if channels_first else volume.is_contiguous(memory_format=torch.channels_last_3d)


def has_adjacent_channels(volume: Any) -> bool:
    """Whether a batched or unbatched volume keeps each voxel's channels side by side."""
    return bool(volume.stride()[-4] == 1 or volume.shape[-4] == 1)


def is_channels_last(volume: torch.Tensor) -> bool:
    """Whether a volume is channels-last and could not equally be called channels-first."""
    if volume.stride()[-4] != 1 or volume.is_contiguous() or volume.shape[-4] == 1:
        return False
    if volume.is_contiguous(memory_format=torch.channels_last_3d):
        return True
    spatial = [stride for stride, size in zip(volume.stride()[-3:], volume.shape[-3:], strict=True) if size > 1]
    return spatial == sorted(spatial, reverse=True)  # which a Fortran-ordered scan's are not


def memory_order(tensor: torch.Tensor) -> str | None:
    """ "first" or "last", by where its channels lie, gaps aside. None for any other order, as after a permutation."""
    strides = [stride for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]
    if 0 in strides:
        return None
    if strides == sorted(strides, reverse=True):
        return "first"
    if tensor.dim() == 5:
        strides = [tensor.stride(axis) for axis in (0, 2, 3, 4, 1) if tensor.shape[axis] > 1]
    return "last" if strides == sorted(strides, reverse=True) else None


class Axis(NamedTuple):
    """One spatial axis of a sliding window."""

    input: int
    output: int
    kernel: int
    stride: int
    padding: int  # before the first voxel; the output size implies the rest
    dilation: int

    def span(self, outputs: range, transposed: bool) -> range:
        """The inputs that these outputs read, padding included."""
        reach = (self.kernel - 1) * self.dilation
        if transposed:
            return range(
                ceil_div(outputs[0] + self.padding - reach, self.stride),
                (outputs[-1] + self.padding) // self.stride + 1,
            )
        return range(outputs[0] * self.stride - self.padding, outputs[-1] * self.stride - self.padding + reach + 1)

    def outputs_per_step(self, transposed: bool) -> int:
        """Of a convolution's tiles."""
        return self.dilation * (self.stride if transposed else 1)

    def reads(self, outputs: range, transposed: bool) -> range:
        """`span` without the padding, but never empty."""
        span = self.span(outputs, transposed)
        last = min(max(span.stop - 1, 0), self.input - 1)
        return range(min(max(span.start, 0), last), last + 1)

    def part(self, inputs: Sequence[int], outputs: range, transposed: bool) -> "Axis":
        """From a run of inputs to a run of outputs. Its padding is negative if they begin before the first window."""
        moved = outputs[0] - inputs[0] * self.stride if transposed else inputs[0] - outputs[0] * self.stride
        return self._replace(input=len(inputs), output=len(outputs), padding=self.padding + moved)


class Convolution(NamedTuple):
    batch: int
    groups: int
    inputs: int  # channels in each group
    outputs: int
    axes: tuple[Axis, ...]
    transposed: bool = False
    padding_mode: str = "zeros"

    @property
    def output_shape(self) -> tuple[int, ...]:
        return self.batch, self.groups * self.outputs, *(axis.output for axis in self.axes)

    @property
    def weight_shape(self) -> tuple[int, ...]:
        first, second = (self.inputs, self.outputs) if self.transposed else (self.outputs, self.inputs)
        return self.groups * first, second, *(axis.kernel for axis in self.axes)

    @property
    def products(self) -> int:
        """Of the direct method."""
        voxels = math.prod(axis.input if self.transposed else axis.output for axis in self.axes)
        return self.batch * voxels * math.prod(self.weight_shape)

    @property
    def is_depthwise(self) -> bool:
        return self.inputs == self.outputs == 1 and self.groups > 1

    @property
    def is_pointwise(self) -> bool:
        """Whether each voxel's outputs are one matrix times its own inputs."""
        is_same = all(axis[1:5] == (axis.input, 1, 1, 0) for axis in self.axes)
        return is_same and self.groups == 1 and not self.transposed

    @property
    def is_unpadded(self) -> bool:
        spans = ((axis.span(range(axis.output), False), axis.input) for axis in self.axes)
        return not self.transposed and all(span.start == 0 and span.stop <= size for span, size in spans)

    def padded(self, size: Sequence[int], before: Sequence[int], mode: str) -> "Convolution":
        """This one, which does not pad, as it applies to the volume of `size` that was padded to make its input."""
        parts = zip(self.axes, size, before, strict=True)
        return self._replace(axes=tuple(axis._replace(input=n, padding=p) for axis, n, p in parts), padding_mode=mode)

    def adjoint(self) -> "Convolution":
        """The convolution that takes this one's output gradient to its input gradient."""
        axes = tuple(axis._replace(input=axis.output, output=axis.input) for axis in self.axes)
        return Convolution(self.batch, self.groups, self.outputs, self.inputs, axes, not self.transposed)


class Windows(NamedTuple):
    """The windows of a pooling. Adaptive ones follow from the sizes alone."""

    axes: tuple[Axis, ...]
    adaptive: bool = False

    @property
    def input_size(self) -> list[int]:
        return [axis.input for axis in self.axes]

    @property
    def output_size(self) -> list[int]:
        return [axis.output for axis in self.axes]

    def along(self, index: int) -> list[Sequence[int]]:
        """For each output along one axis, the inputs in its window."""
        size, outputs, kernel, stride, padding, dilation = self.axes[index]
        if self.adaptive:
            return [range(i * size // outputs, ceil_div((i + 1) * size, outputs)) for i in range(outputs)]
        starts = range(-padding, outputs * stride - padding, stride)
        return [
            range(max(start, start % dilation), min(start + kernel * dilation - dilation + 1, size), dilation)
            for start in starts
        ]


def padded_position(position: int, size: int, mode: str) -> int | None:
    """The voxel that `position` reads along a padded axis, or None where it reads zero."""
    if 0 <= position < size:
        return position
    if mode == "replicate":
        return min(max(position, 0), size - 1)
    if mode == "circular":
        return position % size
    if mode == "reflect":
        mirrored = -position if position < 0 else 2 * (size - 1) - position
        return mirrored if 0 <= mirrored < size else None
    return None


class Samples(NamedTuple):
    """Linear interpolation along an axis: for each output, two inputs and the share of the second."""

    below: torch.Tensor  # int64, never decreasing
    above: torch.Tensor
    share: torch.Tensor  # float32

    @classmethod
    def between(cls, inputs: int, outputs: int, nearest: bool = False) -> "Samples":
        """The two grids cover the same length, and voxels are sampled at their centres."""
        positions = (inputs / outputs * (torch.arange(outputs, dtype=torch.float64) + 0.5) - 0.5).clamp(0, inputs - 1)
        return cls.at((positions + 0.5).floor() if nearest else positions)

    @classmethod
    def at(cls, positions: Any) -> "Samples":
        """Each output's, in a tensor or an array, counted in inputs."""
        positions = torch.as_tensor(positions)
        return cls(positions.floor().long(), positions.ceil().long(), positions.frac().float())

    def part(self, start: int, stop: int, first_input: int) -> "Samples":
        """For some of the outputs, when the inputs at hand begin at `first_input`."""
        return Samples(
            self.below[start:stop] - first_input, self.above[start:stop] - first_input, self.share[start:stop]
        )
