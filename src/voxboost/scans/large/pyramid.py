"""A result's arrays: the full one, and ever coarser ones until the last is small enough to look at."""

import functools
import itertools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numcodecs
import numpy
import zarr

from voxboost.blocks import boxes, tasks
from voxboost.blocks.boxes import Box
from voxboost.blocks.workers import Report
from voxboost.scans.large.journal import Journal, step_of

_COARSEST = 256  # voxels along the last level's longest side
_TASK_VOXELS = 512  # along each axis, or the next multiple of a chunk
_COMPRESSION: dict[str, Any] = {"cname": "zstd", "clevel": 1}


class Pyramid(NamedTuple):
    folder: Path
    channels: tuple[int, ...]  # none for labels
    size: Sequence[int]
    chunks: Sequence[int]
    factors: Sequence[Sequence[int]]  # by which each level is coarser than the first

    def size_at(self, level: int) -> list[int]:
        return [-(-length // factor) for length, factor in zip(self.size, self.factors[level], strict=True)]

    def create(self, dtype: numpy.dtype, axes: str, ome_version: str) -> None:
        """As a group that no viewer takes for an image, until its metadata is added."""
        options: dict[str, Any]
        if ome_version == "0.4":
            keys = {"name": "v2", "separator": "/"}
            options = {"compressors": numcodecs.Blosc(**_COMPRESSION), "chunk_key_encoding": keys}
        else:
            names = [*"c" * len(self.channels), *axes]
            options = {"compressors": zarr.codecs.BloscCodec(**_COMPRESSION), "dimension_names": names}
        store = zarr.storage.LocalStore(self.folder)
        group = zarr.create_group(store, zarr_format=2 if ome_version == "0.4" else 3, overwrite=True)
        for level in range(len(self.factors)):
            size = self.size_at(level)
            chunks = (*[1] * len(self.channels), *map(min, self.chunks, size))
            group.create_array(str(level), shape=(*self.channels, *size), dtype=dtype, chunks=chunks, **options)

    def array(self, level: int) -> Any:
        return zarr.open_array(zarr.storage.LocalStore(self.folder / str(level)), mode="r+")

    def write(self, level: int, box: Box, values: numpy.ndarray) -> list[Path]:
        """Whole chunks. Gives their files, which are on the disk by then."""
        array, index = self.array(level), (*boxes.whole(self.channels), *box)
        array[index] = values
        numbers = [
            range(part.start // side, -(-part.stop // side)) for part, side in zip(index, array.chunks, strict=True)
        ]
        keys = map(array.metadata.encode_chunk_key, itertools.product(*numbers))
        paths = list(filter(Path.exists, (self.folder / str(level) / key for key in keys)))  # blank ones are not stored
        for path in paths:
            with open(path, "rb+") as file:
                os.fsync(file.fileno())
        return paths

    def is_there(self) -> bool:
        places = (self.folder, *(self.folder / str(level) for level in range(len(self.factors))))
        return all(any((place / name).exists() for name in ("zarr.json", ".zgroup", ".zarray")) for place in places)

    def clear_partial(self) -> None:
        """What Zarr was writing when a process was killed."""
        for path in self.folder.rglob("*.partial"):
            path.unlink(missing_ok=True)

    def tasks(self, level: int) -> list[Box]:
        shape = [boxes.rounded_up(_TASK_VOXELS, side) for side in self.chunks]
        return list(boxes.pieces(boxes.whole(self.size_at(level)), shape))

    def shrink(self, journal: Journal, level: int, task: Box, report: Report) -> None:
        """Makes a part of this level from the one before."""
        if journal.has(step := step_of(f"level{level}", task)):
            return
        finer, pieces, written = self.array(level - 1), list(boxes.pieces(task, self.chunks)), []
        steps = [own // before for own, before in zip(self.factors[level], self.factors[level - 1], strict=True)]
        for number, box in enumerate(pieces, 1):
            with tasks.blaming(f"block {boxes.shown(box)} of the pyramid's level {level}"):
                source = tuple(
                    slice(part.start * step, part.stop * step) for part, step in zip(box, steps, strict=True)
                )
                corners = list(_corners(finer[(..., *source)], steps))
                journal.check_wanted()
                written += self.write(level, box, numpy.mean(corners, 0) if self.channels else _commonest(corners))
            report(number / len(pieces))
        journal.save(step, written)

    def sampled(self, box: Box) -> list[numpy.ndarray]:
        """Along each axis, the voxels of a box that lie in the middle of one of the coarsest level."""
        sides = zip(self.size, self.factors[-1], strict=True)
        middles = [numpy.minimum(numpy.arange(0, length, factor) + factor // 2, length - 1) for length, factor in sides]
        return [each[(each >= part.start) & (each < part.stop)] for each, part in zip(middles, box, strict=True)]


def factors_for(size: Sequence[int], spacing: Sequence[float]) -> list[list[int]]:
    """Thick slices are kept until the other axes have caught up with them."""
    levels = [[1, 1, 1]]
    while any(length > _COARSEST * factor for length, factor in zip(size, levels[-1], strict=True)):
        sides = [
            factor * each if length > factor else numpy.inf
            for factor, each, length in zip(levels[-1], spacing, size, strict=True)
        ]
        levels.append(
            [factor * (2 if side < 2 * min(sides) else 1) for factor, side in zip(levels[-1], sides, strict=True)]
        )
    return levels


def _corners(values: numpy.ndarray, steps: Sequence[int]) -> Iterator[numpy.ndarray]:
    """The voxels that fall into one of the next level. An odd length repeats its last."""
    lacking = [(0, -length % step) for length, step in zip(values.shape[-3:], steps, strict=True)]
    values = numpy.pad(values, [(0, 0)] * (values.ndim - 3) + lacking, "edge")
    for z, y, x in itertools.product(*map(range, steps)):
        yield values[..., z :: steps[0], y :: steps[1], x :: steps[2]].copy()


def _commonest(corners: Sequence[numpy.ndarray]) -> numpy.ndarray:
    best, most = corners[0], numpy.zeros(corners[0].shape, numpy.uint8)
    for number, own in enumerate(corners):
        votes = functools.reduce(numpy.add, ((own == other).view(numpy.uint8) for other in corners[number:]))
        best, most = numpy.where(votes > most, own, best), numpy.maximum(votes, most)
    return best
