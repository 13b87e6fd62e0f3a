"""The tensors that a model's code holds in place of our values.

A placeholder is a plain tensor with stock's shape and strides, whose storage has no memory yet. Revealing it fills that
storage, so it and all its views become exactly what stock would have given. Until then, nothing can read it by mistake.
"""

import contextlib
import functools
import math
import threading
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from voxboost.core import torch_storage, torch_versions
from voxboost.core.geometry import dense_strides, has_adjacent_channels, is_dense, viewed
from voxboost.ir.copies import COPY
from voxboost.ir.graphs import reachable
from voxboost.pending import borrowing, computing
from voxboost.pending.lazy import Lazy

_DEEPEST = 256  # values in a chain. It bounds the time to make a plan.
_MOST_BYTES_AFTER_INTERRUPT = 64 << 20  # of values, which take a fraction of a second
MOST_WAITING_BYTES = 32 << 20  # of inputs that only pending values keep alive, before those are looked at


class Shown(NamedTuple):
    """How a result reaches the model's code."""

    channels_first: bool
    rank: int = 5
    waits: bool = True  # as a placeholder, or else it is computed at once


class _Holdings:
    """One thread's."""

    def __init__(self) -> None:
        self.lock = threading.RLock()  # held while it works on its values
        self.cells: dict[int, weakref.ref[Cell]] = {}  # by their ids
        self.taken_bytes = 0  # of the tensors that have become inputs since `_bound_what_waits` last looked
        self.converted_bytes = 0  # ever, by copies between layouts

    def alive(self) -> list["Cell"]:
        return [cell for reference in list(self.cells.values()) if (cell := reference())]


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

    def __init__(self, placeholder: torch.Tensor, value: Lazy, channels_first: bool) -> None:
        storage: Any = placeholder.untyped_storage()
        self.storage, self.holdings, storage.voxboost_cell = weakref.ref(storage), current.holdings, self
        self.channels_first, self._geometries = channels_first, _geometries(value.shape, channels_first)
        self.is_inference, self.value, self.exposure = placeholder.is_inference(), value, Exposure()
        self.holds_tokens = False  # the placeholder has the value's channels as its last axis
        self.masked: list[tuple[weakref.ref[torch.Tensor], type]] = []  # it and its views, with the class from `masks`
        self.is_filled = False
        value.readers.append(weakref.ref(self))
        for cells in (unrevealed, self.holdings.cells):  # a callback that is not Python's cannot swallow Ctrl-C
            cells[id(self)] = weakref.ref(self, functools.partial(cells.pop, id(self)))

    def hold(self, value: Lazy) -> None:
        """In place of the last, which is how an operator writes to a placeholder."""
        self._read(value)
        self.exposure = Exposure()
        _bound_what_waits(value)

    def _read(self, value: Lazy) -> None:
        value.readers.append(weakref.ref(self))
        before, self.value = self.value, value
        before.readers.remove(weakref.ref(self))

    def is_whole(self, member: torch.Tensor) -> bool:
        return member.dim() == 5 and self.shows_whole(member)

    def shows_whole(self, member: torch.Tensor) -> bool:
        """As a volume, or as the image or the line that it is."""
        is_alike = (member.shape, member.stride()) in self._geometries.values()
        return is_alike and member.dtype == self.value.dtype and not member.storage_offset()

    def view(self, member: torch.Tensor) -> torch.Tensor | None:
        """The computed value as this view of the placeholder shows it, if strides can express that."""
        if member.dtype != self.value.dtype:
            return None
        whole = computing.compute(self.value)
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

    def prepare(self) -> None:
        """Makes its value one that will have the placeholder's layout, in memory that nothing else uses."""
        if self.value.primitive is COPY and self.value.attributes == self.channels_first and self.value.has_one_reader:
            return
        if not self._can_donate():
            self._read(copied(self.value, self.channels_first))

    def _can_donate(self) -> bool:
        x = self.value.tensor
        is_own = x is not None and self.value.has_one_reader
        return is_own and is_dense(x, self.channels_first) and torch_storage.can_donate(x)

    def fill(self, storage: torch.UntypedStorage) -> None:
        """Once the value that `prepare` made is computed."""
        if not self._can_donate():  # a kernel has written it over an input
            self._read(copied(self.value, self.channels_first))
        memory, self.is_filled = computing.compute(self.value), True
        torch_storage.fill(storage, memory)
        self.unmask()
        del unrevealed[id(self)], storage.voxboost_cell  # type: ignore[attr-defined]
        self.holdings.cells.pop(id(self), None)
        self.exposure.is_revealed = True
        for reference, geometry in self.exposure.aliases:
            if (alias := torch_storage.follow(reference)) is not None:
                alias.data = alias.new_empty(0).set_(storage, *geometry)
        del self.value

    def unmask(self) -> None:
        while self.masked:
            reference, mask = self.masked.pop()
            if type(member := torch_storage.follow(reference)) is mask:  # unless another subclass has claimed it
                member.__class__ = torch.Tensor

    def reveal(self) -> None:
        _reveal([self])


@functools.lru_cache(256)
def _geometries(shape: Sequence[int], channels_first: bool) -> dict[int, tuple[Sequence[int], Sequence[int]]]:
    """A dense volume's shape and strides, for each rank that `viewed` can give it."""
    strides = dense_strides(shape, channels_first)
    ranks = [rank for rank in (5, 4, 3) if math.prod(shape[rank - 1 : 4]) == 1]
    return {rank: ((*shape[: rank - 1], shape[4]), (*strides[: rank - 1], strides[4])) for rank in ranks}


