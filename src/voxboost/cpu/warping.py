"""Trilinear sampling of a volume at given points, and its gradients. Vectors run along the points."""

import itertools
import math
from array import array
from collections.abc import Iterator
from typing import NamedTuple

import torch

from voxboost.core.arithmetic import ceil_div
from voxboost.jit.builder import Builder, unravel
from voxboost.jit.values import Pointer, Table, Value
from voxboost.plan import allocation
from voxboost.plan.kernel import Kernel

_TASK_POINTS = 4096
_CORNERS = list(itertools.product((0, 1), repeat=3))


class Spec(NamedTuple):
    clamps: bool  # to the border, or else the outside is zero
    aligns_corners: bool


class _Axis:
    """Where a vector of points lies along one axis."""

    def __init__(self, k: Builder, spec: Spec, coordinate: Value, size: Value, stride: Value) -> None:
        length = k.vector(size.to("float"))
        if spec.aligns_corners:
            position, self.slope = (coordinate + 1) * 0.5 * (length - 1), (length - 1) * 0.5
        else:
            position, self.slope = ((coordinate + 1) * length - 1) * 0.5, length * 0.5
        if spec.clamps:
            self.slope = ((position > 0) & (position < length - 1)).choose(self.slope, 0.0)
        low, high = (0.0, length - 1) if spec.clamps else (-2.0, length + 1)
        position = (position > low).choose(position, low).minimum(high)  # NaN too becomes a safe index
        below = position.to("i32")
        below = below + (position < below.to("float")).to("i32")
        share = position - below.to("float")
        self.weights = 1 - share, share
        self.offsets = [(below + side) * stride.to("i32") for side in (0, 1)]
        self.is_inside = [(below + side >= 0) & (below + side < size.to("i32")) for side in (0, 1)]


class _Points:
    """A vector of them. `sizes` is the volume's five sizes and then its five strides."""

    def __init__(self, k: Builder, spec: Spec, grid: Pointer, lanes: Value, sizes: Table) -> None:
        self.numbers = k.constants(range(k.lanes), torch.int32).load()
        self.exists = self.numbers < lanes.to("i32")
        self.coordinates = [(grid + (2 - axis)).gather(self.numbers * 3, self.exists) for axis in range(3)]
        self.axes = [_Axis(k, spec, self.coordinates[i], sizes[2 + i], sizes[7 + i]) for i in range(3)]

    def corners(self) -> Iterator[tuple[tuple[int, ...], Value, Value, list[Value]]]:
        """Each one's sides, offsets, which of those are inside, and its weight along each axis."""
        for sides in _CORNERS:
            d, h, w = (axis.offsets[side] for axis, side in zip(self.axes, sides, strict=True))
            a, b, c = (axis.is_inside[side] for axis, side in zip(self.axes, sides, strict=True))
            weights = [axis.weights[side] for axis, side in zip(self.axes, sides, strict=True)]
            yield sides, d + h + w, a & b & c & self.exists, weights


