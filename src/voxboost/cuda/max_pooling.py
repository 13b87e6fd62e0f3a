"""Max pooling. Overlapping windows are pooled one axis at a time, so a window costs 3k loads and not k³.

Going from the width outwards keeps stock's choice: the first of equal values, and the last NaN.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from voxboost.core.geometry import Axis
from voxboost.cuda import launching
from voxboost.cuda.launching import TritonLaunch, Volume, coordinates

Pass = tuple[Axis, ...]
_MOST_OVERLAP = 4  # windows over each voxel, up to which one pass is the cheaper way


@triton.jit
def _pool(
    x, y, taps, earlier_indices, indices, total, D, H, W, OD, OH, OW,
    KD: tl.constexpr, KH: tl.constexpr, KW: tl.constexpr, SD, SH, SW, PD, PH, PW, DD, DH, DW,
    C: tl.constexpr, BLOCK_V: tl.constexpr, BLOCK_C: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    sample, d, h, w, channel, offsets, exists = coordinates(total, OD, OH, OW, C, BLOCK_V, BLOCK_C, INDEX)
    d, h, w = d * SD - PD, h * SH - PH, w * SW - PW
    best, chosen = tl.full((BLOCK_V, BLOCK_C), float("-inf"), tl.float32), tl.full((BLOCK_V, BLOCK_C), -1, tl.int32)
    for tap in range(KD * KH * KW):
        i, j, k = d + tap // (KH * KW) * DD, h + tap // KW % KH * DH, w + tap % KW * DW
        inside = exists & ((i >= 0) & (i < D) & (j >= 0) & (j < H) & (k >= 0) & (k < W))
        value = tl.load(x + (((sample * D + i) * H + j) * W + k) * C + channel, inside, 0.0).to(tl.float32)
        wins = inside & ((value > best) | (value != value) | (chosen < 0))
        best, chosen = tl.where(wins, value, best), tl.where(wins, tap, chosen)
    tl.store(y + offsets, best, exists)
    if taps is not None:
        tl.store(taps + offsets, chosen, exists)
    if indices is not None:
        found = tl.maximum(chosen, 0)
        index = ((d + found // (KH * KW) * DD) * H + h + found // KW % KH * DH) * W + w + found % KW * DW
        if earlier_indices is not None:
            index = tl.load(earlier_indices + (sample * D * H * W + index) * C + channel, exists & (chosen >= 0), -1)
        tl.store(indices + offsets, tl.where(chosen < 0, -1, index), exists)


@triton.jit
def _covering(position, back, outputs, kernel, stride, padding, dilation):
    """The window that starts `back` before the last to start by `position`, its tap there, and whether both exist."""
    output = (position + padding) // stride - back
    reach = position + padding - output * stride
    return (
        output,
        reach // dilation,
        (output >= 0) & (output < outputs) & (reach % dilation == 0) & (reach < kernel * dilation),
    )


@triton.jit
def _unpool(
    gradient, taps, result, total, D, H, W, OD, OH, OW,
    KD: tl.constexpr, KH: tl.constexpr, KW: tl.constexpr, SD: tl.constexpr, SH: tl.constexpr, SW: tl.constexpr,
    PD, PH, PW, DD: tl.constexpr, DH: tl.constexpr, DW: tl.constexpr,
    ND: tl.constexpr, NH: tl.constexpr, NW: tl.constexpr,
    C: tl.constexpr, BLOCK_V: tl.constexpr, BLOCK_C: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """Each input gathers from the ND × NH × NW windows that may have chosen it. It divides only by constants."""
    sample, d, h, w, channel, offsets, exists = coordinates(total, D, H, W, C, BLOCK_V, BLOCK_C, INDEX)
    gathered = tl.zeros((BLOCK_V, BLOCK_C), tl.float32)
    for window in range(ND * NH * NW):
        i, tap_d, in_depth = _covering(d, window // (NH * NW), OD, KD, SD, PD, DD)
        j, tap_h, in_height = _covering(h, window // NW % NH, OH, KH, SH, PH, DH)
        k, tap_w, in_width = _covering(w, window % NW, OW, KW, SW, PW, DW)
        inside = exists & (in_depth & in_height & in_width)
        source = (((sample * OD + i) * OH + j) * OW + k) * C + channel
        is_chosen = tl.load(taps + source, inside, -1) == (tap_d * KH + tap_h) * KW + tap_w
        gathered += tl.where(is_chosen, tl.load(gradient + source, inside, 0.0).to(tl.float32), 0.0)
    tl.store(result + offsets, gathered, exists)


def _windows_over_a_voxel(axis: Axis) -> int:
    return triton.cdiv((axis.kernel - 1) * axis.dilation + 1, axis.stride)


def _passes(axes: Sequence[Axis]) -> list[Pass]:
    if math.prod(axis.kernel / axis.stride for axis in axes) <= _MOST_OVERLAP:
        return [tuple(axes)]

    def idle(size: int) -> Axis:
        return Axis(size, size, 1, 1, 0, 1)

    return [
        (*(idle(each.input) for each in axes[:at]), axes[at], *(idle(each.output) for each in axes[at + 1 :]))
        for at in (2, 1, 0)
        if axes[at] != idle(axes[at].input)
    ]


def _geometry(axes: Pass, channels: int) -> dict[str, Any]:
    prefixes = ("", "O", "K", "S", "P", "D")  # in the order of an axis's fields
    named = {
        prefix + name: value
        for name, axis in zip("DHW", axes, strict=True)
        for prefix, value in zip(prefixes, axis, strict=True)
    }
    return {**named, **launching.tile(channels)}


class _Step:
    """One pass, in both directions."""

    def __init__(self, batch: int, channels: int, axes: Pass) -> None:
        self.input = Volume.of((batch, channels, *(axis.input for axis in axes)))
        self.output = Volume.of((batch, channels, *(axis.output for axis in axes)))
        elements, geometry = max(self.input.elements, self.output.elements), _geometry(axes, channels)
        inputs, outputs = self.input.voxels, self.output.voxels
        counts = dict(zip(("ND", "NH", "NW"), map(_windows_over_a_voxel, axes), strict=True))
        self.pool = TritonLaunch(_pool, launching.grid_over(outputs, channels), elements, total=outputs, **geometry)
        self.unpool = TritonLaunch(
            _unpool, launching.grid_over(inputs, channels), elements, total=inputs, **counts, **geometry
        )


class Launches:
    def __init__(self, batch: int, channels: int, axes: Pass) -> None:
        self._steps = [_Step(batch, channels, each) for each in _passes(axes)]

    def pool(
        self, x: torch.Tensor, with_taps: bool, with_indices: bool
    ) -> tuple[torch.Tensor, torch.Tensor | None, list[Any]]:
        """The values, the indices, and for each pass the taps that `unpool` needs."""
        indices: torch.Tensor | None = None
        all_taps = []
        for step in self._steps:
            y, earlier = step.output.beside(x, x.dtype), indices
            taps = step.output.beside(x, torch.int16) if with_taps else None
            if with_indices:
                indices = step.output.beside(x, torch.int64 if step is self._steps[-1] else torch.int32)
            step.pool(x, y, taps, earlier, indices)
            all_taps.append(taps)
            x = y
        return x, indices, all_taps

    def unpool(self, gradient: torch.Tensor, all_taps: Sequence[torch.Tensor]) -> torch.Tensor:
        dtype = gradient.dtype
        for step, taps in zip(reversed(self._steps), reversed(all_taps), strict=True):
            result = step.input.beside(gradient, dtype if step is self._steps[0] else torch.float32)
            step.unpool(gradient, taps, result)
            gradient = result
        return gradient


plan = functools.lru_cache(launching.PLANS)(Launches)
