"""Slides a patch over a volume, and keeps only the slab of blended results that is still open."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from voxboost.core import devices
from voxboost.plan import allocation
from voxboost.windows import patches, transfers
from voxboost.windows.crew import ALONE, Crew
from voxboost.windows.ensemble import Ensemble, Pass
from voxboost.windows.patches import Voxels
from voxboost.windows.slab import Box, OpenSlab
from voxboost.windows.tiling import Tiling

Progress = Callable[[int, int], None]  # windows done, and windows in all

_CHUNK_PLANES = 4
_GPU_CHUNK_VOXELS = 1 << 19  # where that is more, since each chunk costs a dozen launches
_TURN_PLANES = 64  # that a fold may cover before the next is loaded, where a patch has fewer


class Sweep(NamedTuple):
    ensemble: Ensemble
    tiling: Tiling
    mirror: Sequence[int] = ()
    progress: Progress | None = None
    crew: Crew = ALONE  # its ranks take the windows in turn, and only the first gets the results
    earlier_labels: Sequence[int] = ()  # in a cascade, the volume's last channel, which becomes one for each of these
    blends_on_host: bool = False  # which leaves a GPU only the network


def axis_first(axis: int) -> list[int]:
    return [axis, *(other for other in range(3) if other != axis)]


def finished_planes(sweep: Sweep, volume: Voxels, axis: int, region: Box | None = None) -> Iterator[torch.Tensor]:
    """Float32 logits for [channels, D, H, W], a few planes across `axis` at a time: [planes, ·, ·, classes].

    Those of a `region` come from the same windows as the whole volume's would, added in the same order.
    """
    region = region or [slice(0, length) for length in volume.shape[1:]]
    ensemble, tiling, crew, order = sweep.ensemble, sweep.tiling.within(region), sweep.crew, axis_first(axis)
    size, rows = [region[each].stop - region[each].start for each in order], tiling.starts[axis]
    patch = [tiling.weights.shape[each] for each in order]
    at_once = max(_CHUNK_PLANES, _GPU_CHUNK_VOXELS // (size[1] * size[2]) if devices.is_cuda(ensemble.device) else 0)
    turns = ensemble.turns(sweep.mirror, tiling.windows // crew.size)
    planes = max(patch[0], _TURN_PLANES) if len(turns) > 1 else patch[0]
    work = _Workspace(sweep, volume, region, order, planes, sum(map(len, turns)))
    pace = transfers.Pace(ensemble.device)
    bands, visited, steps = _bands(rows, planes - patch[0]), 0, 0
    for band, next_row in zip(bands, [*(each[0] for each in bands[1:]), size[0]], strict=True):
        corners = itertools.product(band, *(tiling.starts[each] for each in order[1:]))
        windows = [patches.overlap(corner, patch, size) for corner in corners]
        for passes, (number, (inside, target)) in itertools.product(turns, enumerate(windows, visited)):
            if passes is turns[0]:
                work.slab.add_weights(target, inside)
            if number % crew.size == crew.rank:
                work.add_window(passes, target, inside)
                pace.end_window()
            steps += 1
            if sweep.progress and steps % len(turns) == 0:
                sweep.progress(steps // len(turns), tiling.windows)
        visited += len(windows)
        if crew.size > 1:
            work.with_room(functools.partial(work.slab.make_room, _agreed_features(crew, ensemble)))
        for sums, total_weight in work.slab.take(max(band[0], 0), next_row, at_once):
            sums = crew.total(sums)
            if crew.rank == 0:
                yield transfers.or_on_host(functools.partial(_logits, ensemble, total_weight), sums)


def _bands(rows: Sequence[int], reach: int) -> list[list[int]]:
    """Groups the rows of windows that are open together: those that start within `reach` of the first."""
    bands: list[list[int]] = []
    for row in rows:
        if bands and row - bands[-1][0] <= reach:
            bands[-1].append(row)
        else:
            bands.append([row])
    return bands


class _Workspace:
    """The volume and the slab, which stay on the network's device for as long as that has room for them."""

    def __init__(self, sweep: Sweep, volume: Voxels, region: Box, order: list[int], planes: int, passes: int) -> None:
        """The slab has that many `planes` of the region, and each window is the mean of that many `passes`."""
        self._sweep, self._region, self._order, self._share = sweep, region, order, 1 / passes
        self._given = self._volume = volume
        device, size = sweep.ensemble.device, [region[each].stop - region[each].start for each in order]
        bell = sweep.tiling.weights.permute(order).contiguous()
        self._is_on_device = devices.is_gpu(device) and not sweep.blends_on_host
        if self._is_on_device:
            try:
                self.slab = OpenSlab(size, bell.to(device), planes)
                if isinstance(volume, torch.Tensor) and volume.device != device:
                    self._volume = volume.float().to(device)
                return
            except RuntimeError as error:
                if not devices.is_out_of_memory(error):
                    raise
                self._is_on_device = False
                transfers.note_full()
        self.slab = OpenSlab(size, bell.cpu(), planes)

    def with_room(self, step: Callable[[], None]) -> None:
        """Repeats a step that runs out of memory, for as long as more can be freed."""
        while True:
            try:
                return step()
            except RuntimeError as error:
                if not (devices.is_out_of_memory(error) and self._free_memory()):
                    raise
            torch.cuda.empty_cache()  # cuDNN and cuBLAS allocate outside torch's cache

    def _free_memory(self) -> bool:
        return self._leave_device() or self._sweep.ensemble.drop_graphs()

    def _leave_device(self) -> bool:
        if not self._is_on_device:
            return False
        transfers.note_full()
        self._is_on_device, self._volume = False, self._given
        self.slab.move_to_host()
        return True

    def add_window(self, passes: Sequence[Pass], target: Box, inside: Box) -> None:
        for one in passes:
            self.with_room(functools.partial(self._add_pass, one, target, inside))

    def _add_pass(self, one: Pass, target: Box, inside: Box) -> None:
        """It changes the sums last, so that it can be repeated."""
        ensemble = self._sweep.ensemble
        first, features = ensemble.features(self._patch(target, inside), one)
        self.slab.make_room(ensemble.feature_count)
        self.slab.add(target, inside, first, features.permute(*self._order, 3), self._share)

    def _patch(self, target: Box, inside: Box) -> torch.Tensor:
        """A new one for each pass, since a model may overwrite its input."""
        corner, labels = [0, 0, 0], self._sweep.earlier_labels
        for axis, part, own in zip(self._order, target, inside, strict=True):
            corner[axis] = self._region[axis].start + part.start - own.start
        patch = devices.upload(patches.cut(self._volume, corner, self._sweep.tiling), self._sweep.ensemble.device)
        return one_hot(patch, labels) if labels else patch


