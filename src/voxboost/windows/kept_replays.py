"""Keeps CUDA graphs from one scan to the next. They hold a pass's memory, so a process keeps only its last model's."""

import contextlib
import itertools
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from voxboost.core import devices, torch_versions
from voxboost.core.torch_private import CHILDREN
from voxboost.core.trees import tensors_in
from voxboost.windows import replay


class _Kept(NamedTuple):
    owner: weakref.ref[Any]
    fingerprint: Any
    replays: replay.Replays


_lock = threading.RLock()  # the collector may call `_forget` while it is held
_kept: _Kept | None = None


@contextlib.contextmanager
def borrowed(owner: object, models: Sequence[nn.Module], conditions: object) -> Iterator[replay.Replays]:
    """Those of the last scan if nothing but the weights' values can have changed. They die with their owner."""
    global _kept
    weights = itertools.chain.from_iterable(model.parameters() for model in models)
    if not any(devices.is_cuda(each.device) for each in weights) or not all(map(replay.is_fixed, models)):
        release(owner)
        yield replay.Replays()
        return
    is_deterministic = torch.are_deterministic_algorithms_enabled()
    fingerprint = conditions, torch_versions.cuda_flags(), is_deterministic, list(map(_structure, models))
    replays = _take(owner, fingerprint)
    replays.note_new_weights(check=True)  # nothing reliable says that they are unchanged
    yield replays
    with _lock:
        _kept = _Kept(weakref.ref(owner, _forget), fingerprint, replays)


def _take(owner: object, fingerprint: Any) -> replay.Replays:
    """While they are taken, no other thread can replay them."""
    global _kept
    with _lock:
        kept, _kept = _kept, None
    return kept.replays if kept and kept.owner() is owner and kept.fingerprint == fingerprint else replay.Replays()


def release(owner: object) -> None:
    _forget(weakref.ref(owner))


def _forget(owner: weakref.ref[Any]) -> None:
    global _kept
    with _lock:
        if _kept and _kept.owner() is owner():
            _kept = None


def _structure(model: nn.Module) -> list[Any]:
    """All that a graph has built in: the layers, their attributes, and where their tensors lie."""
    return [
        (name, type(layer), [(key, _described(value)) for key, value in vars(layer).items() if key != CHILDREN])
        for name, layer in model.named_modules(remove_duplicate=False)
    ]


def _described(value: Any) -> Any:
    if tensors := tensors_in(value):
        return [(id(x), x.data_ptr(), x.device, x.dtype, x.shape, x.stride()) for x in tensors]
    return repr(value)
