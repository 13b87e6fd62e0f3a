"""The tensors that a model's code holds in place of our values.

A placeholder is a plain tensor with stock's shape and strides, whose storage has no memory yet. Revealing it fills that
storage, so it and all its views become exactly what stock would have given. Until then, nothing can read it by mistake.
"""

import contextlib
import functools
import math
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from voxboost.core import recorder, torch_storage, torch_versions
from voxboost.core.geometry import dense_strides, has_adjacent_channels, is_dense
from voxboost.cpu import layout, self_test
from voxboost.jit.machine import KernelUnavailable
from voxboost.pending import fusion
from voxboost.pending.values import Value

_DEEPEST = 256  # recipes in a chain, beyond which they would hold too many copies of weights and inputs


class _Holdings:
    """One thread's."""

    def __init__(self) -> None:
        self.lock = threading.RLock()  # held while it works on its values
        self.cells: weakref.WeakSet[Cell] = weakref.WeakSet()
        self.borrowed: weakref.WeakSet[Value] = weakref.WeakSet()
        self.converted_bytes = 0  # ever, by stock's copies between layouts


class _Current(threading.local):
    def __init__(self) -> None:
        self.holdings = _Holdings()


current = _Current()
unrevealed: dict[int, weakref.ref["Cell"]] = {}  # of all threads, by their ids


class Exposure:
    """Outlives a cell, to tell autograd's nodes whether the user has seen its value, and so may have changed it."""

    def __init__(self) -> None:
        self.is_revealed = False
        self.aliases: list[tuple[weakref.ref[torch.Tensor], tuple[Any, ...]]] = []

    def follow(self, alias: torch.Tensor, like: torch.Tensor) -> None:
        """On revealing, `alias` is pointed at what `like` then shows."""
        self.aliases.append((weakref.ref(alias), (like.storage_offset(), like.shape, like.stride())))


class Cell:
    """What is behind one placeholder and its views. Their storage owns it, so it dies with the last of them."""

    def __init__(self, placeholder: torch.Tensor, value: Value, channels_first: bool) -> None:
        storage: Any = placeholder.untyped_storage()
        self.storage, self.holdings, storage.voxboost_cell = weakref.ref(storage), current.holdings, self
        self.strides, self.channels_first = placeholder.stride(), channels_first
        self.is_inference, self.value = placeholder.is_inference(), value
        self.holds_tokens = False  # the placeholder has the value's channels as its last axis
        self.hold(value)
        self.holdings.cells.add(self)
        unrevealed[id(self)] = weakref.ref(self, functools.partial(unrevealed.pop, id(self)))

    def hold(self, value: Value) -> None:
        """In place of the last, which is how an operator writes to a placeholder."""
        self.value.readers.discard(self)
        self.value, self.exposure = value, Exposure()
        value.readers.add(self)
        if value.depth > _DEEPEST:
            fusion.compute(value)

    def is_whole(self, member: torch.Tensor) -> bool:
        is_alike = member.shape == self.value.shape and member.dtype == self.value.dtype
        return is_alike and member.stride() == self.strides and not member.storage_offset()

    def view(self, member: torch.Tensor) -> torch.Tensor | None:
        """The computed value as this view of the placeholder shows it, if strides can express that."""
        if member.dtype != self.value.dtype:
            return None
        whole = fusion.compute(self.value)
        if is_dense(whole, self.channels_first):
            return whole.as_strided(member.shape, member.stride(), whole.storage_offset() + member.storage_offset())
        if not (self.channels_first and is_dense(whole, channels_first=False)):
            return None
        channels, voxels = whole.shape[1], math.prod(whole.shape[2:])

        def parts(offset: int) -> tuple[int, int, int]:
            return offset // (channels * voxels), offset // voxels % channels, offset % voxels

        steps, start = list(map(parts, member.stride())), parts(int(member.storage_offset()))
        for part, extent in ((1, channels), (2, voxels)):
            if start[part] + sum(step[part] * (n - 1) for step, n in zip(steps, member.shape, strict=True)) >= extent:
                return None  # it runs on into the next channel or sample
        offset, *strides = ((n * voxels + voxel) * channels + c for n, c, voxel in (start, *steps))
        return whole.as_strided(member.shape, strides, whole.storage_offset() + offset)

    def reveal(self) -> None:
        with self.holdings.lock, torch.inference_mode(self.is_inference), torch.no_grad():
            storage = torch_storage.follow(self.storage)
            if storage is None or id(self) not in unrevealed:
                return
            torch_storage.fill(storage, self._memory())
            del unrevealed[id(self)], storage.voxboost_cell
            self.holdings.cells.discard(self)
            self.value.readers.discard(self)
            self.exposure.is_revealed = True
            for reference, geometry in self.exposure.aliases:
                if (alias := torch_storage.follow(reference)) is not None:
                    alias.data = alias.new_empty(0).set_(storage, *geometry)
            del self.value

    def _memory(self) -> torch.Tensor:
        """The value in the placeholder's layout, in memory that nothing else uses."""
        self.value.may_be_planar = self.channels_first and self.value.has_one_reader
        x = fusion.compute(self.value)
        if is_dense(x, self.channels_first) and self.value.has_one_reader and torch_storage.can_donate(x):
            return x
        with recorder.step("convert"):
            return _copy(x, self.channels_first)


