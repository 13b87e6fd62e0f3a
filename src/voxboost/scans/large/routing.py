"""Which scans go block by block."""

import contextlib
import functools
import importlib.util
import math
import os
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from voxboost.scans import formats, origins, receipts
from voxboost.scans.cases import Agenda, Case
from voxboost.scans.formats import names
from voxboost.scans.recipes import Recipe
from voxboost.scans.scan import MOST_VOXELS
from voxboost.scans.stores.description import Selection

_LARGE_TIFF = 1 << 27  # voxels
_STORES = "OME-Zarr, HDF5, MRC and TIFF"


class Wishes(NamedTuple):
    """The options that only such scans take."""

    selection: Selection = Selection()
    as_image: bool = False
    block: Sequence[int] | None = None

    def flags(self) -> list[str]:
        given: dict[str, Any] = {**self.selection._asdict(), "as-image": self.as_image or None, "block": self.block}
        return [f"--{name}" for name, value in given.items() if value is not None]


class Routing(NamedTuple):
    recipe: Recipe
    wishes: Wishes
    extras: Collection[str]
    most_voxels: int
    overwrite: bool

    def _is_too_large(self, case: Case) -> bool:
        return _voxels(case) > max(self.most_voxels, MOST_VOXELS)

    def ending_for(self, case: Case) -> str | None:
        """Of its result in a folder, unless that is the ordinary one."""
        if _is_tiff(case):
            return ".tif" if self.wishes.flags() or self._is_too_large(case) else None
        endings = names.store_endings(case.files[0])
        return (".mrc" if endings == names.MRC else ".ome.zarr") if endings else None

    def sorted_out(self, agenda: Agenda) -> tuple[Agenda, list[Case]]:
        """What is read whole, and what goes block by block."""
        whole, large, failures = list[Case](), list[Case](), list(agenda.failures)
        for case in agenda.cases:
            try:
                (large if self._takes(case) else whole).append(case)
            except ValueError as error:
                failures.append(str(error))
        return Agenda(whole, agenda.notes, failures), large

    def _takes(self, case: Case) -> bool:
        """It raises for a scan that can go neither way."""
        is_for_blocks = case.labels.name.lower().endswith(names.LARGE_LABELS)
        needs_blocks = is_for_blocks and names.ending(case.labels) not in names.TIFF
        if not _is_tiff(case) and not all(map(names.store_endings, case.files)):
            if any(map(names.store_endings, case.files)):
                raise ValueError(f"{case.title}: its channels are in different formats")
            if needs_blocks:
                raise ValueError(
                    f"cannot write {case.labels}: that is for {_STORES}. Other labels can be {', '.join(names.LABELS)}"
                )
            if flags := self.wishes.flags():
                raise ValueError(f"{case.title}: {flags[0]} is only for {_STORES}")
            return False
        is_free = _is_tiff(case) and not (needs_blocks or self.wishes.flags() or self._is_too_large(case))
        if is_free and not (is_for_blocks and self._prefers_blocks(case)):
            return False
        if not is_for_blocks:
            raise ValueError(f"cannot write {case.labels}: {case.title} goes block by block, into .zarr, .tif or .mrc")
        if extras := sorted(set(self.extras) - {"pkl"}):
            advice = "" if extras == ["masks"] else ". --as-image writes the network's own values"
            raise ValueError(f"{case.title} goes block by block, which --{extras[0]} is not for{advice}")
        return True

    def _prefers_blocks(self, case: Case) -> bool:
        """A stack that fits in memory, but only just. A result stays with the way that made it."""
        if (receipt := receipts.read(case)) and os.path.exists(case.labels):
            return receipts.LARGE in receipt.outputs and not (self.extras and self.overwrite)
        return _voxels(case) > _LARGE_TIFF and not self.extras and not self.recipe.why_whole and _has_libraries()


def _is_tiff(case: Case) -> bool:
    return all(isinstance(each, Path) and names.ending(each) in names.TIFF for each in case.sources)


def _voxels(case: Case) -> int:
    return _voxels_in(case.files[0].absolute(), tuple(origins.describe(case.files[:1])))


@functools.lru_cache(maxsize=1 << 16)
def _voxels_in(stack: Path, state: object) -> int:
    with contextlib.suppress(ValueError):  # reading it will say why
        grid = formats.read_grid(stack)
        return 0 if grid.is_picture else math.prod(grid.stored_axes.values())
    return 0


def _has_libraries() -> bool:
    return all(map(importlib.util.find_spec, ("zarr", "yaozarrs", "mrcfile")))