def _vectors(k: Builder, points: Value) -> Iterator[tuple[Value, Value, Value]]:
    """The sample, the first point and the count of points of each vector in a task."""
    for task in k.tasks():
        sample, part = unravel(task, (points + _TASK_POINTS - 1) // _TASK_POINTS)
        for first in k.range(part * _TASK_POINTS, ((part + 1) * _TASK_POINTS).minimum(points), k.lanes):
            yield sample, first, (points - first).minimum(k.lanes)


@Kernel
def _sample(
    k: Builder, spec: Spec, x: Pointer, grid: Pointer, y: Pointer, sizes: Table, points: Value, not_finite: Table
) -> None:
    for sample, first, lanes in _vectors(k, points):
        at = _Points(k, spec, grid + (sample * points + first) * 3, lanes, sizes)
        with k.when((sum(at.coordinates[1:], at.coordinates[0]) * 0.0).either_nan(0.0).any()):
            not_finite[0] = 1
        corners = [(offsets, inside, d * h * w) for _, offsets, inside, (d, h, w) in at.corners()]
        for channel in k.range(sizes[1]):
            volume = x + sample * sizes[5] + channel * sizes[6]
            total, *terms = (volume.gather(offsets, inside) * weight for offsets, inside, weight in corners)
            target, result = y + (sample * sizes[1] + channel) * points + first, sum(terms, total)
            with k.when(lanes.equals(k.lanes)):
                target.store(result)
            with k.when(lanes < k.lanes):
                target.scatter(result, at.numbers, at.exists)


@Kernel
def _grid_gradient(
    k: Builder, spec: Spec, x: Pointer, grid: Pointer, gradient: Pointer, result: Pointer, sizes: Table, points: Value
) -> None:
    for sample, first, lanes in _vectors(k, points):
        start = (sample * points + first) * 3
        at, totals = _Points(k, spec, grid + start, lanes, sizes), [k.variable(k.vector(0.0)) for _ in range(3)]
        corners = list(at.corners())
        for channel in k.range(sizes[1]):
            volume = x + sample * sizes[5] + channel * sizes[6]
            outer = (gradient + (sample * sizes[1] + channel) * points + first).gather(at.numbers, at.exists)
            for sides, offsets, inside, weights in corners:
                product = inside.choose(volume.gather(offsets, inside) * outer, 0.0)
                for axis, total in enumerate(totals):
                    term = product * weights[axis - 1] * weights[axis - 2]
                    total.value += term if sides[axis] else -term
        for axis, total in enumerate(totals):
            (result + start + (2 - axis)).scatter(total.value * at.axes[axis].slope, at.numbers * 3, at.exists)


@Kernel
def _volume_gradient(
    k: Builder, spec: Spec, grid: Pointer, gradient: Pointer, result: Pointer, sizes: Table, points: Value
) -> None:
    """A task has one channel of one sample to itself, so the order of its sums is fixed."""
    terms, places = k.scratch(), (k.scratch() + len(_CORNERS) * k.lanes).cast(torch.int32)
    for task in k.tasks():
        sample, volume = task // sizes[1], result + task * sizes[6]
        for first in k.range(0, points, k.lanes):
            at = _Points(k, spec, grid + (sample * points + first) * 3, (points - first).minimum(k.lanes), sizes)
            outer = (gradient + task * points + first).gather(at.numbers, at.exists)
            for i, (_, offsets, inside, (d, h, w)) in enumerate(at.corners()):
                (terms + i * k.lanes).store(inside.choose(outer * d * h * w, 0.0))
                (places + i * k.lanes).store(inside.choose(offsets, 0))
            for cell in k.range(0, len(_CORNERS) * k.lanes, 4):
                for i in range(4):
                    target = volume + places[cell + i].to("i64")
                    target[0] = target[0] + terms[cell + i]


def _arguments(x: torch.Tensor, grid: torch.Tensor) -> dict[str, object]:
    return {"grid": grid, "sizes": array("q", [*x.shape, *x.stride()]), "points": math.prod(grid.shape[1:4])}


def _tasks(grid: torch.Tensor) -> int:
    return len(grid) * ceil_div(math.prod(grid.shape[1:4]), _TASK_POINTS)


def sample(x: torch.Tensor, grid: torch.Tensor, spec: Spec) -> torch.Tensor | None:
    """None if a coordinate is not finite. The grid, here and below, is contiguous, as is any gradient."""
    y, not_finite = allocation.volume((*x.shape[:2], *grid.shape[1:4]), x.dtype, channels_first=True), array("q", [0])
    _sample(spec, _tasks(grid), 8 * y.numel(), x=x, y=y, not_finite=not_finite, **_arguments(x, grid))
    return None if not_finite[0] else y


def grid_gradient(x: torch.Tensor, grid: torch.Tensor, gradient: torch.Tensor, spec: Spec) -> torch.Tensor:
    result = allocation.allocate(grid.shape, grid.stride(), grid.dtype)
    work = 8 * gradient.numel()
    _grid_gradient(spec, _tasks(grid), work, x=x, gradient=gradient, result=result, **_arguments(x, grid))
    return result


def volume_gradient(x: torch.Tensor, grid: torch.Tensor, gradient: torch.Tensor, spec: Spec) -> torch.Tensor:
    result, scratch = allocation.volume(x.shape, x.dtype, channels_first=True).zero_(), 2 * len(_CORNERS) * 16
    tasks, work = math.prod(x.shape[:2]), 8 * gradient.numel()
    _volume_gradient(spec, tasks, work, scratch, gradient=gradient, result=result, **_arguments(result, grid))
    return result
