"""ONNX's operators that rearrange a tensor. Their numbers are attributes in early opsets, and inputs later."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from voxboost.core.arithmetic import ceil_div

_PADDINGS = {"constant": "constant", "reflect": "reflect", "edge": "replicate", "wrap": "circular"}


def numbers(values: Any) -> list[Any]:
    """Of a tensor or an attribute, which may be absent."""
    return [] if values is None else values.flatten().tolist() if isinstance(values, Tensor) else list(values)


def reshaped(x: Tensor, shape: Any, allowzero: int = 0) -> list[int]:
    return [x.shape[axis] if size == 0 and not allowzero else size for axis, size in enumerate(numbers(shape))]


def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


def unsqueeze(x: Tensor, axes: Any) -> Tensor:
    axes = numbers(axes)
    for axis in sorted(axis % (x.dim() + len(axes)) for axis in axes):
        x = x.unsqueeze(axis)
    return x


def split(x: Tensor, split: Any = None, *, axis: int = 0, num_outputs: int) -> tuple[Tensor, ...]:
    even = max(ceil_div(x.shape[axis], num_outputs), 1)
    return x.split(numbers(split) or even, axis)


def slice_of(x: Tensor, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Tensor:
    starts = numbers(starts)
    ranges = zip(starts, numbers(ends), numbers(steps) or [1] * len(starts), strict=True)
    for axis, (start, end, step) in zip(numbers(axes) or range(len(starts)), ranges, strict=True):
        kept = range(x.shape[axis])[max(start, -x.shape[axis]) : end : step]
        if step < 0 and kept:
            x = x.index_select(axis, torch.tensor(kept, device=x.device))
        else:
            x = x[(*[slice(None)] * (axis % x.dim()), slice(kept.start, kept.stop, step) if kept else slice(0))]
    return x


def gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis %= x.dim()
    if not indices.dim():
        return x.select(axis, int(indices))
    taken = x.index_select(axis, _counted_from_the_start(indices.flatten(), x, axis))
    return taken.reshape(*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])


def gather_points(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    if batch_dims:
        raise ValueError("gathering with batch axes is not supported")
    return x[tuple(indices.to(x.device).unbind(-1))]


def scatter(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    if reduction != "none":
        raise ValueError(f"scattering by {reduction} is not supported")
    return x.index_put(tuple(indices.to(x.device).unbind(-1)), updates)


def _counted_from_the_start(indices: Tensor, x: Tensor, axis: int) -> Tensor:
    return torch.where(indices < 0, indices + x.shape[axis], indices).long().to(x.device)


def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return x.gather(axis, _counted_from_the_start(indices, x, axis))


def scatter_elements(x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none") -> Tensor:
    if reduction != "none":
        raise ValueError(f"scattering by {reduction} is not supported")
    return x.scatter(axis, _counted_from_the_start(indices, x, axis), updates)


def pad(x: Tensor, pads: Any, value: Any = None, axes: Any = None, *, mode: str = "constant") -> Tensor:
    pads, pairs = numbers(pads), [(0, 0)] * x.dim()
    for axis, pair in zip(
        numbers(axes) or range(x.dim()), zip(pads, pads[len(pads) // 2 :], strict=False), strict=True
    ):
        pairs[axis] = pair
    if mode != "constant" and min(pads) < 0:  # ONNX crops first, and torch last
        x = F.pad(x, [min(amount, 0) for pair in reversed(pairs) for amount in pair])
        pairs = [(max(before, 0), max(after, 0)) for before, after in pairs]
    if mode == "constant":
        while len(pairs) > 3 and pairs[0] == (0, 0):
            del pairs[0]
        fill = numbers(torch.as_tensor(0 if value is None else value)) or [0]
        return F.pad(x, [amount for pair in reversed(pairs) for amount in pair], value=fill[0])
    if x.dim() > 2 and pairs[:2] == [(0, 0)] * 2 and x.is_floating_point():
        return F.pad(x, [amount for pair in reversed(pairs[2:]) for amount in pair], _PADDINGS[mode])
    for axis, pair in enumerate(pairs):
        positions = F.pad(torch.arange(x.shape[axis], dtype=torch.float64)[None], pair, _PADDINGS[mode])
        x = x.index_select(axis, positions[0].long().to(x.device))
    return x


def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    if mode != "CRD":
        x = x.unflatten(1, (blocksize**2, -1)).transpose(1, 2).flatten(1, 2)
    return F.pixel_shuffle(x, blocksize)


def expand(x: Tensor, shape: Tensor) -> Tensor:
    wanted: Sequence[int] = numbers(shape)
    sizes = [1] * (len(wanted) - x.dim()) + list(x.shape)
    wanted = [1] * (len(sizes) - len(wanted)) + list(wanted)
    return x.expand([own if size == 1 else size for own, size in zip(sizes, wanted, strict=True)])
