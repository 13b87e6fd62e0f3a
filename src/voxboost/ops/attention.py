"""Attention that never holds its scores: torch's fused call, or its steps as a model writes them out."""

import functools
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F

from voxboost.core import recorder, torch_versions
from voxboost.cpu import attention as kernels
from voxboost.cpu import self_test
from voxboost.ir.nodes import Primitive
from voxboost.ops import attention_gradients, checks, handover
from voxboost.ops.attention_gradients import Scores
from voxboost.ops.checks import Declined, require
from voxboost.ops.operator import Call, How, aten, operator
from voxboost.pending import borrowing, history, placeholders, ranks
from voxboost.pending.lazy import Lazy, snapshot
from voxboost.pending.placeholders import Shown

PRODUCTS = {
    *(torch.matmul, torch.Tensor.matmul, torch.Tensor.__matmul__, aten.matmul.default),
    *(torch.bmm, torch.Tensor.bmm, aten.bmm.default, torch.einsum),
}

_LEAST_SCORES = 1 << 18  # stock finishes fewer first
_LEAST_QUERIES = 48  # which share the cost of packing the keys
_MOST_KEYS = 8192  # for stock's fused call; with more, a strip of scores leaves the cache
_LEAST_TOKENS_PER_FEATURE = 2
_RULES: dict[str, Any] = {"ranks": (), "is_public": False}
SCORES = Primitive("attention scores", Scores.definition, is_only_defined=True)
_EQUATION = re.compile(r"(\w+)(\w)(\w),\1(\w\w)->\1\2(\w)")


@operator("attention", F.scaled_dot_product_attention, aten.scaled_dot_product_attention.default, **_RULES)
def scaled_dot_product_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor:
    return F.scaled_dot_product_attention(
        query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )


@scaled_dot_product_attention.kernel("any")
def _attend_at_once(call: Call, how: How) -> torch.Tensor:
    query, key, values, mask, dropout, is_causal, scale, _ = call
    operands, addends = [query, key, values], [] if mask is None else [mask]
    if not all(map(_is_operand, operands + addends)) or self_test.failure() or torch.is_autocast_enabled("cpu"):
        raise Declined("only float32 on a CPU, with a mask that is added")
    if history.needs_gradient(*operands, mask) or dropout != 0 or is_causal is not False:
        raise Declined("only inference, without dropout or a causal mask")
    require(query.dim() == 4 and key.shape == values.shape == (*query.shape[:2], key.shape[-2], query.shape[3]))
    shape = *query.shape[:3], key.shape[2]
    require(all(_is_addend(each, shape) for each in addends) and (scale is None or type(scale) is float))
    if handover.stock_multiplies_faster():
        raise Declined(handover.MATRIX_UNIT)
    if shape[3] < kernels.LEAST_KEYS or (handover.ENABLED and not _suits_kernel(shape)):
        raise Declined(handover.REASON)
    scale = query.shape[3] ** -0.5 if scale is None else scale
    if (y := kernels.attend(query, key, values, [_expanded(each, shape) for each in addends], scale)) is None:
        raise Declined("a result is not finite")
    # Stock's layout depends on its version and its operands' strides, so a corner of each asks it.
    corners = [x[(slice(2),) * x.dim()] for x in operands + addends]
    strides = F.scaled_dot_product_attention(*corners).stride()
    order = sorted(range(4), key=lambda axis: -strides[axis])
    y.data = y.permute(order).contiguous().permute([order.index(axis) for axis in range(4)])
    return y


def _suits_kernel(shape: Sequence[int]) -> bool:
    return math.prod(shape) >= _LEAST_SCORES and shape[-2] >= _LEAST_QUERIES and shape[-1] <= _MOST_KEYS


def _is_addend(x: Any, shape: Sequence[int]) -> bool:
    if not (_is_operand(x) and 2 <= x.dim() <= len(shape) and x.shape[-1] == shape[-1]):
        return False
    return all(own in (1, full) for own, full in zip(x.shape[::-1], shape[::-1], strict=False))


