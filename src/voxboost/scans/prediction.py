"""Runs all the networks of a recipe on one scan: a cascade's stages in turn, and an ensemble's members together."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy

from voxboost.core.settings import Settings
from voxboost.scans.recipes import Inference, Prepared, Recipe
from voxboost.scans.scan import Scan
from voxboost.windows import labelling
from voxboost.windows.blending import Progress, Sweep
from voxboost.windows.confidence import Confidence
from voxboost.windows.crew import Crew
from voxboost.windows.ensemble import Ensemble
from voxboost.windows.probabilities import Probabilities
from voxboost.windows.tiling import Tiling


class Stage(NamedTuple):
    recipe: Recipe
    prepared: Prepared
    tiling: Tiling
    previous: "Stage | None"


def prepare(recipe: Recipe, scan: Scan, overlap: float, most_voxels: int) -> list[Stage]:
    """The last stage of each member."""

    def stage(own: Recipe) -> Stage:
        if own.needs_voxel_size and not scan.grid.has_voxel_size:
            raise ValueError("it does not state its voxel size, which the model needs: pass --voxel-size")
        prepared = own.prepare(scan, recipe.orientation_for(scan.grid), most_voxels)
        tiling = prepared.tiling or Tiling.even(prepared.volume.shape[1:], own.patch, overlap)
        return Stage(own, prepared, tiling, stage(own.previous) if own.previous else None)

    return list(map(stage, (recipe, *recipe.partners)))


def all_stages(members: Sequence[Stage]) -> Iterator[Stage]:
    for member in members:
        yield from all_stages([member.previous] if member.previous else [])
        yield member


class Predictor:
    """Ranks can share a scan only if it has one stage."""

    def __init__(self, settings: Settings, crew: Crew) -> None:
        self._settings, self._crew = settings, crew
        self._ensembles: dict[tuple[int, int], Ensemble] = {}  # by the recipe and the count of channels

    def label(self, members: Sequence[Stage], progress: Progress, probabilities: Probabilities | None) -> numpy.ndarray:
        done, total = 0, sum(stage.tiling.windows for stage in all_stages(members))

        def advance(*_: int) -> None:
            nonlocal done
            done += 1
            progress(done, total)

        progress(0, total)
        ready, regions = [self._member(stage, advance) for stage in members], members[0].recipe.regions
        if infer := members[0].prepared.infer:
            return infer(Inference(ready[0].sweep, self._settings, Confidence(), probabilities))
        if len(ready) > 1:
            return labelling.label_by_mean(ready, regions, probabilities)
        return labelling.label(*ready[0], regions, probabilities)

    def _member(self, stage: Stage, progress: Progress) -> labelling.Member:
        recipe, prepared, tiling, previous = stage
        volume = prepared.volume
        if previous and prepared.after:
            volume = prepared.after(labelling.label(*self._member(previous, progress), previous.recipe.regions))
        if (key := (id(recipe), len(volume))) not in self._ensembles:
            self._ensembles[key] = Ensemble(recipe.models, (len(volume), *recipe.patch), self._settings)
        sweep = Sweep(self._ensembles[key], tiling, recipe.mirror, progress, self._crew, recipe.earlier_labels)
        return labelling.Member(sweep, volume, prepared.placement)
