"""Finds the scans of a cohort whose evidence decides an orientation."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

from voxboost.scans import formats
from voxboost.scans.cases import Case
from voxboost.scans.orientation.choice import Choice
from voxboost.scans.pipeline import Pipeline
from voxboost.scans.scan import Scan


class Witnesses:
    """They come in a fixed order, so that every rank and every resumed run decides the same."""

    def __init__(
        self, pipeline: Pipeline, cases: Sequence[Case], voxel_size: Sequence[float] | None, tell: Callable[[str], None]
    ) -> None:
        self._pipeline, self._cases, self._voxel_size, self._tell = pipeline, cases, voxel_size, tell
        self._keys: dict[int, tuple[str, str] | None] = {}  # by the case's place

    def choice_for(self, case: Case, scan: Scan) -> Choice:
        chooser = self._pipeline.chooser
        return chooser.known(scan.grid) or chooser.choose(scan, self._stored_like(case, scan), self._tell)

    def _stored_like(self, own: Case, scan: Scan) -> Iterator[Scan]:
        pipeline, key = self._pipeline, self._pipeline.chooser.key(scan.grid)
        for place in _far_apart(len(self._cases)):
            case, other = self._cases[place], None
            with contextlib.suppress(ValueError, OSError):  # it will fail in its own turn
                if case is own:
                    other = scan
                elif self._key_of(place) == key:
                    read = pipeline.read(case, self._voxel_size)
                    pipeline.check(case, len(read.voxels), read.grid)
                    other = read
            if other:
                yield other

    def _key_of(self, place: int) -> tuple[str, str] | None:
        if place not in self._keys:
            self._keys[place] = None
            grid, _ = self._pipeline.recipe.reading(formats.read_grid(self._cases[place].sources[0]))
            self._keys[place] = self._pipeline.chooser.key(grid)
        return self._keys[place]


def _far_apart(count: int) -> list[int]:
    """Every place, with the ends first and then ever finer steps. Neighbours often share a fault."""
    steps = [1 << power for power in reversed(range(count.bit_length()))]
    return list(
        dict.fromkeys([0, count - 1, count // 2, *(place for step in steps for place in range(0, count, step))])
    )
