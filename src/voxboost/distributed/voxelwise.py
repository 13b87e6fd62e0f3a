"""Handlers for operators that treat each voxel alone, or all voxels alike."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from voxboost.core import operator_names, torch_graphs
from voxboost.distributed.team import SPATIAL, shared, summed
from voxboost.distributed.volume import Sharded, Unsupported, before_writing, handles, rule_for
from voxboost.eager import readers, ties
from voxboost.ops import activations, combination
from voxboost.ops.checks import Declined
from voxboost.ops.operator import Call, How
from voxboost.pending import history
from voxboost.pending.placeholders import Shown

Stock = Callable[..., Any]


def _local(value: Any, like: Sharded, may_be_pending: bool = False) -> Any:
    """An operand's part on this rank. A plain tensor is the same on all, and is cut where it does not broadcast."""
    if isinstance(value, Sharded):
        if (len(value), *value.shape[2:]) != (len(like), *like.shape[2:]):
            raise Unsupported(f"an operation between volumes of {list(value.shape)} and {list(like.shape)}")
        return value.held if may_be_pending else value.local
    if not isinstance(value, torch.Tensor):
        return value
    if value.dim() > 5:
        raise Unsupported(f"broadcasting to {value.dim()} dimensions")
    value = shared(value, like.team)
    for dimension, part in enumerate(like.team.box(like.shape), -5):
        if dimension != -4 and value.dim() >= -dimension and value.shape[dimension] != 1:
            if value.shape[dimension] != like.shape[dimension]:
                raise Unsupported(f"an operation between {list(value.shape)} and a volume of {list(like.shape)}")
            value = value.narrow(dimension, part.start, len(part))
    return value


@handles("elementwise", "contiguous", "detach", "zeros_like", "ones_like")
@handles("to", "type_as", "float", "double", "half", "bfloat16")
def elementwise(stock: Stock, *args: Any, **kwargs: Any) -> Any:
    like = next(each for each in (*args, *kwargs.values()) if isinstance(each, Sharded))
    writes_to_first = stock.__name__.startswith("__i") or (
        stock.__name__.endswith("_") and not stock.__name__.endswith("__")
    )
    if (
        "out" in kwargs
        or (writes_to_first and not isinstance(args[0], Sharded))
        or (stock.__name__ == "where" and len(args) == 1)
    ):
        raise Unsupported(f"{stock.__name__} into a tensor that is not sharded")
    if stock.__name__ in ("to", "type_as") and not isinstance(args[0], Sharded):
        return stock(args[0], like.local)
    if writes_to_first or kwargs.get("inplace"):
        before_writing(like.team)
    result = stock(
        *(_local(each, like) for each in args), **{name: _local(each, like) for name, each in kwargs.items()}
    )
    if not isinstance(result, torch.Tensor) or result.shape[2:] != like.local.shape[2:]:
        raise Unsupported(stock.__name__)
    y = like if result is like.local else like.holding(result)
    _mind_ties(operator_names.of_function(stock) or "", args, y)
    return y


def _mind_ties(name: str, args: Sequence[Any], y: Sharded) -> None:
    """Nothing can be computed again here, so a call that reads ties makes the model direct from its next pass on."""
    name, volumes = name.removesuffix("_"), [each for each in args if isinstance(each, Sharded)]
    is_pair = len(volumes) == 2 and volumes[0].shape == volumes[1].shape and volumes[0] is not volumes[1]
    has_zeros = any(each.is_difference for each in volumes) and not any(_is_sizeable(each) for each in args[1:])
    reads = (name in readers.COMPARISONS and (is_pair or has_zeros)) or (name in readers.SINGULAR and has_zeros)
    y.is_difference = has_zeros or (is_pair and name in readers.DIFFERENCES)
    if reads and y.winograd and volumes[0].is_floating_point() and not y.team.reads_ties:
        y.team.reads_ties = True
        ties.warn(name, "the model is sharded")


def _is_sizeable(operand: Any) -> bool:
    return isinstance(operand, (int, float)) and not readers.is_negligible(operand)


@rule_for(activations.activate)
def _activate(call: Call) -> Sharded:
    """It joins a pending norm, as in any model."""
    x, activation, in_place = call
    if not isinstance(x, Sharded):
        raise Unsupported("prelu with a sharded weight")
    activation = activation._replace(slopes=shared(activation.slopes, x.team))
    if in_place:
        before_writing(x.team)
    try:
        run, operands = activations.decide(call.operator.bind(x.held, activation, in_place), How())
        y = run(Shown(channels_first=False), *operands)
    except Declined:
        y = x.local.copy_(activation.stock(x.local.clone())) if in_place else activation.stock(x.local)
    return x if in_place else x.holding(y)


