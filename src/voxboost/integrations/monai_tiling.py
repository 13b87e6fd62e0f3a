"""Where MONAI puts its windows and how it weighs them, with a check that the installed version still does so."""

import functools
import inspect
import itertools
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import monai.data.utils
import monai.utils
import torch
import torch.nn.functional as F

from voxboost.core.messages import cause
from voxboost.windows.tiling import Tiling, centred

ARGUMENTS = (  # of `sliding_window_inference`, that we read
    *("inputs", "roi_size", "sw_batch_size", "predictor", "overlap", "mode", "sigma_scale", "padding_mode", "cval"),
    *("sw_device", "device", "progress", "roi_weight_map"),
)


def tiling_of(call: Any, size: Sequence[int]) -> Tiling:
    """`call` has the arguments of `sliding_window_inference`."""
    patch = monai.utils.fall_back_tuple(call.roi_size, size)
    overlaps = monai.utils.ensure_tuple_rep(call.overlap, 3)
    steps = [max(int(side * (1 - share)), 1) for side, share in zip(patch, overlaps, strict=True)]
    starts = [
        [window.start for (window,) in monai.data.utils.dense_patch_slices([length], [side], [step])]
        if length > side
        else [centred(length, side)]
        for length, side, step in zip(size, patch, steps, strict=True)
    ]
    weights = call.roi_weight_map
    weights = (
        monai.data.utils.compute_importance_map(patch, call.mode, call.sigma_scale) if weights is None else weights
    )
    return Tiling([list(map(int, each)) for each in starts], weights.reshape(patch).float(), call.cval)


def like_inputs(logits: torch.Tensor, inputs: torch.Tensor, device: torch.device) -> Any:
    """With a `MetaTensor`'s metadata."""
    return monai.utils.convert_to_dst_type(logits, inputs, device=device)[0]


@functools.cache
def mismatch(slide: Callable[..., Any]) -> str | None:
    """Why we cannot stand in for this `sliding_window_inference`, if we cannot. It is tried on a tiny volume."""
    try:
        if missing := [name for name in ARGUMENTS if name not in inspect.signature(slide).parameters]:
            return f"its sliding_window_inference has no argument {missing[0]}"
        weights = torch.arange(1, 81, dtype=torch.float32, device="cpu").view(4, 5, 4)
        for mode, weight_map in [("gaussian", None), ("constant", None), ("gaussian", weights)]:
            if not _agrees(slide, mode, weight_map):
                return "its sliding_window_inference blends in a way that voxboost does not know"
    except Exception as error:  # any of its names may be gone, or take other arguments
        return cause(error)
    return None


def _agrees(slide: Callable[..., Any], mode: str, weight_map: torch.Tensor | None) -> bool:
    # One axis is shorter than the window by an odd number, and the others end in a window that is moved back.
    x = torch.arange(1 * 9 * 7, dtype=torch.float32, device="cpu").cos().view(1, 1, 1, 9, 7)
    call = SimpleNamespace(roi_size=(4, 5, 4), overlap=0.3, mode=mode, sigma_scale=0.3, cval=2.0)
    call.roi_weight_map = weight_map
    expected = slide(inputs=x, sw_batch_size=1, predictor=_running_sums, **vars(call))
    found = like_inputs(_blend(x, tiling_of(call, x.shape[2:])), x, x.device)
    return found.shape == expected.shape and torch.allclose(found, expected, rtol=1e-4, atol=1e-4)


def _running_sums(window: torch.Tensor) -> torch.Tensor:
    """Each voxel's value depends on where the window lies, and on its padding."""
    return window.cumsum(2).cumsum(3).cumsum(4)


def _blend(x: torch.Tensor, tiling: Tiling) -> torch.Tensor:
    """What a tiling means, in the plainest terms."""
    margin, patch = max(tiling.weights.shape), tiling.weights.shape
    padded = F.pad(x, [margin] * 6, value=tiling.fill)
    sums, weights = torch.zeros_like(padded), torch.zeros_like(padded)
    for corner in itertools.product(*tiling.starts):
        window: Any = (..., *(slice(margin + at, margin + at + side) for at, side in zip(corner, patch, strict=True)))
        sums[window] += _running_sums(padded[window]) * tiling.weights
        weights[window] += tiling.weights
    return (sums / weights)[..., margin:-margin, margin:-margin, margin:-margin]