def _reveal(cells: Sequence[Cell]) -> None:
    """They are one thread's, and all in inference mode or none. They share a plan."""
    first = cells[0]
    is_in_mode = first.is_inference == torch.is_inference_mode_enabled()
    mode = contextlib.nullcontext() if is_in_mode else torch.inference_mode(first.is_inference)
    with first.holdings.lock, mode, torch.no_grad(), torch_versions.without_function_modes():
        storages = {cell: torch_storage.follow(cell.storage) for cell in cells if not cell.is_filled}
        alive = [cell for cell, storage in storages.items() if storage is not None]
        for cell in alive:
            cell.prepare()
        computing.compute_all([cell.value for cell in alive])
        for cell in alive:
            cell.fill(storages[cell])


def copied(value: Lazy, channels_first: bool) -> Lazy:
    if value.shape[1] > 1 and (value.is_pending or has_adjacent_channels(value.values())) == channels_first:
        current.holdings.converted_bytes += math.prod(value.shape) * value.dtype.itemsize
    return value.then(COPY, channels_first)


def create(value: Lazy, shown: Shown) -> torch.Tensor:
    """A placeholder with no history, or unless it waits, the tensor itself."""
    channels_first, rank, waits = shown
    if not waits:
        y = computing.compute(copied(value, channels_first))
        y.data = viewed(y.detach(), rank)
        return y
    placeholder = torch_storage.hollow(*_geometries(value.shape, channels_first)[rank], value.dtype, value.device)
    Cell(placeholder, value, channels_first)
    _bound_what_waits(value)
    return placeholder


def _bound_what_waits(newest: Lazy) -> None:
    """Computes the values that keep more memory alive than they will take, as a loop over frames leaves them."""
    if newest.depth > _DEEPEST:
        computing.compute(newest)
    holdings = current.holdings
    if holdings.taken_bytes < MOST_WAITING_BYTES:
        return
    holdings.taken_bytes, values = 0, [cell.value for cell in holdings.alive()]
    in_use = {*values, *reachable([newest])}
    for value in values:
        if value.is_pending and value not in newest.inputs and value is not newest:
            kept = [each for each in reachable([value]) if not (each.is_pending or each in in_use)]
            if sum(map(_bytes_of, kept)) > 2 * _bytes_of(value):
                del kept
                computing.compute(value)


def _bytes_of(value: Lazy) -> int:
    return math.prod(value.shape) * value.dtype.itemsize


def waiting_bytes() -> int:
    """Of this thread's placeholders."""
    return sum(_bytes_of(cell.value) for cell in current.holdings.alive())


def cell_of(x: object) -> Cell | None:
    """None unless it is a placeholder, or a view of one, that is still to be revealed."""
    if not unrevealed or type(x) is torch.nn.Parameter:  # making one of a placeholder reveals that
        return None
    if not (isinstance(x, torch.Tensor) and torch_versions.has_storage(x)):
        return None
    return getattr(torch_versions.storage_of(x), "voxboost_cell", None)


def cell_in(storage: torch.UntypedStorage) -> Cell | None:
    return getattr(storage, "voxboost_cell", None)


def value_of(x: torch.Tensor, waits: bool = True) -> Lazy:
    """Of any batch of volumes, images or lines, as the input of a value that `waits` or is computed at once."""
    value = _value_of(x, waits)
    if value.tensor is not None:
        current.holdings.taken_bytes += _bytes_of(value)
    return value


def _value_of(x: torch.Tensor, waits: bool) -> Lazy:
    if cell := cell_of(x):
        if cell.shows_whole(x):
            return cell.value
        if (view := cell.view(viewed(x.detach(), 5))) is not None:
            value = Lazy.of(view)
            value.is_pinned = cell.value.is_pinned = True
            return value
        cell.reveal()
    volume = viewed(x.detach(), 5) if x.dim() != 5 else x
    geometry, is_adjacent = (volume.shape, volume.stride()), has_adjacent_channels(volume)
    if is_adjacent:
        return borrowing.borrowed(x, waits, *geometry)
    is_late = waits and borrowing.loans.is_trusting
    value = copied(borrowing.borrowed(x, is_late, *geometry), channels_first=False)
    if waits and not is_late:  # the conversion is the copy
        computing.compute(value)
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


def compute(tensors: Sequence[Any]) -> None:
    computing.compute_all([cell.value for cell in filter(None, map(cell_of, tensors))])


def reveal_cells(cells: Iterable[Cell]) -> None:
    groups: dict[Any, list[Cell]] = {}
    for cell in dict.fromkeys(cells):
        groups.setdefault((cell.holdings, cell.is_inference), []).append(cell)
    for group in groups.values():
        _reveal(group)


def reveal(tensors: Sequence[Any]) -> None:
    reveal_cells(filter(None, map(cell_of, tensors)))


def reveal_those_of_other_threads(tensors: Sequence[Any]) -> None:
    """A model that several threads call may keep one in an attribute."""
    reveal_cells(cell for cell in map(cell_of, tensors) if cell and cell.holdings is not current.holdings)


def reveal_all() -> None:
    """This thread's."""
    reveal_cells(current.holdings.alive())


def reveal_what_can_be(is_urgent: bool) -> None:
    """After an error, which a second one must not hide. The rest stay unreadable, and trouble no later session."""
    with current.holdings.lock:
        for cell in current.holdings.alive():
            if not cell.is_filled:
                work = sum(_bytes_of(each) for each in reachable([cell.value]) if each.is_pending)
                with contextlib.suppress(RuntimeError):
                    if not (is_urgent and work > _MOST_BYTES_AFTER_INTERRUPT):
                        cell.reveal()
            if not cell.is_filled:
                cell.value.become(computing.LOST, None)
            current.holdings.cells.pop(id(cell), None)
