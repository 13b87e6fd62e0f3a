"""Operators as calls of those that have rules. Each takes aten's arguments, and gives None for a form with a rule."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from voxboost.core import torch_private
from voxboost.ops.checks import Declined

Decomposition = Callable[..., Any]
_MOST_MOVED = 1 << 24  # values, by a table that has a word for each


def _as_channels(x: Tensor, apply: Callable[[Tensor], Tensor]) -> Tensor:
    """Applies an operator for a volume's channels to the last axis."""
    y = apply(x.reshape(1, 1, 1, -1, x.shape[-1]).movedim(-1, 1))
    return y.movedim(1, -1).reshape(*x.shape[:-1], y.shape[1])


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if weight.dim() != 2 or (bias is not None and bias.shape != weight.shape[:1]):
        return x @ weight.t() + (0 if bias is None else bias)
    return _as_channels(x, lambda tokens: F.conv3d(tokens, weight[..., None, None, None], bias))


def _softmax(x: Tensor, dim: int, *_: Any, dtype: Any = None) -> Tensor | None:
    if 2 < x.dim() <= 5 and dim % x.dim() == 1:
        return None
    return _as_channels(x.movedim(dim, -1), lambda rows: rows.softmax(1)).movedim(-1, dim).contiguous()


def _log_softmax(x: Tensor, dim: int, *_: Any, dtype: Any = None) -> Tensor:
    shifted = x - x.amax(dim, keepdim=True)
    return shifted - shifted.exp().sum(dim, keepdim=True).log()