@rule_for(combination.cat)
def _cat(call: Call) -> Sharded:
    if call.dim not in (1, -4):
        raise Unsupported(f"cat along dimension {call.dim}")
    like = next(each for each in call.tensors if isinstance(each, Sharded))
    parts = [_local(each, like, may_be_pending=True) for each in call.tensors]
    try:
        run, operands = combination.decide_cat(call.operator.bind(parts, 1), How())
        return like.holding(run(Shown(channels_first=False), *operands))
    except Declined:  # it reveals nothing either, so that all ranks' backward passes stay alike
        return like.holding(torch.cat(list(map(history.operand, parts)), 1))


@handles("softmax", "log_softmax", "chunk", "split", "argmax", "amax", "amin", "max", "min")
def along_channels(stock: Stock, x: Sharded, *args: Any, **kwargs: Any) -> Any:
    position = int(stock.__name__ in ("chunk", "split"))
    dimension = kwargs.get("dim", args[position] if len(args) > position else None)
    if isinstance(dimension, torch.Tensor):  # of two volumes
        return elementwise(stock, x, *args, **kwargs)
    if dimension not in (1, -4, (1,), [1]):
        raise Unsupported(f"{stock.__name__} along dimension {dimension}")
    result = stock(x.local, *args, **kwargs)
    leaves, structure = torch_graphs.flatten(result)
    if any(leaf.dim() != 5 for leaf in leaves):
        raise Unsupported(f"{stock.__name__} without keepdim=True")
    return torch_graphs.unflatten([x.holding(leaf) for leaf in leaves], structure)


@handles("getitem")
def channels(stock: Stock, x: Sharded, index: Any) -> Sharded:
    index = index if isinstance(index, tuple) else (index,)
    is_whole = [each is ... or (isinstance(each, slice) and each == slice(None)) for each in index]
    picks_channels = len(index) > 1 and index[0] is not ... and isinstance(index[1], slice)
    if not all(whole or (place == 1 and picks_channels) for place, whole in enumerate(is_whole)):
        raise Unsupported(f"indexing with {index}")
    return x.holding(x.local[index])


@handles("sum", "mean")
def reduce(stock: Stock, x: Sharded, dim: Any = None, keepdim: bool = False) -> Any:
    """Over all voxels, the result is a plain tensor that every rank holds."""
    given = range(5) if dim is None else dim if isinstance(dim, (tuple, list)) else [dim]
    dimensions = sorted(each + 5 if -5 <= each < 0 else each for each in given)
    if dimensions == [1]:
        return along_channels(stock, x, dim=1, keepdim=keepdim)
    if not set(SPATIAL) <= set(dimensions) <= set(range(5)):
        raise Unsupported(f"{stock.__name__} along dimensions {dim}")
    samples = x.team.box(x.shape)[0]
    own = x.local.sum(SPATIAL, keepdim=True, dtype=torch.float64)
    total = summed(F.pad(own, (0,) * 8 + (samples.start, len(x) - samples.stop)), x.team).sum(dimensions, keepdim)
    count = math.prod(x.shape[each] for each in dimensions)
    return (total / count if stock.__name__ == "mean" else total).to(x.dtype if x.is_floating_point() else torch.int64)


@handles("dropout", "dropout3d")
def dropout(stock: Stock, x: Sharded, p: float = 0.5, training: bool = True, inplace: bool = False) -> Sharded:
    if not training or p == 0:
        return x
    team, local = x.team, x.local
    if stock.__name__ == "dropout3d":  # a whole channel goes, on every rank alike
        mask = _local(stock(local.new_ones(*x.shape[:2], 1, 1, 1), p), x)
    else:  # all ranks draw the same numbers, but their masks must differ
        generator = torch.Generator(local.device).manual_seed(int(torch.randint(2**62, ())) + team.ranks[team.place])
        mask = torch.empty_like(local).bernoulli_(1 - p, generator=generator) / (1 - p or 1)
    return elementwise(torch.Tensor.mul_, x, x.holding(mask.expand_as(local))) if inplace else x.holding(local * mask)
