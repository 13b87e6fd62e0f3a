"""Boxes of voxels, as a slice for each axis."""

import itertools
import math
from collections.abc import Iterator, Sequence

Box = tuple[slice, ...]


def whole(size: Sequence[int]) -> Box:
    return tuple(slice(0, length) for length in size)


def size_of(box: Box) -> tuple[int, ...]:
    return tuple(part.stop - part.start for part in box)


def voxels(box: Box) -> int:
    return math.prod(size_of(box))


def shared(first: Box, second: Box) -> Box | None:
    box = tuple(slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(first, second, strict=True))
    return box if min(size_of(box)) > 0 else None


def around(boxes: Sequence[Box]) -> Box:
    return tuple(
        slice(min(part.start for part in parts), max(part.stop for part in parts)) for parts in zip(*boxes, strict=True)
    )


def within(outer: Box, box: Box) -> Box:
    """`box`, counted from the corner of `outer`."""
    return tuple(slice(part.start - own.start, part.stop - own.start) for own, part in zip(outer, box, strict=True))


def pieces(box: Box, shape: Sequence[int]) -> Iterator[Box]:
    """Its parts in a grid of that shape, which starts at the volume's corner."""
    return itertools.product(*map(cuts, box, shape))


def cuts(part: slice, side: int) -> list[slice]:
    starts = range(part.start - part.start % side, part.stop, side)
    return [slice(max(start, part.start), min(start + side, part.stop)) for start in starts]


def shown(box: Box) -> str:
    return f"[{', '.join(f'{part.start}:{part.stop}' for part in box)}]"


def rounded_up(length: int, step: int) -> int:
    return -(-length // step) * step