def _agreed_features(crew: Crew, ensemble: Ensemble) -> int:
    """A rank that has had no window yet learns the count from the others."""
    counts, heads = zip(*crew.meet((ensemble.feature_count, ensemble.heads_summary)), strict=True)
    if len(set(heads) - {None}) > 1:
        raise ValueError("the model's last layer differs from window to window, so ranks cannot share a scan")
    return max(counts)


def _logits(ensemble: Ensemble, total_weight: torch.Tensor, sums: torch.Tensor) -> torch.Tensor:
    return ensemble.logits(torch.div(sums, total_weight.to(sums.device), out=allocation.beside(sums, sums.shape)))


def one_hot(volume: torch.Tensor, labels: Sequence[int]) -> torch.Tensor:
    return torch.cat([volume[:-1], volume[-1] == devices.upload(torch.tensor(labels), volume.device).view(-1, 1, 1, 1)])


def all_logits(sweep: Sweep, volume: torch.Tensor, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """[classes, D, H, W], for callers that insist on holding it. It is on the CPU if the device has no room."""
    result, done = None, 0
    for planes in finished_planes(sweep, volume, 0):
        if result is None:
            shape = planes.shape[-1], *volume.shape[1:]
            result = transfers.or_on_host(
                functools.partial(_empty_beside, shape), torch.empty(0, dtype=dtype, device=device)
            )
        result[:, done : done + len(planes)] = planes.permute(3, 0, 1, 2)
        done += len(planes)
    assert result is not None
    return result


def _empty_beside(shape: Sequence[int], like: torch.Tensor) -> torch.Tensor:
    return like.new_empty(shape)
