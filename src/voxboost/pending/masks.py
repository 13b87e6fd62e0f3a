"""While other threads are alive, a placeholder takes a class through which one of those can reveal it."""

import functools
import types
import weakref
from typing import Any

import torch

from voxboost.core import torch_versions
from voxboost.core.trees import tensors_in
from voxboost.pending import placeholders

_NEVER_ASK_A_TENSORS_CLASS = ("voxboost.", "torch.nn.modules.", "torch.nn.functional", "torch.overrides", "contextlib")


class Masked(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch_versions.without_subclass_handling():
            tensors = tensors_in((args, kwargs))
            placeholders.reveal_those_of_other_threads(tensors)
            if Masked in map(type, tensors) or len(kinds) == 1:
                return function(*args, **kwargs or {})
        return function(*args, **kwargs or {})  # another subclass is to have its say


def put_on(result: Any) -> None:
    for x in tensors_in(result):
        if type(x) is torch.Tensor and (cell := placeholders.cell_of(x)):
            x.__class__ = Masked
            cell.masked.append((weakref.ref(x), Masked))


def take_all_off() -> None:
    for cell in placeholders.current.holdings.alive():
        cell.unmask()


def would_notice(frame: types.FrameType) -> bool:
    """Whether its code may ask for a tensor's class, and so take another path than under PyTorch."""
    return _asks_for_classes(frame.f_code, str(frame.f_globals.get("__name__")))


@functools.lru_cache(4096)
def _asks_for_classes(code: types.CodeType, module: str) -> bool:
    asks = "type" in code.co_names or "__class__" in (*code.co_names, *code.co_consts)
    return asks and not module.startswith(_NEVER_ASK_A_TENSORS_CLASS)