def _copy(x: torch.Tensor, channels_first: bool) -> torch.Tensor:
    if self_test.has_kernels_for(x):
        with contextlib.suppress(KernelUnavailable):
            return layout.convert(x, channels_first)
    if has_adjacent_channels(x) == channels_first:
        recorder.note_conversion(channels_first, x.nbytes)
        current.holdings.converted_bytes += x.nbytes
    return x.new_empty_strided(x.shape, dense_strides(x.shape, channels_first)).copy_(x)


def create(value: Value, channels_first: bool) -> torch.Tensor:
    """A placeholder with no history."""
    strides = dense_strides(value.shape, channels_first)
    placeholder = torch_storage.hollow(value.shape, strides, value.dtype, value.device)
    Cell(placeholder, value, channels_first)
    return placeholder


def cell_of(x: object) -> Cell | None:
    """None unless it is a placeholder, or a view of one, that is still to be revealed."""
    if not unrevealed or type(x) is torch.nn.Parameter:  # making one of a placeholder reveals that
        return None
    if not (isinstance(x, torch.Tensor) and torch_versions.owns_memory(x)):
        return None
    return getattr(torch_versions.storage_of(x), "voxboost_cell", None)


def cell_in(storage: torch.UntypedStorage) -> Cell | None:
    return getattr(storage, "voxboost_cell", None)


def value_of(x: torch.Tensor) -> Value:
    """Of any batched volume, for a recipe to read."""
    if cell := cell_of(x):
        if cell.is_whole(x):
            return cell.value
        if (view := cell.view(x)) is not None:
            value = Value.of(view)
            value.is_pinned = cell.value.is_pinned = True
            return value
        cell.reveal()
    if has_adjacent_channels(x) and _may_borrow(x):
        return borrowed(x)
    with recorder.step("convert"):
        return Value.of(_copy(x.detach(), channels_first=False))


def _may_borrow(x: torch.Tensor) -> bool:
    """NumPy and other processes write without telling torch. Memory that they may see is shared, or cannot resize."""
    storage = x.untyped_storage()
    return storage.resizable() and not (x.is_cpu and storage.is_shared())


def borrowed(x: torch.Tensor) -> Value:
    """One of the user's tensors, which is copied only if it may change while a recipe still needs it."""
    if not _may_borrow(x):
        return Value.of(x.detach().clone())
    value = Value.of(x.detach())
    value.is_pinned = value.is_borrowed = True
    current.holdings.borrowed.add(value)
    return value


def likeness(x: torch.Tensor) -> torch.Tensor:
    """For rules that look only at shapes and strides: a placeholder as a kernel would find it."""
    if not cell_of(x) or x.dim() != 5:
        return x
    return _channels_last_likeness(x.shape, x.dtype, x.device, x.requires_grad)


@functools.lru_cache(256)
def _channels_last_likeness(shape: Sequence[int], dtype: torch.dtype, device: torch.device, trains: bool) -> Any:
    with torch.inference_mode(False):
        return torch_storage.never_filled(shape, dense_strides(shape, False), dtype, device).requires_grad_(trains)


def stop_borrowing(tensors: Sequence[torch.Tensor] | None = None) -> None:
    """For use before anything may write to these of the user's tensors, or to any."""
    if not (borrowed := current.holdings.borrowed):
        return
    storages = [torch_versions.storage_of(x) for x in tensors or () if torch_versions.owns_memory(x)]
    for value in list(borrowed):
        if tensors is None or any(value.tensor.untyped_storage() is each for each in storages):
            borrowed.discard(value)
            if value.readers:
                value.tensor, value.is_borrowed = value.tensor.clone(), False


def compute(tensors: Sequence[Any]) -> None:
    for cell in filter(None, map(cell_of, tensors)):
        fusion.compute(cell.value)


def reveal(tensors: Sequence[Any]) -> None:
    for cell in filter(None, map(cell_of, tensors)):
        cell.reveal()


def reveal_those_of_other_threads(tensors: Sequence[Any]) -> None:
    """A model that several threads call may keep one in an attribute."""
    for cell in filter(None, map(cell_of, tensors)):
        if cell.holdings is not current.holdings:
            cell.reveal()


def reveal_all() -> None:
    """This thread's, oldest first, so that each is computed from inputs that it no longer shares."""
    with current.holdings.lock:
        for cell in sorted(current.holdings.cells, key=lambda each: each.value.serial):
            cell.reveal()


def reveal_what_can_be() -> None:
    """After an error, which a second one must not hide. The rest stay unreadable, and trouble no later session."""
    with current.holdings.lock:
        for cell in sorted(current.holdings.cells, key=lambda each: each.value.serial):
            with contextlib.suppress(RuntimeError):
                cell.reveal()
            current.holdings.cells.discard(cell)
