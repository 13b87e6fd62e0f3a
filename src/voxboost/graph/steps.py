"""What an optimised graph calls in place of stock operators.

Each step tries its fused kernel, and otherwise runs its parts one by one. So a pass may fuse on what it
saw while tracing, and the result is still right for other sizes, dtypes and kinds of tensor.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.fx import Node

from voxboost.core import timeline, torch_versions
from voxboost.core.fusion import IDENTITY, Activation, FixedNorm, Fused, Moments, Shortcuts, Source
from voxboost.ops import combination, dispatch, layout, max_pooling, normalization, resampling
from voxboost.ops import convolution as convolutions

Optional = torch.Tensor | None


class Deferred(NamedTuple):
    """The result of a norm or a `cat` that its readers will compute."""

    sources: tuple[Source, ...]


Volume = torch.Tensor | Deferred


def _sources(*volumes: Volume) -> tuple[Source, ...]:
    return tuple(source for x in volumes for source in (x.sources if isinstance(x, Deferred) else [Source(x)]))


def _tensor(x: Volume) -> torch.Tensor:
    if not isinstance(x, Deferred):
        return x
    parts = [combination.settle(source) for source in x.sources]
    return parts[0] if len(parts) == 1 else torch.cat(parts, 1)


def _note_deferred(sources: Sequence[Source], joined: bool) -> None:
    for _, affine, activation in sources:
        timeline.note_fused("input's norm" * (affine is not None))
        timeline.note_fused(f"input's {activation.kind}" * (activation.kind != "identity"))
    timeline.note_fused("cat" * joined)


def convolution(
    x: Volume,
    weight: torch.Tensor,
    bias: Optional,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: int,
    transposed: bool,
    output_padding: Any,
    winograd: bool,
    fixed_norm: FixedNorm | None = None,
    residual: Optional = None,
    activation: Activation = IDENTITY,
    moments: Moments | None = None,
    spent: bool = False,
) -> torch.Tensor:
    def attempt(first: torch.Tensor, **fused: Any) -> Optional:
        options: Any = {"transposed": transposed, "output_padding": output_padding, "winograd": winograd, **fused}
        return convolutions.convolution(first, weight, bias, stride, padding, dilation, groups, **options)

    is_fused = fixed_norm or residual is not None or activation.kind != "identity" or moments
    if is_fused or isinstance(x, Deferred):
        sources, epilogue = _sources(x), Fused(fixed_norm, activation, residual, moments)
        read = sources if isinstance(x, Deferred) else ()
        if (y := attempt(sources[0].volume, epilogue=epilogue, sources=read, spent=spent)) is not None:
            _note_deferred(sources, joined=len(sources) > 1)
            timeline.note_fused("norm statistics" * bool(moments and moments.sums is not None))
            return y
    x = _tensor(x)
    y = attempt(x, spent=spent)
    if y is None and transposed:
        y = F.conv_transpose3d(x, weight, bias, stride, padding, output_padding, groups, dilation)
    elif y is None:
        y = F.conv3d(x, weight, bias, stride, padding, dilation, groups)
    if fixed_norm:
        y = norm(y, "batch", fixed_norm.weight, fixed_norm.bias, fixed_norm.eps, fixed_norm[:2], own_statistics=False)
    y = y if residual is None else y + residual
    return y if activation.kind == "identity" else activate(y, activation)


def norm(
    x: torch.Tensor,
    kind: str,
    weight: Optional,
    bias: Optional,
    eps: float,
    running: Sequence[Optional] = (None, None),
    own_statistics: bool = True,
    momentum: float = 0.0,
    groups: int = 0,
    activation: Activation = IDENTITY,
    moments: Moments | None = None,
    defer: bool = False,
    spent: bool = False,
) -> Any:
    """`kind` is batch, instance or group."""
    arguments = (
        (groups, weight, bias, eps) if kind == "group" else (*running, weight, bias, own_statistics, momentum, eps)
    )
    shortcuts = Shortcuts(spent and not defer, moments, defer and dispatch.is_plain(x))
    y = getattr(normalization, f"{kind}_norm")(x, *arguments, activation, shortcuts)
    if y is None:
        return activation.stock(normalization.stock(getattr(F, f"{kind}_norm"), x, *arguments))
    return Deferred((y,)) if isinstance(y, Source) else y


def activate(x: torch.Tensor, activation: Activation, spent: bool = False) -> torch.Tensor:
    y = normalization.activate(x, activation, spent)
    return activation.stock(x) if y is None else y


def add(x: Volume, other: Volume, activation: Activation = IDENTITY, spent: bool = False) -> torch.Tensor:
    sources = _sources(x, other)
    if (y := combination.add(sources[0].volume, sources, activation, spent)) is None:
        return activation.stock(_tensor(x) + _tensor(other))
    _note_deferred(sources, joined=False)
    timeline.note_fused(activation.kind)
    return y


def cat(x: Sequence[Volume], defer: bool = False) -> Volume:
    """Along the channels."""
    sources = _sources(*x)
    if defer:
        return Deferred(sources)
    if (y := combination.cat(sources[0].volume, sources)) is None:
        return torch.cat([_tensor(part) for part in x], 1)
    _note_deferred(sources, joined=False)
    return y


_RESAMPLINGS: dict[str, Any] = {
    "max_pool3d": max_pooling.max_pool,
    "adaptive_max_pool3d": max_pooling.adaptive_max_pool,
    "avg_pool3d": resampling.average_pool,
    "adaptive_avg_pool3d": resampling.adaptive_average_pool,
    "interpolate": resampling.interpolate,
}


def resample(x: torch.Tensor, kind: str, arguments: Sequence[Any]) -> torch.Tensor:
    """The pooling or interpolation that has this name in `torch.nn.functional`."""
    y = _RESAMPLINGS[kind](x, *arguments)
    return getattr(F, kind)(x, *arguments) if y is None else y


def moments() -> Moments:
    return Moments()


def restore_layout(x: torch.Tensor, order: tuple[int, ...]) -> torch.Tensor:
    """`x` with its dimensions in this order in memory, as stock would have left it."""
    if x.dim() != len(order) or x.permute(order).is_contiguous():
        return x
    if x.dim() == 5 and not torch_versions.is_intercepted():
        extended = [dimension for dimension in order if x.shape[dimension] > 1]
        if extended == sorted(extended):
            return layout.contiguous(x)
        if extended == sorted(extended, key=(0, 2, 3, 4, 1).index):
            return layout.channels_last(x)
    return torch.empty_permuted(x.shape, order, dtype=x.dtype, device=x.device).copy_(x)


def shield(x: torch.Tensor) -> None:
    if not torch_versions.is_intercepted():
        layout.keep_gradient_channels_first(x)


STEPS = (convolution, norm, activate, add, cat, resample)  # each reads `x`, and gives a volume in any layout
HELPERS = (moments, restore_layout, shield)


def is_step(node: Any, *kinds: Any) -> bool:
    return isinstance(node, Node) and node.op == "call_function" and node.target in (kinds or STEPS)
