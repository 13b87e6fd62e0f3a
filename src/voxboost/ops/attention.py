"""Attention that is written out: a product, a scale, a bias, a mask, softmax and a product, without its scores."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F

from voxboost.core import recorder
from voxboost.ops import checks, handover
from voxboost.ops.checks import Declined, require
from voxboost.ops.operator import aten
from voxboost.pending import history, placeholders
from voxboost.pending.values import Scores, Value

PRODUCTS = {torch.matmul, torch.Tensor.matmul, torch.Tensor.__matmul__, aten.matmul.default}

_LEAST_SCORES = 1 << 21  # fewer stay in cache anyway
_SCORES_AT_ONCE = 1 << 19  # for each thread
_LEAST_TOKENS_PER_FEATURE = 2


def concerns(function: Any, tensors: Sequence[torch.Tensor]) -> bool:
    return function in PRODUCTS or any(map(_scores_of, tensors))


def answer(function: Any, name: str | None, args: Sequence[Any], kwargs: dict[str, Any]) -> torch.Tensor:
    """Raises `Declined` for a call that is no step of attention in inference."""
    require(args and not torch.is_autocast_enabled("cpu") and not history.needs_gradient(*args))
    x, *rest = args
    if (scores := _scores_of(x)) is None:
        require(function in PRODUCTS and len(rest) == 1 and not kwargs)
        return _begin(x, *rest)
    recipe, operands = scores.recipe, scores.inputs
    if name == "softmax" and not recipe.is_softmax:
        given = {**dict(zip(("dim", "other"), rest, strict=False)), **kwargs}
        require(given.get("dim") in (-1, x.dim() - 1) and given.get("dtype") is None and "other" not in given)
        return _placeholder(replace(recipe, is_softmax=True), operands, x.shape)
    require(len(rest) == 1 and not kwargs and recipe.is_softmax == (function in PRODUCTS))
    (other,) = rest
    if recipe.is_softmax:
        require(_is_operand(other) and other.shape[:-1] == (*x.shape[:-2], x.shape[-1]))
        return _attend(scores, other).view(*x.shape[:-1], other.shape[-1])
    if name == "mul" and type(other) in (int, float) and 0 < other < math.inf and not recipe.rows:
        return _placeholder(replace(recipe, scale=recipe.scale * other), operands, x.shape)
    require(name == "add" and _is_operand(other) and 2 <= other.dim() <= x.dim() and other.shape[-2:] == x.shape[-2:])
    require(all(own in (1, full) for own, full in zip(other.shape[::-1], x.shape[::-1], strict=False)))
    if not torch.stack(other.aminmax()).isfinite().all():
        raise Declined("a row that is masked whole is NaN after softmax, but zero in fused attention")
    rows = torch.arange(other.shape[:-2].numel()).view(other.shape[:-2]).expand(x.shape[:-2]).flatten()
    return _placeholder(replace(recipe, rows=(*recipe.rows, rows)), [*operands, placeholders.borrowed(other)], x.shape)


def _scores_of(x: object) -> Value | None:
    """If `x` shows all of them, however it groups their leading axes."""
    cell = placeholders.cell_of(x)
    if not (cell and isinstance(cell.value.recipe, Scores) and isinstance(x, torch.Tensor)):
        return None
    is_whole = x.is_contiguous() and x.numel() == math.prod(cell.value.shape) and x.dtype == cell.value.dtype
    return cell.value if is_whole and x.shape[-2:] == cell.value.shape[-2:] else None


def _is_operand(x: Any) -> bool:
    is_plain = isinstance(x, torch.Tensor) and checks.is_plain(x) and not placeholders.cell_of(x)
    return is_plain and x.dtype == torch.float32 and x.numel() > 0


def _begin(query: Any, key: Any) -> torch.Tensor:
    require(_is_operand(query) and _is_operand(key) and query.dim() >= 3)
    require(key.shape[:-1] == (*query.shape[:-2], query.shape[-1]))
    shape = *query.shape[:-1], key.shape[-1]
    require(min(shape[-2:]) >= _LEAST_TOKENS_PER_FEATURE * query.shape[-1])
    require(math.prod(shape) >= _LEAST_SCORES or not handover.ENABLED)
    return _placeholder(Scores(), [placeholders.borrowed(query), placeholders.borrowed(key)], shape)


def _placeholder(recipe: Scores, operands: Sequence[Value], shape: Sequence[int]) -> torch.Tensor:
    value = Value((1, 1, math.prod(shape[:-2]), *shape[-2:]), torch.float32, operands[0].device, recipe, operands)
    placeholder = placeholders.create(value, channels_first=True)
    placeholder.data = placeholder.view(tuple(shape))
    return placeholder


def _attend(scores: Value, values: torch.Tensor) -> torch.Tensor:
    """On stock's fused attention, a few matrices at a time, so that the sum of bias and mask stays in cache."""
    recipe, (count, height, width) = scores.recipe, scores.shape[2:]
    query, key, *addends = (each.tensor.reshape(-1, *each.shape[-2:]) for each in scores.inputs)
    operands = query, key.mT.contiguous(), values.reshape(count, width, -1)
    result, threads = values.new_empty(count, height, values.shape[-1]), torch.get_num_threads()
    step = min(max(_SCORES_AT_ONCE // (height * width), 1) * threads, count) if addends else count
    parts = [values.new_empty(step, height, width) for _ in addends]
    with recorder.step("attention"):
        for start in range(0, count, step):
            own, mask = slice(start, start + step), None
            for addend, rows, part in zip(addends, recipe.rows, parts, strict=True):
                term = torch.index_select(addend, 0, rows[own], out=part[: len(rows[own])])[None]
                mask = term if mask is None else mask.add_(term)
            result[own] = F.scaled_dot_product_attention(*(x[None, own] for x in operands), mask, scale=recipe.scale)[0]
    return result
