"""Finds out whether a convolution's result has exact zeros, because some window holds nothing but zeros.

Winograd's method would fill those with the rounding errors of their neighbours. A mask, a root, a division or the
gradient of a ReLU would then differ by far more than rounding, even in code that runs after the model has returned.
"""

import functools
import math
from array import array
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from voxboost.core.arithmetic import ceil_div
from voxboost.core.fusion import Epilogue, Source
from voxboost.core.geometry import Axis, Convolution
from voxboost.cpu import strided
from voxboost.cpu.activation import per_channel
from voxboost.jit.builder import Builder, unravel
from voxboost.jit.values import Pointer, Real, Table, Value
from voxboost.plan import draft
from voxboost.plan.buffers import Buffer
from voxboost.plan.kernel import Kernel


class _Lattice(NamedTuple):
    """Along one axis, voxels of which every window holds at least one."""

    size: int
    stride: int  # in memory
    step: int
    points: int  # the last is moved back to the axis's end
    neighbour: int  # how far a window's next voxel is, or 0 if a window may have only one

    @classmethod
    def of(cls, axis: Axis, stride: int, transposed: bool) -> "_Lattice":
        is_phased = transposed and axis.stride > 1
        taps = axis.kernel if not is_phased else max(axis.kernel // axis.stride, 1) if axis.dilation == 1 else 1
        step = taps if axis.dilation == 1 else 1
        return cls(axis.input, stride, step, ceil_div(axis.input - 1, step) + 1, axis.dilation if taps > 1 else 0)


@Kernel
def _search(
    k: Builder,
    spec: tuple[torch.dtype, bool],
    x: Pointer,
    affine: Pointer,
    floor: Real,
    lattices: Table,
    sample_stride: Value,
    channels: Value,
    group_channels: Value,
    found: Table,
) -> None:
    """Looks for a point of the lattice that is zero in all of a group's channels, as is a neighbour along each axis."""
    dtype, has_affine = spec
    fields = len(_Lattice._fields)
    axes = [_Lattice(*(lattices[i * fields + j] for j in range(fields))) for i in range(3)]  # type: ignore[arg-type]

    def is_zero(voxel: Pointer, sample: Value, channel: Value, read: Callable[[Pointer], Value]) -> Value:
        number = read(voxel + channel)
        if has_affine:
            scales = affine + sample * 2 * channels + channel
            number = (number * read(scales) + read(scales + channels)).maximum(floor)
        return number.equals(0.0)

    def is_blank(voxel: Pointer, sample: Value, first: Value) -> Value:
        position, stop = k.variable(first), first + group_channels
        with k.when(group_channels >= k.lanes):  # after a ReLU, a branch on each channel would often be mispredicted
            position.value = (~is_zero(voxel, sample, first, Pointer.load)).any().choose(stop + 1, first)
        for channel in k.until(position, stop):
            position.value = is_zero(voxel, sample, channel, lambda cell: cell[0]).choose(channel + 1, stop + 1)
        return position.value.equals(stop)

    def examine(sample: Value, *points: Value) -> None:
        places = [(point * axis.step).minimum(axis.size - 1) for point, axis in zip(points, axes, strict=True)]
        offsets = (place * axis.stride for place, axis in zip(places, axes, strict=True))
        voxel = x.cast(dtype) + sum(offsets, sample * sample_stride)
        for first in k.range(0, channels, group_channels):
            with k.when(is_blank(voxel, sample, first)):
                blank_axes = k.integer(0)
                for place, axis in zip(places, axes, strict=True):
                    has_blank_side = k.variable(0)
                    for side in k.range(-1, 2, 2):
                        distance = side * axis.neighbour
                        is_inside = (place + distance >= 0) & (place + distance < axis.size)
                        with k.when(is_blank(voxel + is_inside.choose(distance, 0) * axis.stride, sample, first)):
                            has_blank_side.value = 1
                    blank_axes += has_blank_side.value
                with k.when(blank_axes.equals(len(axes))):
                    found[0] = 1

    for task in k.tasks():
        sample, depth = unravel(task, axes[0].points)
        with k.when(found[0].equals(0)):
            for height in k.range(axes[1].points):
                for width in k.range(axes[2].points):
                    examine(sample, depth, height, width)


def find_zeros(sources: Sequence[Source], geometry: Convolution, epilogue: Epilogue, found: Buffer) -> None:
    """Sets the flag. It never misses a window of zeros, and may take a slightly smaller blank for one."""
    tests: list[Callable[[Buffer], object]] = []
    if shift := per_channel(epilogue.shift, geometry.output_shape[1]):
        tests.append(functools.partial(strided.find, "zero", shift))
    if not _has_empty_window(geometry):
        tests += (functools.partial(_find_blank, source, geometry) for source in sources)
    tests = tests or [lambda flag: strided.copy(flag.view(1), strided.number(1, "q"))]
    flags = [*(strided.flag() for _ in tests[1:]), found]
    for test, before, own in zip(tests, [None, *flags], flags, strict=False):  # each runs if all before it held
        with draft.when(before):
            test(own)


def _has_empty_window(geometry: Convolution) -> bool:
    """One that lies wholly in the padding."""
    ends = [(axis, range(end, end + 1)) for axis in geometry.axes for end in (0, axis.output - 1)]
    spans = [(axis.span(output, geometry.transposed), axis.input) for axis, output in ends]
    return geometry.padding_mode == "zeros" and any(span.stop <= 0 or span.start >= size for span, size in spans)


def _find_blank(source: Source, geometry: Convolution, found: Buffer) -> None:
    x = source.volume
    pairs = zip(geometry.axes, x.strides[2:], strict=True)
    axes = [_Lattice.of(axis, stride, geometry.transposed) for axis, stride in pairs]
    _search(
        (x.dtype, source.is_pending),
        len(x) * axes[0].points,
        len(x) * math.prod(axis.points for axis in axes),
        x=x,
        affine=source.affine,
        floor=0.0 if source.activation.kind == "relu" else -math.inf,
        lattices=array("q", [number for axis in axes for number in axis]),
        sample_stride=x.strides[0],
        channels=x.shape[1],
        group_channels=x.shape[1] // geometry.groups,
        found=found,
    )
