"""Keeps Winograd away from pooling indices, which its rounding would move among equal values."""

import warnings
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from voxboost.core import torch_versions
from voxboost.core.settings import Settings
from voxboost.core.trees import tensors_in

_TOO_LATE = (
    "this model asks for pooling indices after a Winograd convolution has run, whose rounding may move them among "
    "equal values. Pass winograd=False to voxboost."
)


class Ties:
    """For one forward pass. Once all of a model's indices are taken, what comes from an unpooling is free again."""

    def __init__(self, settings: Settings, is_news: bool) -> None:
        """With `is_news`, nobody has yet looked whether the model asks for indices."""
        self._is_free, self._is_news = settings.winograd, is_news
        self._pools_left = settings.index_pools or None
        self._decoded: weakref.WeakSet[Any] = weakref.WeakSet()  # storages
        self.has_used_winograd = False

    @property
    def is_following(self) -> bool:
        """Whether it must be told of every call."""
        return self._pools_left == 0

    def allows_winograd(self, x: Any) -> bool:
        return self._is_free or (self.is_following and self._is_decoded([x]))

    def note(self, name: str | None, inputs: Sequence[torch.Tensor], result: Any) -> None:
        if isinstance(result, tuple) and "max_pool" in (name or ""):
            self._note_indices(inputs)
        elif self.is_following and ("max_unpool" in (name or "") or self._is_decoded(inputs)):
            self._decoded.update(map(torch_versions.storage_of, filter(torch_versions.owns_memory, tensors_in(result))))

    def _note_indices(self, inputs: Sequence[torch.Tensor]) -> None:
        if self._pools_left:
            self._pools_left -= 1
        elif (self._is_free and self._is_news) or (self.is_following and self._is_decoded(inputs)):
            self._is_free, self._pools_left = False, None
            if self.has_used_winograd:
                warnings.warn(_TOO_LATE, RuntimeWarning, stacklevel=2)

    def _is_decoded(self, operands: Sequence[Any]) -> bool:
        tensors = filter(torch_versions.owns_memory, tensors_in(operands))
        return any(torch_versions.storage_of(x) in self._decoded for x in tensors)