def _expanded(addend: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    return (addend if addend.stride(-1) == 1 else addend.contiguous()).expand(shape)


def concerns(function: Any, tensors: Sequence[torch.Tensor]) -> bool:
    return function in PRODUCTS or any(map(_scores_of, tensors))


def answer(function: Any, name: str | None, args: Sequence[Any], kwargs: dict[str, Any]) -> torch.Tensor:
    """Raises `Declined` for a call that is no step of attention."""
    require(args and not torch.is_autocast_enabled("cpu") and not self_test.failure())
    require(not torch_versions.saved_tensors_are_hooked())  # a checkpoint must save the same in both its runs
    if function in PRODUCTS:
        require(not kwargs)
        left, right = _factors(name, args)
        return _attend(left, right) if _scores_of(left) else _begin(left, right)
    x, *rest = args
    if (scores := _scores_of(x)) is None or scores.attributes.is_softmax:
        raise Declined("only a product may follow softmax")
    recipe = scores.attributes
    if name == "softmax":
        given = {**dict(zip(("dim", "other"), rest, strict=False)), **kwargs}
        require(given.get("out") is None)
        require(given.get("dim") in (-1, x.dim() - 1) and given.get("dtype") is None and not given.get("other"))
        return _step(x, replace(recipe, is_softmax=True), functools.partial(torch.softmax, dim=-1))
    require(len(rest) == 1 and not kwargs and not function.__name__.startswith("__r"))
    (other,) = rest
    if name in ("mul", "div") and type(other) in (int, float) and 1e-6 < other < 1e6 and not recipe.shapes:
        factor = other if name == "mul" else 1 / other
        return _step(x, replace(recipe, scale=recipe.scale * factor), lambda scores: scores * factor)
    require(name == "add" and _is_addend(other, x.shape))
    return _step(x, replace(recipe, shapes=(*recipe.shapes, x.shape)), torch.add, other)


def _factors(name: str | None, args: Sequence[Any]) -> tuple[torch.Tensor, torch.Tensor]:
    """As `matmul` would take them."""
    require(len(args) == (3 if name == "einsum" else 2) and all(isinstance(x, torch.Tensor) for x in args[-2:]))
    left, right = args[-2:]
    require(left.dim() == right.dim() >= 3 and (name != "bmm" or left.dim() == 3))
    if name != "einsum":
        return left, right
    if not (isinstance(args[0], str) and (match := _EQUATION.fullmatch(args[0].replace(" ", "")))):
        raise Declined("no product of matrices")
    stack, row, inner, second, column = match.groups()
    letters = stack + row + inner + column
    require(letters.isascii() and letters.isalpha() and len(set(letters)) == len(letters) == left.dim() + 1)
    require(second in (inner + column, column + inner) and min(*left.shape[-2:], *right.shape[-2:]) > 1)
    return left, right if second[0] == inner else right.mT


def _scores_of(x: object) -> Any:
    """Their value, if `x` shows all of them, however it groups their leading axes."""
    cell = placeholders.cell_of(x)
    if not (cell and cell.value.primitive is SCORES and isinstance(x, torch.Tensor)):
        return None
    is_whole = x.is_contiguous() and x.numel() == math.prod(cell.value.shape) and x.dtype == cell.value.dtype
    # After `detach`, or under `no_grad`, gradients must not reach the earlier steps.
    has_history = history.needs_gradient(x) == any(link.requires_grad for link in cell.value.attributes.links)
    return cell.value if is_whole and has_history and x.shape[-2:] == cell.value.shape[-2:] else None


def _is_operand(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and checks.is_plain(x) and x.dtype == torch.float32 and x.numel() > 0


def _input(x: torch.Tensor) -> Lazy:
    placeholders.reveal([x])
    return borrowing.borrowed(x, waits=True)


def _begin(query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
    require(_is_operand(query) and _is_operand(key) and key.shape[:-1] == (*query.shape[:-2], query.shape[-1]))
    shape = *query.shape[:-1], key.shape[-1]
    require(min(shape[-2:]) >= max(_LEAST_TOKENS_PER_FEATURE * query.shape[-1], kernels.LEAST_KEYS))
    require(math.prod(shape) >= _LEAST_SCORES or not handover.ENABLED)
    require(not handover.stock_multiplies_faster())
    inputs, links = list(map(_input, (query, key))), [history.link(x, None) for x in (query, key)]
    if not history.needs_gradient(query, key):
        return _placeholder(Scores(), inputs, shape)
    inputs = _copied(inputs)

    def backward(gradient: torch.Tensor, saved: Sequence[Any], wanted: Sequence[bool]) -> Sequence[Any]:
        operands = list(map(history.filled, links, saved))
        return history.through_definition(torch.matmul, operands, wanted, gradient.reshape(shape))

    return _placeholder(Scores(links=links), inputs, shape, links, backward)


def _step(x: torch.Tensor, recipe: Scores, definition: Callable[..., Any], *addends: torch.Tensor) -> torch.Tensor:
    """Its node runs only if the model has looked at some scores. Otherwise the last product's does all the work."""
    before, shape = _scores_of(x), x.shape
    require(all(placeholders.cell_of(each) is not placeholders.cell_of(x) for each in addends))
    inputs, count = [*before.inputs, *map(_input, addends)], len(before.inputs)
    if not history.needs_gradient(x, *addends):
        return _placeholder(recipe, inputs, shape)
    inputs, earlier, links = _copied(inputs), before.attributes, [history.link(y, None) for y in (x, *addends)]

    def backward(gradient: torch.Tensor, saved: Sequence[Any], wanted: Sequence[bool]) -> Sequence[Any]:
        operands = map(history.filled, links, (earlier.definition(*saved[:count]).view(shape), *saved[count:]))
        return history.through_definition(definition, list(operands), wanted, gradient.reshape(shape))

    own = [*(earlier.links or (each.values() for each in inputs[:count])), *links[1:]]
    return _placeholder(replace(recipe, links=own, exposures=_exposures(x)), inputs, shape, links, backward)


def _copied(inputs: Sequence[Lazy]) -> list[Lazy]:
    """For a backward pass, since stock saves no bias or mask, and so lets them change."""
    return [Lazy.of(snapshot(each.values())) if each.is_borrowed else each for each in inputs]


def _exposures(x: torch.Tensor) -> list[placeholders.Exposure]:
    cell: Any = placeholders.cell_of(x)
    return [*cell.value.attributes.exposures, cell.exposure]


def _placeholder(
    recipe: Scores,
    inputs: Sequence[Lazy],
    shape: Sequence[int],
    operands: Sequence[torch.Tensor] = (),
    backward: history.Backward | None = None,
) -> torch.Tensor:
    value = Lazy(SCORES, recipe, inputs, (1, 1, math.prod(shape[:-2]), *shape[-2:]), torch.float32)
    as_volume = value.shape
    scores = history.record(
        value, Shown(channels_first=True), None, operands, backward, lambda _: [x.values() for x in inputs]
    )
    return ranks.reshown(scores, lambda x: x.view(shape), lambda gradient: gradient.reshape(as_volume))


def _attend(weights: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    scores = _scores_of(weights)
    require(scores.attributes.is_softmax and _is_operand(values))
    require(values.shape[:-1] == (*weights.shape[:-2], weights.shape[-1]))
    placeholders.reveal([values])
    recipe = scores.attributes
    if not scores.is_pending:  # the values were a view of the scores
        raise Declined("the scores have been computed")
    with recorder.step("attention"), torch.no_grad():
        query, key, *addends = (each.values() for each in scores.inputs)
        addends = list(map(_expanded, addends, recipe.shapes))
        if (y := kernels.attend(query, key.mT, values, addends, recipe.scale)) is None:
            raise Declined("a result is not finite")
    y.data = y.view(*weights.shape[:-1], values.shape[-1])
    if not history.needs_gradient(weights, values):
        return y
    inputs = [each.values() for each in _copied(scores.inputs)]
    values = values.reshape(-1, *values.shape[-2:]).view(values.shape)  # a copy wherever `matmul` would save one
    return attention_gradients.record(y, history.link(weights, None), values, recipe, inputs, _exposures(weights))
