"""Resamples logits and picks each voxel's label, without storing the resampled logits."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from voxboost.core.arithmetic import ceil_div, round_up
from voxboost.core.geometry import Samples
from voxboost.cpu.microkernel import LINE_FLOATS
from voxboost.jit.builder import Builder, unravel
from voxboost.jit.values import Pointer, Table, Value
from voxboost.plan import allocation
from voxboost.plan.kernel import Kernel

_TASK_ROWS = 16
_VOXELS = 4  # compared side by side, since each comparison waits for the one before


class _Spec(NamedTuple):
    classes: int
    regions: bool


def _mix(first: Value, second: Value, share: Value) -> Value:
    return (second - first) * share + first


@Kernel
def _label(
    k: Builder, spec: _Spec, logits: Pointer, labels: Pointer, sizes: Table, below: Table, above: Table, shares: Pointer
) -> None:
    """For each output row: mixes four input rows into a line, then mixes and compares that line's voxels."""
    height, width, *outputs = (sizes[i] for i in range(5))
    line, pitch = k.scratch(), round_up(spec.classes, k.lanes)
    numbers = k.constants(range(pitch), torch.int32)

    def fill_line(d: Value, h: Value) -> None:
        row = outputs[0] + h
        rows = [
            logits + (i[d] * height + j[row]) * width * spec.classes for i in (below, above) for j in (below, above)
        ]
        along_depth, along_height = k.vector(shares[d]), k.vector(shares[row])
        for w in k.range(width):
            for channel, lanes in k.vectors(spec.classes):
                a, b, c, e = ((start + w * spec.classes + channel).load(lanes) for start in rows)
                mixed = _mix(_mix(a, b, along_height), _mix(c, e, along_height), along_depth)
                if lanes < k.lanes:  # spare lanes must lose, but -∞ would mix to NaN
                    mixed = (numbers.load() < lanes).choose(mixed, -3e38)
                (line + w * pitch + channel).store(mixed)

    def label_voxels(first: Value, count: int, target: Pointer) -> None:
        columns = [outputs[0] + outputs[1] + first + i for i in range(count)]
        ends = [(line + below[at] * pitch, line + above[at] * pitch, k.vector(shares[at])) for at in columns]
        best = [k.variable(k.vector(-math.inf)) for _ in ends]
        chosen = [k.variable(k.vector(-1, "i32")) for _ in ends]
        for channel in k.range(0, pitch, k.lanes):
            number = (numbers + channel).load()
            for (left, right, share), top, label in zip(ends, best, chosen, strict=True):
                value = _mix((left + channel).load(), (right + channel).load(), share)
                label.value = (value > (0.0 if spec.regions else top.value)).choose(number, label.value)
                top.value = top.value.maximum(value)
        for i, (top, label) in enumerate(zip(best, chosen, strict=True)):
            if spec.regions:
                target[i] = label.value.total(Value.maximum) + 1
            else:
                is_top = top.value.equals(top.value.total(Value.maximum))
                target[i] = is_top.choose(label.value, pitch).total(Value.minimum)

    for task in k.tasks():
        d, part = unravel(task, (outputs[1] + _TASK_ROWS - 1) // _TASK_ROWS)
        for h in k.range(part * _TASK_ROWS, ((part + 1) * _TASK_ROWS).minimum(outputs[1])):
            fill_line(d, h)
            for w, count in k.pieces(outputs[2], _VOXELS):
                label_voxels(w, count, labels.cast(torch.int32) + (d * outputs[1] + h) * outputs[2] + w)


def label(logits: torch.Tensor, samples: Sequence[Samples], regions: bool) -> torch.Tensor:
    """Of dense float32 [depth, height, width, classes]."""
    _, height, width, classes = logits.shape
    size = [len(axis.share) for axis in samples]
    labels = allocation.flat(math.prod(size), torch.int32).view(size)
    below, above, shares = (torch.cat(column) for column in zip(*samples, strict=True))
    _label(
        _Spec(classes, regions),
        size[0] * ceil_div(size[1], _TASK_ROWS),
        labels.numel() * classes,
        width * round_up(classes, LINE_FLOATS),
        logits=logits,
        labels=labels,
        sizes=torch.tensor([height, width, *size]),
        below=below,
        above=above,
        shares=shares,
    )
    return labels