def _mean(x: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    total = x.sum(dim, keepdim)
    return total / (x.numel() // total.numel())


def _variance(x: Tensor, dim: Any = None, *rest: Any, correction: Any = None, keepdim: bool = False) -> Tensor:
    dim, rest = (None, (dim,)) if isinstance(dim, bool) else (dim, rest)
    is_unbiased, keepdim = (*rest, keepdim)[:2] if rest else (True, keepdim)
    total = (x - _mean(x, dim, True)).square().sum(dim, keepdim)
    return total / max(x.numel() // total.numel() - (is_unbiased if correction is None else correction), 0)


def _deviation(*args: Any, **kwargs: Any) -> Tensor:
    return _variance(*args, **kwargs).sqrt()


def _with_mean(spread: Decomposition) -> Decomposition:
    def both(x: Tensor, dim: Any = None, *rest: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        first = spread(x, dim, *rest, **kwargs)
        return first, _mean(x, None if isinstance(dim, bool) else dim).reshape(first.shape)

    return both


def _layer_norm(
    x: Tensor, shape: Sequence[int], weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any
) -> Tensor:
    axes = list(range(-len(shape), 0))
    centred = x - x.mean(axes, keepdim=True)
    y = centred * (centred.square().mean(axes, keepdim=True) + eps).rsqrt()
    y = y if weight is None else y * weight
    return (y if bias is None else y + bias).contiguous()


def _batch_norm(x: Tensor, weight: Any, bias: Any, *rest: Any) -> Any:
    """One overload takes no running statistics."""
    running = rest[:-3] or (None, None)
    return torch.native_batch_norm(x, weight, bias, *running, *rest[-3:])


def _vector_norm(x: Tensor, order: Any = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    if order == math.inf:
        return x.abs().amax(dim or [], keepdim)
    if order not in (None, 1, 2):
        raise Declined(f"of order {order}")
    return x.abs().sum(dim, keepdim) if order == 1 else x.square().sum(dim, keepdim).sqrt()


def _power(x: Any, exponent: Any) -> Tensor:
    if isinstance(x, Tensor) and isinstance(exponent, Tensor) and exponent.numel() == 1 and exponent.dim() <= x.dim():
        exponent = exponent.item()
    if isinstance(x, (int, float)) and x > 0:
        return (exponent * math.log(x)).exp()
    if not isinstance(exponent, (int, float)):
        raise Declined("with a tensor of exponents")
    if exponent < 0:
        return x.rsqrt() if exponent == -0.5 else _power(x, -exponent).reciprocal()
    if exponent % 1:
        return x.sqrt() if exponent == 0.5 else (x.log() * exponent).exp()
    if exponent <= 1:
        return x.clone() if exponent else torch.ones_like(x)
    square = _power(x, exponent // 2).square()
    return square * x if exponent % 2 else square


def _clamp(x: Tensor, low: Any = None, high: Any = None) -> Tensor:
    x = x if low is None else torch.maximum(x, torch.as_tensor(low, dtype=x.dtype))
    return x if high is None else torch.minimum(x, torch.as_tensor(high, dtype=x.dtype))


def _softplus(x: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    if threshold < 20:  # from there on, the two branches round to the same number
        raise Declined("with a threshold under 20")
    return ((x * beta).relu() + (-(x * beta).abs()).exp().log1p()) / beta


def _elu(x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Tensor | None:
    return None if scale == input_scale == 1 else (x.relu() + ((-(-x).relu() * input_scale).exp() - 1) * alpha) * scale


def _weighted(combine: Callable[[Any, Any], Tensor]) -> Decomposition:
    return lambda x, other, *rest, alpha=1: None if (factor := (*rest, alpha)[0]) == 1 else combine(x, other * factor)


def _divide(x: Tensor, other: Any, *, rounding_mode: str | None = None) -> None:
    if rounding_mode:
        raise Declined("with rounding")


def _pad(x: Tensor, amounts: Sequence[int], mode: str = "constant", value: Any = None) -> Tensor | None:
    is_spatial = 2 < x.dim() <= 5 and not any(amounts[2 * (x.dim() - 2) :]) and min(amounts, default=0) >= 0
    if is_spatial and not value:
        return None
    for axis, (before, after) in enumerate(zip(amounts[::2], amounts[1::2], strict=True), 1):
        if mode != "constant":
            positions = F.pad(torch.arange(x.shape[-axis], dtype=torch.float64)[None, None], (before, after), mode)
            x = x.index_select(-axis, positions.flatten().long())
        elif before or after:
            x = x.narrow(-axis, max(-before, 0), x.shape[-axis] + min(before, 0) + min(after, 0))
            shapes = ([*x.shape[:-axis], max(length, 0), *x.shape[x.dim() - axis + 1 :]] for length in (before, after))
            first, last = (x.new_full(shape, value or 0) for shape in shapes)
            x = torch.cat([first, x, last], -axis)
    return x.clone()


def _reorder(x: Tensor, axes: Sequence[int], order: Callable[[Tensor, int], Tensor]) -> Tensor:
    for number, axis in enumerate(axes):
        x = x.index_select(axis, order(torch.arange(x.shape[axis]), number))
    return x.clone()


def _roll(x: Tensor, shifts: Sequence[int], axes: Sequence[int] = ()) -> Tensor:
    if not axes:
        return _roll(x.flatten(), shifts, [0]).view(x.shape)
    return _reorder(x, axes, lambda positions, number: positions.roll(shifts[number]))


def _repeat(x: Tensor, counts: Sequence[int]) -> Tensor:
    sizes = [1] * (len(counts) - x.dim()) + list(x.shape)
    paired = [size for pair in zip(counts, sizes, strict=True) for size in pair]
    copies = x.reshape([size for each in sizes for size in (1, each)]).expand(paired)
    return copies.clone(memory_format=torch.contiguous_format).view(list(map(int.__mul__, counts, sizes)))


def _index(x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    chosen = [each for each in indices if each is not None]
    first = next(axis for axis, each in enumerate(indices) if each is not None)
    stop = first + len(chosen)
    if any(each is None or each.dtype in (torch.bool, torch.uint8) for each in indices[first:stop]):
        return _moving(lambda whole: torch.ops.aten.index(whole, indices), x)
    positions = torch.arange(math.prod(x.shape[first:stop])).view(x.shape[first:stop])[tuple(chosen)]
    taken = x.flatten(first, stop - 1).index_select(first, positions.flatten())
    return taken.reshape([*x.shape[:first], *positions.shape, *x.shape[stop:]])


def _pixel_shuffle(x: Tensor, factor: int) -> Tensor:
    *batch, _, height, width = x.shape
    blocks = x.reshape(math.prod(batch), -1, factor, factor, height, width).permute(0, 1, 4, 2, 5, 3)
    return blocks.clone(memory_format=torch.contiguous_format).view(*batch, -1, height * factor, width * factor)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Any = None,
    dropout: float = 0.0,
    is_causal: bool = False,
    **rest: Any,
) -> Tensor:
    if dropout or is_causal or rest.get("enable_gqa"):
        raise Declined("with dropout, a causal mask or grouped queries")
    scale = rest.get("scale")
    scores = (query * (query.shape[-1] ** -0.5 if scale is None else scale)) @ key.mT
    if mask is not None:
        if mask.dtype == torch.bool and not mask.any(-1).all():
            raise Declined("with a row that is all masked")
        scores = scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    return scores.softmax(-1) @ value


def _extreme(pairwise: Callable[..., Tensor]) -> Decomposition:
    return lambda x, other=None, *_: pairwise(x, other) if isinstance(other, Tensor) else None


def _moving(move: Callable[..., Tensor], *sources: Tensor) -> Tensor:
    """For a function that only moves the sources' values about. Running it on their positions shows how."""
    counts = [each.numel() for each in sources]
    if sum(counts) > _MOST_MOVED:
        raise Declined("on so many values")
    numbered = (
        each.view(source.shape) for each, source in zip(torch.arange(sum(counts)).split(counts), sources, strict=True)
    )
    positions = move(*numbered)
    return torch.cat([each.flatten() for each in sources]).index_select(0, positions.flatten()).view(positions.shape)


def _index_put(x: Tensor, indices: Any, values: Tensor, accumulate: bool = False) -> Tensor:
    if accumulate:
        raise Declined("with accumulation")
    return _moving(lambda whole, part: torch.ops.aten.index_put(whole, indices, part), x, values)


def _scatter(x: Tensor, dim: int, indices: Tensor, values: Any) -> Tensor:
    values = values if isinstance(values, Tensor) else torch.full(indices.shape, values, dtype=x.dtype)
    return _moving(lambda whole, part: whole.scatter(dim, indices, part), x, values)


def _global_average(x: Tensor, size: Sequence[int]) -> Tensor | None:
    return x.mean(list(range(-len(size), 0)), keepdim=True) if math.prod(size) == 1 else None


def _copy(x: Tensor, *, dtype: torch.dtype | None = None, device: Any = None, **rest: Any) -> Tensor:
    if dtype not in (None, torch.float32) or torch.device(device or "cpu").type != "cpu":
        raise Declined(f"with a result in {dtype or x.dtype} on {device or x.device}")
    return x.clone(memory_format=rest.get("memory_format") or torch.preserve_format)


DECOMPOSITIONS: dict[str, Decomposition] = {
    "add": _weighted(torch.add),
    "sub": _weighted(torch.sub),
    "rsub": lambda x, other, *rest, alpha=1: x * -(*rest, alpha)[0] + other,
    "div": _divide,
    "reciprocal": lambda x: torch.ones(()) / x,
    "pow": _power,
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda x, high: _clamp(x, None, high),
    "hardtanh": lambda x, low=-1, high=1: _clamp(x, low, high),
    "hardsigmoid": lambda x: _clamp(x + 3, 0, 6) / 6,
    "hardswish": lambda x: x * _clamp(x + 3, 0, 6) / 6,
    "softplus": _softplus,
    "log_sigmoid": lambda x: -_softplus(-x),
    "glu": lambda x, dim=-1: x.chunk(2, dim)[0] * x.chunk(2, dim)[1].sigmoid(),
    "threshold": lambda x, limit, value: torch.where(x <= limit, torch.tensor(value, dtype=x.dtype), x),
    "mish": lambda x: x * _softplus(x).tanh(),
    "elu": _elu,
    "celu": lambda x, alpha=1: _elu(x, alpha, 1, 1 / alpha) if alpha != 1 else F.elu(x),
    "masked_fill": lambda x, mask, value: torch.where(mask, torch.as_tensor(value, dtype=x.dtype), x),
    "mean": _mean,
    "var": _variance,
    "std": _deviation,
    "var_mean": _with_mean(_variance),
    "std_mean": _with_mean(_deviation),
    "max": _extreme(torch.maximum),
    "min": _extreme(torch.minimum),
    **dict.fromkeys(("linalg_vector_norm", "norm"), _vector_norm),
    **dict.fromkeys(map("adaptive_avg_pool{}d".format, (1, 2, 3)), _global_average),
    **dict.fromkeys(("softmax", torch_private.SOFTMAX), lambda x, dim, *_, **__: _softmax(x, dim)),
    "log_softmax": _log_softmax,
    torch_private.BATCH_NORM: _batch_norm,
    "layer_norm": _layer_norm,
    "native_layer_norm": lambda *args: (_layer_norm(*args), None, None),
    "linear": _linear,
    "mv": lambda matrix, vector: (matrix * vector).sum(-1),
    "dot": lambda left, right: (left * right).sum(),
    "mm": lambda left, right: _linear(left, right.t()),
    "addmm": lambda bias, left, right, beta=1, alpha=1: (left @ right) * alpha + (bias * beta if beta else 0),
    "baddbmm": lambda bias, left, right, beta=1, alpha=1: (left @ right) * alpha + (bias * beta if beta else 0),
    "scaled_dot_product_attention": _attention,
    "pad": _pad,
    "constant_pad_nd": lambda x, amounts, value=0: F.pad(x, amounts, value=value),
    **{
        f"{name}_pad{axes}d": lambda x, amounts, mode=mode: F.pad(x, amounts, mode)
        for name, mode in (("reflection", "reflect"), ("replication", "replicate"))
        for axes in (1, 2, 3)
    },
    "stack": lambda parts, dim=0: torch.cat([each.unsqueeze(dim) for each in parts], dim),
    "flip": lambda x, axes: _reorder(x, axes, lambda positions, _: positions.flip(0)),
    "roll": _roll,
    "repeat": _repeat,
    "index": _index,
    "index_put": _index_put,
    "gather": lambda x, dim, indices, **_: _moving(lambda whole: whole.gather(dim, indices), x),
    "scatter": _scatter,
    "pixel_shuffle": _pixel_shuffle,
    torch_private.TO_COPY: _copy,
}
