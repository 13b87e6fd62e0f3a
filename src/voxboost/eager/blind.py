"""The stock calls that a placeholder survives. Any other call costs a copy, never a wrong answer."""

import enum
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from voxboost.core import operator_names, torch_graphs, torch_private, torch_versions
from voxboost.core.geometry import is_channels_last, is_dense, memory_order, viewed
from voxboost.eager import deferring, examples, permuted
from voxboost.ops import checks, conversions
from voxboost.ops.checks import Declined, require
from voxboost.pending import computing, history, placeholders, ranks

Arguments = tuple[Sequence[Any], dict[str, Any]]

_METADATA = {
    *("dim", "ndim", "ndimension", "size", "shape", "len", "numel", "nelement", "sym_size", "sym_numel", "hash"),
    *("stride", "sym_stride", "storage_offset", "is_contiguous", "element_size", "itemsize", "nbytes"),
    *("dtype", "device", "layout", "requires_grad", "is_floating_point", "is_complex"),
    torch_private.ASSERT_METADATA,
    *("is_cpu", "is_cuda", "is_mps", "is_meta", "is_nested", "is_sparse", "is_quantized"),
    *("new_zeros", "new_ones", "new_empty", "zeros_like", "ones_like", "empty_like", "rand_like", "randn_like"),
}
# Of those, the commonest ones that dispatch no operator.
SIZES = {torch.Tensor.dim, torch.Tensor.size, torch.Tensor.numel, torch.Tensor.is_contiguous}
SIZES |= {getattr(torch.Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device", "requires_grad")}
_VIEWS = {
    *("permute", "transpose", "swapaxes", "movedim", "unsqueeze", "squeeze", "unflatten", "view", "expand"),
    *("slice", "narrow", "select", "chunk", "split", "split_with_sizes", "unbind", "detach", "alias"),
}
_VIEWS_IF_CONTIGUOUS = {"contiguous", "reshape", "flatten"}
_DROPOUTS = {"dropout", "dropout_", "dropout3d", "feature_dropout", "alpha_dropout", "feature_alpha_dropout"}
_CASTS = {"float": torch.float32, "half": torch.float16, "bfloat16": torch.bfloat16}
_KEEP_ORDER = {"cat", "pad", "constant_pad_nd", "flip", "sum", "mean", "amax", "amin", "dropout3d", "feature_dropout"}
_KEEP_ORDER |= {"normalize", "var", "std"}
_REDUCTIONS = {"sum", "mean", "var", "std"}
_ALWAYS_CONTIGUOUS = {"layer_norm", "linear"}


class Kind(enum.Enum):
    METADATA = enum.auto()
    ELEMENTWISE = enum.auto()
    OTHER = enum.auto()


@functools.lru_cache(4096)
def classify(function: Any) -> tuple[str | None, Kind]:
    """With its name, if it is one of torch's."""
    name = "item" if function is torch.Tensor.__float__ else operator_names.of_function(function)  # and no cast
    if name in _METADATA:
        return name, Kind.METADATA
    is_elementwise = name is not None and operator_names.is_elementwise(name.removesuffix("_"))
    return name, Kind.ELEMENTWISE if is_elementwise else Kind.OTHER


def is_metadata(function: Any) -> bool:
    return classify(function)[1] is Kind.METADATA


def is_always_a_view(name: str | None) -> bool:
    return name in _VIEWS


def reads_no_values(name: str | None, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether the call gives a view of its first argument, or that itself. Stock can do so on a placeholder."""
    x, *rest = args
    if name in _VIEWS:
        return True
    if name in _VIEWS_IF_CONTIGUOUS:
        return not kwargs.keys() & {"memory_format"} and x.is_contiguous()
    if name == "getitem":
        return all(map(_is_basic_index, rest[0] if type(rest[0]) is tuple else rest))
    if name in _DROPOUTS:
        given = {**dict(zip(("p", "training"), rest, strict=False)), **kwargs}
        return given.get("training", given.get("train")) is False or given.get("p") == 0
    if name == "to":
        return all(
            isinstance(each, (torch.dtype, torch.device)) and each in (x.dtype, x.device)
            for each in (*rest, *kwargs.values())
        )
    return name in _CASTS and x.dtype == _CASTS[name] and not kwargs


def _is_basic_index(index: object) -> bool:
    return index is None or index is ... or type(index) in (int, slice)


def may_run(function: Any) -> bool:
    name, kind = classify(function)
    return kind is Kind.ELEMENTWISE or name in _KEEP_ORDER or _is_always_contiguous(name)


def _is_always_contiguous(name: str | None) -> bool:
    return name in _ALWAYS_CONTIGUOUS or (name == "rms_norm" and _rms_norm_is_contiguous())


@functools.cache
def _rms_norm_is_contiguous() -> bool:
    """In some versions of torch it follows its input."""
    return torch.rms_norm(torch.ones(2, 3, dtype=torch.float32, device="cpu").T, [2]).is_contiguous()


def run(function: Callable[..., Any], arguments: Arguments, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """On the values as they lie, if its result cannot depend on their layout. Otherwise it raises `Declined`."""
    (args, kwargs), (name, kind) = arguments, classify(function)
    require(args and kwargs.keys().isdisjoint({"out", "memory_format"}) and not torch_versions.is_intercepted())
    require(all(checks.is_plain(each, each) for each in tensors))
    if kwargs.get("inplace") or str(name).endswith("_"):
        return _overwrite(function, arguments, tensors)
    is_permuted = permuted.decide_layout(tensors)
    if is_permuted and (kind is Kind.ELEMENTWISE or name == "normalize"):
        require(examples.keeps_order(function, arguments, permuted.deciding(tensors)))
        return _run_permuted(function, arguments)
    is_reduced = is_permuted and name in _REDUCTIONS
    channels_first = _is_always_contiguous(name) or is_reduced or all(map(_is_channels_first, tensors))
    is_decided_by_first = kind is Kind.ELEMENTWISE and tensors[0].dim() == 5 and memory_order(tensors[0]) == "last"
    require(channels_first or (is_decided_by_first and all(each.numel() <= tensors[0].numel() for each in tensors)))
    require(channels_first or examples.keeps_order(function, arguments, tensors[0]))
    is_copied = name == "linear" and history.needs_gradient(*tensors) and _is_copied_to_fold(args[0])
    args, kwargs = _opened(arguments)
    if is_copied:  # so the model may change it before the backward pass
        args = history.filled(args[0], args[0].data), *args[1:]
    result = function(*args, **kwargs)
    if not isinstance(result, torch.Tensor) or not (channels_first or result.shape == tensors[0].shape):
        raise Declined("its layout is not known")
    return delivered(result, channels_first, is_private=True)


def _is_copied_to_fold(x: torch.Tensor) -> bool:
    """Whether it is a placeholder whose leading axes stock could not view as one."""
    axes = [(size, stride) for size, stride in zip(x.shape[:-1], x.stride()[:-1], strict=True) if size > 1]
    folds = all(outer == size * stride for (_, outer), (size, stride) in itertools.pairwise(axes))
    return not folds and placeholders.cell_of(x) is not None


def _run_permuted(function: Callable[..., Any], arguments: Arguments) -> torch.Tensor:
    args, kwargs = _opened(arguments)
    if not isinstance(result := function(*args, **kwargs), torch.Tensor):
        raise Declined("its layout is not known")
    volume = delivered(_as_volume(result), channels_first=True, is_private=_may_be_viewed(result))
    rank = result.dim()
    return ranks.reshown(volume, lambda x: viewed(x, rank).movedim(1, -1), _as_volume)


def _as_volume(permuted: torch.Tensor) -> torch.Tensor:
    return viewed(permuted.movedim(-1, 1), 5)


def _may_be_viewed(result: torch.Tensor) -> bool:
    """A node that saved its result must see later edits, which `history.wrap` arranges only for the volume itself."""
    return result.dtype in checks.DTYPES and not torch_versions.saved_result(result)


def deferred(function: Callable[..., Any], arguments: Arguments, tensors: list[torch.Tensor]) -> torch.Tensor:
    """As a step of a formula, if it can be one. Otherwise it raises `Declined`."""
    require(not torch_versions.is_intercepted() and arguments[1].get("out") is None)
    require(all(map(checks.is_plain, tensors)))
    is_permuted = permuted.decide_layout(tensors)
    require(is_permuted or all(map(_is_channels_first, tensors)))
    return deferring.later(str(classify(function)[0]), function, *arguments, is_permuted)


def _is_channels_first(x: torch.Tensor) -> bool:
    is_single_channel = x.dim() in (4, 5) and x.shape[1] == 1
    return memory_order(x) == "first" and not (
        is_single_channel and torch_versions.suggests_channels_last(viewed(x, 5))
    )


def _opened(arguments: Any) -> Any:
    leaves, structure = torch_graphs.flatten(arguments)
    opened = [history.operand(each) if isinstance(each, torch.Tensor) else each for each in leaves]
    return torch_graphs.unflatten(opened, structure)


def _overwrite(function: Callable[..., Any], arguments: Arguments, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    (target, *rest), kwargs = arguments
    cell: Any = placeholders.cell_of(target)
    require(cell and target.dim() == 5 and history.can_overwrite(target))
    require(not any(placeholders.cell_of(x) is cell for x in tensors[1:]))
    rest, kwargs = _opened((rest, kwargs))
    values = computing.compute(cell.value)
    own = history.filled(history.link(target), values if cell.value.has_one_reader else values.clone())
    return history.wrap(function(own, *rest, **kwargs), cell.channels_first, target)


def delivered(result: torch.Tensor, channels_first: bool, is_private: bool) -> torch.Tensor:
    """A new tensor in stock's layout. If that is not the one that it has, and it may, a placeholder for it."""
    if result.dim() in (3, 4) and is_private and _may_be_viewed(result):
        volume = viewed(result, 5)
        if volume.is_cpu and is_channels_last(volume) and is_dense(volume, channels_first=False):
            return ranks.twin(history.wrap(ranks.twin(result, 5), channels_first), result.dim())
    if result.dim() != 5:
        return result.contiguous()
    if is_private and channels_first and result.dtype in checks.DTYPES and is_channels_last(result):
        return history.wrap(result, channels_first)
    return conversions.exactly(result, channels_first)
