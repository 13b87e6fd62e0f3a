"""Runs all the networks of a recipe on one scan: a cascade's stages in turn, and an ensemble's members together."""

import contextlib
import math
import threading
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy
import torch

from voxboost.core import devices
from voxboost.core.settings import Settings
from voxboost.scans.recipes import Inference, Prepared, Recipe
from voxboost.scans.scan import Scan
from voxboost.windows import blending, labelling, margins
from voxboost.windows.blending import Progress, Sweep
from voxboost.windows.confidence import Confidence
from voxboost.windows.crew import ALONE, Crew
from voxboost.windows.ensemble import Ensemble
from voxboost.windows.probabilities import Probabilities
from voxboost.windows.tiling import Tiling


class Stage(NamedTuple):
    recipe: Recipe
    prepared: Prepared
    tiling: Tiling
    previous: "Stage | None"


def all_stages(members: Sequence[Stage]) -> Iterator[Stage]:
    for member in members:
        yield from all_stages([member.previous] if member.previous else [])
        yield member


class Predictor:
    """Threads may share it. They prepare their scans side by side, and take turns in the networks."""

    def __init__(
        self,
        recipe: Recipe,
        device: torch.device,
        settings: Settings,
        overlap: float,
        chosen_overlap: float | None,
        most_voxels: int,
    ) -> None:
        """A network with valid padding gets only an overlap that the user has chosen."""
        self.recipe, self.chosen_overlap, self.most_voxels = recipe, chosen_overlap, most_voxels
        self._device, self._settings, self._overlap = device, settings, overlap
        self._ensembles: dict[tuple[int, int, int, bool], Ensemble] = {}  # by the arguments of `_ensemble`
        self._turn = threading.RLock()

    def prepare(self, scan: Scan, orientation: str) -> list[Stage]:
        """The last stage of each member."""

        def stage(own: Recipe) -> Stage:
            prepared = own.prepare(scan, orientation, self.most_voxels)
            return Stage(own, prepared, self._tiling(own, prepared), stage(own.previous) if own.previous else None)

        with self._own_precision():
            return list(map(stage, (self.recipe, *self.recipe.partners)))

    def _tiling(self, recipe: Recipe, prepared: Prepared) -> Tiling:
        overlap = self.chosen_overlap if any(recipe.margin) else self._overlap
        return prepared.tiling or Tiling.for_network(prepared.volume.shape[1:], recipe.patch, overlap, recipe.margin)

    @contextlib.contextmanager
    def running(self, channels: int, as_image: bool) -> Iterator[Ensemble]:
        """The networks of a recipe with one stage, for a caller that moves the window itself."""
        with self._turn, self._own_precision():
            yield self._ensemble(self.recipe, len(self.recipe.models), channels, as_image)

    @contextlib.contextmanager
    def _own_precision(self) -> Iterator[None]:
        """A caller's autocast would change the labels, and not their record."""
        with torch.autocast("cpu", enabled=False), devices.without_autocast(self._device):
            yield

    def label(
        self, members: Sequence[Stage], progress: Progress, probabilities: Probabilities | None, crew: Crew = ALONE
    ) -> tuple[numpy.ndarray, float | None]:
        """The labels before any post-processing, and their confidence. Ranks can share a scan of one stage only."""
        if not self.recipe.may_have_margin or crew.size > 1:  # ranks would find a margin at different times
            return self._label(members, progress, probabilities, crew)
        (stage,), recipe, channels = members, self.recipe, len(members[0].prepared.volume)
        with self.running(channels, as_image=False) as ensemble:

            def attempt() -> tuple[numpy.ndarray, float | None]:
                recipe.margin = ensemble.margin
                fitted = stage._replace(tiling=self._tiling(recipe, stage.prepared))
                return self._label([fitted], progress, probabilities, crew)

            return margins.fitting(ensemble, (channels, *recipe.patch), attempt)

    def _label(
        self, members: Sequence[Stage], progress: Progress, probabilities: Probabilities | None, crew: Crew
    ) -> tuple[numpy.ndarray, float | None]:
        done, total = 0, sum(stage.tiling.windows for stage in all_stages(members))

        def advance(*_: int) -> None:
            nonlocal done
            done += 1
            progress(done, total)

        with self._turn, self._own_precision():
            progress(0, total)
            ready, confidence = [self._member(stage, advance, crew) for stage in members], Confidence()
            if infer := members[0].prepared.infer:
                labels = infer(Inference(ready[0].sweep, self._settings, confidence, probabilities))
            elif len(ready) > 1:
                labels = labelling.label_by_mean(ready, self.recipe.regions, probabilities, confidence)
            else:
                labels = labelling.label(*ready[0], self.recipe.regions, probabilities, confidence)
            return labels, confidence.figure

    def confidence_in(self, recipe: Recipe, window: torch.Tensor, is_likely_next: bool) -> Confidence:
        """Of a stage's first fold, from one pass over a volume that fits in its patch.

        If `is_likely_next`, the window is a whole scan as it will probably be labelled, and that pass is not run twice.
        """

        def attempt() -> Confidence:
            tiling, confidence = Tiling.for_network(window.shape[1:], recipe.patch, 0, ensemble.margin), Confidence()
            for logits in blending.finished_planes(sweep := Sweep(ensemble, tiling), window, 0):
                labelling.weigh(sweep, logits, recipe.regions, math.prod(window.shape[1:]), confidence)
            return confidence

        with self._turn, self._own_precision():
            ensemble = self._ensemble(recipe, 1, len(window))
            if is_likely_next and len(recipe.models) == 1:
                ensemble.keep_next()
            shape = len(window), *recipe.patch
            return margins.fitting(ensemble, shape, attempt) if recipe.may_have_margin else attempt()

    def activation_seen(self) -> str | None:
        """The "sigmoid" or "softmax" that a network that has run ends in."""
        with self._turn:
            found = [each for each in self._ensembles.values() if each.gives_probabilities]
            return None if not found else "sigmoid" if self.recipe.regions or found[0].feature_count == 1 else "softmax"

    def _member(self, stage: Stage, progress: Progress, crew: Crew) -> labelling.Member:
        recipe, prepared, tiling, previous = stage
        volume = prepared.volume
        if previous and prepared.after:
            volume = prepared.after(labelling.label(*self._member(previous, progress, crew), previous.recipe.regions))
        ensemble = self._ensemble(recipe, len(recipe.models), len(volume))
        ensemble.margin = tiling.margin
        sweep = Sweep(ensemble, tiling, recipe.mirror, progress, crew, recipe.earlier_labels)
        return labelling.Member(sweep, volume, prepared.placement)

    def _ensemble(self, recipe: Recipe, folds: int, channels: int, as_image: bool = False) -> Ensemble:
        if (key := (id(recipe), folds, channels, as_image)) not in self._ensembles:
            self._ensembles[key] = Ensemble(
                recipe.models[:folds],
                (channels, *recipe.patch),
                self._settings,
                may_give_probabilities=recipe.may_give_probabilities and not as_image,
                has_regions=bool(recipe.regions),
            )
        return self._ensembles[key]
