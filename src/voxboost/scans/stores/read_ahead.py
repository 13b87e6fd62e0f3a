"""Keeps more of a chunk than was asked for, where chunks are planes or strips that each read would decode again."""

from collections.abc import Callable, Sequence

import numpy

from voxboost.blocks import boxes
from voxboost.blocks.boxes import Box

_BYTES = 1 << 28
_KEPT = 2  # for the sweep, and for the measuring that follows it
_WASTEFUL = 4  # a chunk's side over that of a box


class ReadAhead:
    def __init__(
        self, read: Callable[[Box], numpy.ndarray], size: Sequence[int], chunks: Sequence[int], voxel_bytes: int
    ) -> None:
        """`read` gives [channels, D, H, W]."""
        self._read, self._size, self._chunks, self._most_voxels = read, size, chunks, _BYTES // voxel_bytes
        self._kept: list[tuple[Box, numpy.ndarray]] = []

    def read(self, box: Box) -> numpy.ndarray:
        """The caller must not change it."""
        place = next((i for i, (held, _) in enumerate(self._kept) if boxes.shared(held, box) == box), None)
        if place is not None:
            self._kept.append(self._kept.pop(place))
        elif (wider := self._widened(box)) == box:
            return self._read(box)
        else:
            del self._kept[: 1 - _KEPT]
            self._kept.append((wider, self._read(wider)))
        held, values = self._kept[-1]
        return values[(slice(None), *boxes.within(held, box))]

    def _widened(self, box: Box) -> Box:
        """The next box is most likely to follow along this one's shortest side, or else along the last axis."""
        sides = boxes.size_of(box)
        for axis in sorted(range(3), key=lambda axis: (sides[axis], -axis)):
            part, side = box[axis], sides[axis]
            if min(self._chunks[axis], self._size[axis]) >= _WASTEFUL * side:
                room = part.start + side * max(self._most_voxels // boxes.voxels(box), 1)
                stop = min(boxes.rounded_up(part.stop, self._chunks[axis]), self._size[axis], room)
                box = (*box[:axis], slice(part.start, stop), *box[axis + 1 :])
        return box
