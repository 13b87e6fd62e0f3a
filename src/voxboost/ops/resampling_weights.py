"""The weights with which each way of resampling sums its inputs along an axis."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F

from voxboost.core import devices
from voxboost.core.geometry import Axis, Windows
from voxboost.cpu.resampling import Weights


def by_axis(method: str, where: Windows, flag: bool, factors: Sequence[float]) -> list[Weights]:
    """For "average", `flag` counts padding and the one factor overrides the divisor.

    For interpolation, `flag` aligns corners and the factors are the scales. A factor of 0 is absent.
    """
    if method in ("average", "area"):
        return [_average(where, index, flag, factors[0] if factors else 0) for index in range(3)]
    pairs = zip(where.axes, factors, strict=True)
    return [_linear(*pair, flag) if method == "trilinear" else _nearest(*pair, method) for pair in pairs]


def transposed(weights: Weights, inputs: int) -> Weights:
    columns: Weights = [[] for _ in range(inputs)]
    for output, row in enumerate(weights):
        for position, weight in row:
            columns[position].append((output, weight))
    return columns


def _average(where: Windows, index: int, count_padding: bool, override: float) -> Weights:
    axis, rows = where.axes[index], []
    for output, window in enumerate(where.along(index)):
        divisor: float = len(window)
        if override:
            divisor = override if index == 0 else 1
        elif count_padding:  # but not what hangs over the padding's end
            divisor = min(axis.kernel, axis.input + 2 * axis.padding - output * axis.stride)
        rows.append([(position, 1 / divisor) for position in window])
    return rows


def _nearest(axis: Axis, factor: float, mode: str) -> Weights:
    # Stock's choice between two neighbours hangs on its float32 rounding, so let it choose.
    positions = torch.arange(axis.input, dtype=torch.float32).view(1, 1, 1, 1, -1)
    size, scale = (None, (1.0, 1.0, float(factor))) if factor else ((1, 1, axis.output), None)
    with devices.without_autocast(positions.device):
        chosen = F.interpolate(positions, size, scale, mode)
    return [[(int(position), 1.0)] for position in chosen.flatten().tolist()]


def _linear(axis: Axis, factor: float, align_corners: bool) -> Weights:
    if axis.input == axis.output == 1:
        return [[(0, 1.0)]]
    if axis.input == axis.output:
        return [[(output, 1.0), (output, 0.0)] for output in range(axis.output)]
    rows = []
    for output in range(axis.output):
        if align_corners:
            position = output * (axis.input - 1) / max(axis.output - 1, 1)
        else:
            position = max((output + 0.5) * (1 / factor if factor else axis.input / axis.output) - 0.5, 0)
        below = min(int(position), axis.input - 1)
        fraction = min(position - below, 1)
        rows.append([(below, 1 - fraction), (min(below + 1, axis.input - 1), fraction)])
    return rows
