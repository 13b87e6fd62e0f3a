"""Slides a patch over a volume, and keeps only the slab of blended results that is still open."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from voxboost.jit import buffers
from voxboost.windows.crew import ALONE, Crew
from voxboost.windows.ensemble import Ensemble
from voxboost.windows.tiling import Tiling

Progress = Callable[[int, int], None]  # windows done, and windows in all

_CHUNK_PLANES = 4


class Sweep(NamedTuple):
    ensemble: Ensemble
    tiling: Tiling
    mirror: Sequence[int] = ()
    progress: Progress | None = None
    crew: Crew = ALONE  # its ranks take the windows in turn, and only the first gets the results
    earlier_labels: Sequence[int] = ()  # in a cascade, the volume's last channel, which becomes one for each of these


def axis_first(axis: int) -> list[int]:
    return [axis, *(other for other in range(3) if other != axis)]


def finished_planes(sweep: Sweep, volume: torch.Tensor, axis: int) -> Iterator[torch.Tensor]:
    """Float32 logits for [channels, D, H, W], a few planes across `axis` at a time: [planes, ·, ·, classes]."""
    ensemble, tiling, crew, order = sweep.ensemble, sweep.tiling, sweep.crew, axis_first(axis)
    size, rows = [volume.shape[1 + each] for each in order], tiling.starts[axis]
    weights = tiling.weights.to(ensemble.device).permute(order).contiguous()
    slab, visited = _OpenSlab([min(len(weights), size[0]), *size[1:]], ensemble.device), 0
    for row, next_row in zip(rows, [*rows[1:], size[0]], strict=True):
        for corner in itertools.product([row], *(tiling.starts[each] for each in order[1:])):
            inside, target = _overlap(corner, weights.shape, size)
            slab.add_weights(target, weights[inside])
            if visited % crew.size == crew.rank:
                patch = volume.new_full((len(volume), *tiling.weights.shape), tiling.fill, dtype=torch.float32)
                _moved(patch, order)[(slice(None), *inside)] = _moved(volume, order)[(slice(None), *target)]
                if sweep.earlier_labels:
                    patch = one_hot(patch, sweep.earlier_labels)
                for first, share, features in ensemble.features(patch, sweep.mirror):
                    slab.make_room(ensemble.feature_count)
                    slab.add(target, first, features.permute(*order, 3)[inside], weights[inside], share)
                    del features
            visited += 1
            if sweep.progress:
                sweep.progress(visited, tiling.windows)
        counts, heads = zip(*crew.meet((slab.sums.shape[-1], ensemble.heads_summary)), strict=True)
        if len(set(heads) - {None}) > 1:
            raise ValueError("the model's last layer differs from window to window, so ranks cannot share a scan")
        slab.make_room(max(counts))  # for a rank that has had no window yet
        for sums, total_weight in slab.take(max(row, 0), next_row):
            sums = crew.total(sums)
            if crew.rank == 0:
                yield ensemble.logits(torch.div(sums, total_weight, out=buffers.beside(sums, sums.shape)))


def one_hot(volume: torch.Tensor, labels: Sequence[int]) -> torch.Tensor:
    return torch.cat([volume[:-1], volume[-1] == volume.new_tensor(labels).view(-1, 1, 1, 1)])


def _moved(volume: torch.Tensor, order: Sequence[int]) -> torch.Tensor:
    return volume.permute(0, *(1 + each for each in order))


def _overlap(corner: Sequence[int], patch: Sequence[int], size: Sequence[int]) -> tuple[tuple[slice, ...], ...]:
    """What a window shares with the volume, counted in the window and in the volume."""
    target = tuple(slice(max(at, 0), min(at + side, end)) for at, side, end in zip(corner, patch, size, strict=True))
    return tuple(slice(part.start - at, part.stop - at) for part, at in zip(target, corner, strict=True)), target


class _OpenSlab:
    """Weighted sums for as many planes as a patch has, in a ring."""

    def __init__(self, size: Sequence[int], device: torch.device) -> None:
        self._weights = torch.zeros(*size, dtype=torch.float32, device=device)
        self.sums = self._weights.new_zeros(*size, 0)

    def make_room(self, features: int) -> None:
        if features > (known := self.sums.shape[-1]):
            before, self.sums = self.sums, buffers.beside(self.sums, (*self._weights.shape, features)).zero_()
            self.sums[..., :known] = before

    def _runs(self, start: int, stop: int, longest: int) -> Iterator[tuple[slice, slice]]:
        """Neighbouring planes, counted in the ring and from `start`."""
        at, planes = start, len(self.sums)
        while at < stop:
            length = min(stop - at, planes - at % planes, longest)
            yield slice(at % planes, at % planes + length), slice(at - start, at - start + length)
            at += length

    def add(
        self, target: Sequence[slice], first: int, values: torch.Tensor, weights: torch.Tensor, share: float
    ) -> None:
        for ring, own in self._runs(target[0].start, target[0].stop, len(self.sums)):
            sums = self.sums[ring, target[1], target[2], first : first + values.shape[-1]]
            sums.addcmul_(values[own], weights[own, :, :, None], value=share)

    def add_weights(self, target: Sequence[slice], weights: torch.Tensor) -> None:
        for ring, own in self._runs(target[0].start, target[0].stop, len(self.sums)):
            self._weights[ring, target[1], target[2]] += weights[own]

    def take(self, start: int, stop: int) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """The sums and the weights of these planes, whose places are then free."""
        for ring, _ in self._runs(start, stop, _CHUNK_PLANES):
            yield self.sums[ring], self._weights[ring, :, :, None]
            self.sums[ring], self._weights[ring] = 0, 0


def all_logits(sweep: Sweep, volume: torch.Tensor, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """[classes, D, H, W], for callers that insist on holding it."""
    result, done = None, 0
    for planes in finished_planes(sweep, volume, 0):
        if result is None:
            result = torch.empty(planes.shape[-1], *volume.shape[1:], dtype=dtype, device=device)
        result[:, done : done + len(planes)] = planes.permute(3, 0, 1, 2)
        done += len(planes)
    assert result is not None
    return result
