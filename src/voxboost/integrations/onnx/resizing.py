"""ONNX's Resize. Where it reads the same voxels as a mode of `F.interpolate`, that runs, since it has a kernel."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy
import torch
import torch.nn.functional as F
from torch import Tensor

_Positions = tuple[float, ...]  # for each output along an axis, where it lies in the input
_LINEAR = {3: "linear", 4: "bilinear", 5: "trilinear"}
_SAME_POSITION = 1e-5  # in voxels, beside float32's own rounding of a position
_ROUNDINGS: dict[str, Callable[[Any], Any]] = {
    "floor": numpy.floor,
    "ceil": numpy.ceil,
    "round_prefer_floor": lambda at: numpy.ceil(at - 0.5),
    "round_prefer_ceil": lambda at: numpy.floor(at + 0.5),
}


@functools.lru_cache(256)
def _positions(inputs: int, outputs: int, length: float, transform: str, rounding: str | None) -> _Positions:
    """`length` is the input's times the scale, which need not be whole.

    ONNX Runtime works in float32, and that decides which voxel is nearest where two are equally near.
    """
    real: Any = numpy.float32 if rounding else numpy.float64
    steps, scale = numpy.arange(outputs, dtype=real), real(length / inputs)
    centred = (steps + 0.5) / scale - 0.5
    known = {
        "half_pixel": centred,
        "half_pixel_symmetric": centred + inputs / 2 * (1 - outputs / length),
        "pytorch_half_pixel": centred * (outputs > 1),
        "align_corners": steps * (inputs - 1) / (outputs - 1 or 1),
        "asymmetric": steps / scale,
        "tf_half_pixel_for_nn": (steps + 0.5) / scale,
    }
    if transform not in known or rounding not in (None, *_ROUNDINGS):
        raise ValueError(f"resizing by {transform if transform not in known else rounding} is not supported")
    positions = _ROUNDINGS[rounding](known[transform]) if rounding else known[transform]
    return tuple(positions.clip(0, inputs - 1).tolist())


@functools.lru_cache(256)
def _is_torchs(inputs: int, positions: _Positions, mode: str, align_corners: bool | None) -> bool:
    """Interpolating the positions themselves shows which torch reads."""
    ramp = torch.arange(inputs, dtype=torch.float32, device="cpu")[None, None]
    own = F.interpolate(ramp, len(positions), mode=mode, align_corners=align_corners).flatten().tolist()
    return bool(numpy.allclose(own, positions, rtol=1e-6, atol=_SAME_POSITION))


def _along(x: Tensor, axis: int, positions: _Positions) -> Tensor:
    at = torch.tensor(positions, dtype=torch.float64, device="cpu")
    below = x.index_select(axis, at.floor().long().to(x.device))
    if not any(position % 1 for position in positions):
        return below
    share = at.frac().to(x.device, x.dtype).view(-1, *[1] * (x.dim() - axis - 1))
    return below + (x.index_select(axis, at.ceil().long().to(x.device)) - below) * share


def resize(
    x: Tensor,
    roi: Any = None,
    scales: Any = None,
    sizes: Any = None,
    *,
    antialias: int = 0,
    axes: Sequence[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Tensor:
    """The attributes that it ignores concern only the modes that it refuses."""
    if mode not in ("nearest", "linear") or antialias or keep_aspect_ratio_policy != "stretch":
        raise ValueError("only nearest and linear resizing are supported, with no antialiasing or fixed aspect ratio")
    has_sizes, lengths = sizes is not None and len(sizes) > 0, list(map(float, x.shape))
    for axis, given in zip(
        axes or range(x.dim()), torch.as_tensor(sizes if has_sizes else scales).tolist(), strict=True
    ):
        lengths[axis] = given if has_sizes else given * x.shape[axis]
    outputs = [math.floor(numpy.float32(length)) for length in lengths]
    rounding = nearest_mode if mode == "nearest" else None
    positions = [
        _positions(*sizes, coordinate_transformation_mode, rounding)
        for sizes in zip(x.shape, outputs, lengths, strict=True)
    ]
    changed = [axis for axis, size in enumerate(x.shape) if positions[axis] != tuple(range(size))]
    if x.dim() in _LINEAR and x.is_floating_point() and min(changed, default=0) >= 2:
        for own, corners in (("nearest", None), ("nearest-exact", None), ("linear", False), ("linear", True)):
            if all(_is_torchs(x.shape[axis], positions[axis], own, corners) for axis in range(2, x.dim())):
                return F.interpolate(x, outputs[2:], None, _LINEAR[x.dim()] if own == "linear" else own, corners)
    for axis in changed:
        x = _along(x, axis, positions[axis])
    return x


def upsample(x: Tensor, scales: Any, *, mode: str = "nearest") -> Tensor:
    """Resize before opset 11, and Upsample before that."""
    if mode == "nearest" and float(torch.as_tensor(scales).min()) < 1:
        raise ValueError("shrinking is not defined before opset 11")
    return resize(x, None, scales, coordinate_transformation_mode="asymmetric", mode=mode, nearest_mode="floor")
