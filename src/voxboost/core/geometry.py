"""Shapes and layouts of volumes, and the geometry of a convolution."""

from collections.abc import Sequence
from typing import NamedTuple

import torch


def channels_last_strides(shape: Sequence[int]) -> tuple[int, ...]:
    _, channels, depth, height, width = shape
    return depth * height * width * channels, 1, height * width * channels, width * channels, channels


def channels_first_strides(shape: Sequence[int]) -> tuple[int, ...]:
    _, channels, depth, height, width = shape
    return channels * depth * height * width, depth * height * width, height * width, width, 1


def has_adjacent_channels(volume: torch.Tensor) -> bool:
    """Whether a batched or unbatched volume keeps each voxel's channels side by side."""
    return volume.stride(-4) == 1 or volume.shape[-4] == 1


def is_channels_last(volume: torch.Tensor) -> bool:
    """Whether a volume is channels-last and could not equally be called channels-first."""
    return volume.stride(-4) == 1 and volume.shape[-4] > 1 and not volume.is_contiguous()


class Axis(NamedTuple):
    """One spatial axis of a sliding window."""

    input: int
    output: int
    kernel: int
    stride: int
    padding: int  # before the first voxel; the output size implies the rest
    dilation: int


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
    def is_depthwise(self) -> bool:
        return self.inputs == self.outputs == 1 and self.groups > 1

    def adjoint(self) -> "Convolution":
        """The convolution that takes this one's output gradient to its input gradient."""
        axes = tuple(axis._replace(input=axis.output, output=axis.input) for axis in self.axes)
        return Convolution(self.batch, self.groups, self.outputs, self.inputs, axes, not self.transposed)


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
