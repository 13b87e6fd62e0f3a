"""The tape: what became of each call, kept under all that decided it. A call that differs in any of that is new.

Calls are found by what they are and not by their order, so branches, loops and other models share its entries.
"""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch

from voxboost.core import devices, torch_versions
from voxboost.core.trees import tensors_in
from voxboost.ops import checks
from voxboost.ops.gpu import networks
from voxboost.pending import placeholders
from voxboost.pending.placeholders import Shown
from voxboost.plan import threads

_MOST_ENTRIES = 4096
_SCALARS, _SEQUENCES = {int, float, bool, str, type(None)}, {tuple, list, torch.Size}


class Replay(NamedTuple):
    """A call that becomes a node."""

    run: Callable[..., torch.Tensor]
    shown: Shown
    operands: tuple[int | None, ...]  # their positions among the call's tensors
    is_noisy: bool  # it may use Winograd's method
    is_half: bool

    def __call__(self, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        return self.run(self.shown, *[None if each is None else tensors[each] for each in self.operands])


ON_STOCK = "stock"  # a call on none of our values that is PyTorch's
entries: OrderedDict[Hashable, Any] = OrderedDict()


class _Untaped(Exception):
    pass


def describe(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Hashable, list[torch.Tensor]]:
    """All of a call and of torch's state that an operator may look at, and the call's tensors.

    The first is None if an argument is of a kind that it could not tell apart.
    """
    tensors: list[torch.Tensor] = []
    key = [function, *kwargs, torch.is_grad_enabled(), threads.count(), torch_versions.saved_tensors_are_hooked()]
    key += torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu"), torch.backends.mkldnn.enabled
    try:
        with torch_versions.without_function_modes():
            _describe((*args, *kwargs.values()), key, tensors)
            if tensors and devices.back_end(tensors[0]) == "cuda":
                key.append(networks.conditions(tensors[0].device))
    except (_Untaped, RuntimeError):  # a sparse or a nested tensor has no strides
        return None, tensors_in((args, kwargs))
    return tuple(key), tensors


def _describe(arguments: Sequence[Any], key: list[Any], tensors: list[torch.Tensor]) -> None:
    for each in arguments:
        kind = type(each)
        if kind in _SCALARS:
            key += kind, each
        elif kind in _SEQUENCES:
            key += kind, len(each)
            _describe(each, key, tensors)
        elif isinstance(each, torch.Tensor):
            if not each.is_cpu:
                if not each.is_cuda:
                    raise _Untaped
                key.append(each.device)
            key += each.shape, each.stride(), each.dtype, each.requires_grad, each.is_neg()
            key.append(kind in checks.PLAIN or kind)  # a subclass may have only `__torch_dispatch__`
            if cell := placeholders.cell_of(each):
                key += cell.value.primitive, cell.holds_tokens, cell.shows_whole(each)
            elif not torch_versions.owns_memory(each):
                raise _Untaped
            for position, earlier in enumerate(tensors):
                if earlier is each:
                    key.append(position)
            tensors.append(each)
        else:
            raise _Untaped


def positions(operands: Sequence[Any], tensors: Sequence[torch.Tensor]) -> tuple[int | None, ...]:
    return tuple(x if x is None else next(i for i, each in enumerate(tensors) if each is x) for x in operands)


def keep(key: Hashable, entry: Any) -> None:
    if key is not None:
        if len(entries) >= _MOST_ENTRIES:
            entries.popitem(last=False)
        entries[key] = entry
