"""Shows a model one window of a scan in several orientations."""

import math
from collections.abc import Iterable, Iterator, Mapping

import torch

from voxboost.scans.orientation.evidence import Entropies, anatomical_axes, in_order_of
from voxboost.scans.prediction import Predictor
from voxboost.scans.scan import Scan
from voxboost.windows import labelling

_CENTRE = dict.fromkeys("RAS", 0.5)
_LEAST_FOREGROUND = 200  # voxels; the entropy of fewer is chance
_SLICE_VOXELS, _LEAST_SLICES = 1 << 19, 16  # that a 2D network is shown, from all through the scan
_ROOM_FOR_ANOTHER = 1.5  # patches along an axis


class Probe:
    """It runs each orientation at most once, and prepares the scan once for each order of its axes."""

    def __init__(self, predictor: Predictor, scan: Scan, place: Mapping[str, float] = _CENTRE) -> None:
        """`place` is the window's centre, as shares of the way towards the right, anterior and superior."""
        self._predictor, self._scan, self._place = predictor, scan, place
        # One that was trained with reflections cannot tell them apart, and a cascade's later stage cannot run alone.
        stages = (stage for stage in predictor.recipe.stages() if not stage.previous)
        self._recipe = min(stages, key=lambda stage: len(stage.mirror) / len(stage.patch))
        self._windows: dict[str, tuple[torch.Tensor, list[int]] | None] = {}
        self._entropies: dict[str, float] = {}
        self._usual = predictor.recipe.orientation_for(scan.grid)
        self._whole_in: str | None = None  # the usual orientation, if the window then holds all of the scan
        self._longest = 0.0, "S"  # the scan's length in patches, along that anatomical axis

    def entropies(self, orientations: Iterable[str]) -> Entropies:
        """Those in which the scan cannot be prepared are left out."""
        wanted = list(dict.fromkeys(orientations))
        for orientation in wanted:
            if orientation not in self._entropies and (window := self._window(orientation)) is not None:
                confidence = self._predictor.confidence_in(self._recipe, window, orientation == self._whole_in)
                entropy = confidence.entropy or 0.0
                is_telling = confidence.voxels >= _LEAST_FOREGROUND and math.isfinite(entropy)
                self._entropies[orientation] = entropy if is_telling else math.inf
        return {each: self._entropies[each] for each in wanted if each in self._entropies}

    def can_show(self, orientation: str) -> bool:
        return self._window(orientation) is not None

    def elsewhere(self) -> Iterator["Probe"]:
        """Further windows along the scan's longest axis, if it has room for them."""
        patches, axis = self._longest
        for share in (0.75, 0.25) if patches >= _ROOM_FOR_ANOTHER else ():
            yield Probe(self._predictor, self._scan, {**_CENTRE, axis: share})

    def _window(self, orientation: str) -> torch.Tensor | None:
        order = in_order_of(self._usual, orientation)
        if order not in self._windows:
            try:
                self._windows[order] = self._cut(order)
            except ValueError:  # such as a 2D model's resampling of thick slices that are seen edge on
                self._windows[order] = None
        if (found := self._windows[order]) is None:
            return None
        window, places = found
        return window.flip([1 + axis for axis, place in enumerate(places) if orientation[place] != order[place]])

    def _cut(self, order: str) -> tuple[torch.Tensor, list[int]]:
        """The window, and for each of its axes the place of that axis's letter in an orientation."""
        recipe, scan = self._recipe, self._scan
        prepared = recipe.prepare(scan, order, self._predictor.most_voxels)
        stored = anatomical_axes(scan.grid.orientation)[::-1]
        letters = [stored[axis] for axis in labelling.stored_axes(prepared.placement)]
        box, size, rank = [slice(None)], prepared.volume.shape[1:], len(recipe.patch)
        if rank == 2:
            step = math.ceil(size[0] / max(_SLICE_VOXELS // math.prod(recipe.patch), _LEAST_SLICES))
            box.append(slice(step // 2, None, step))
        for letter, length, side in zip(letters[-rank:], size[-rank:], recipe.patch, strict=True):
            share = self._place[letter] if letter in order else 1 - self._place[letter]
            start = max(min(round(length * share) - side // 2, length - side), 0)
            box.append(slice(start, start + side))
            if not self._windows:  # the usual order comes first
                self._longest = max(self._longest, (length / side, letter))
        window = prepared.volume[tuple(box)].clone()
        if order == self._usual and window.shape == prepared.volume.shape:
            self._whole_in = order
        return window, [anatomical_axes(order).index(letter) for letter in letters]
