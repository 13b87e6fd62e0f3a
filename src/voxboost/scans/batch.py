"""Takes scans from file to file. One is read and another written while a third is computed."""

import functools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy

from voxboost.core import files
from voxboost.core.messages import cause
from voxboost.scans import formats, receipts, summaries
from voxboost.scans.cases import Case
from voxboost.scans.formats import nifti
from voxboost.scans.recipes import Prepared, Recipe
from voxboost.windows import labelling
from voxboost.windows.blending import Sweep
from voxboost.windows.crew import ALONE, Crew, FailedElsewhere, RankLost
from voxboost.windows.ensemble import Ensemble
from voxboost.windows.probabilities import OnDisk, Probabilities
from voxboost.windows.tiling import Tiling


class Outcome(NamedTuple):
    case: Case
    volumes: Sequence[summaries.Volume] = ()
    error: str | None = None
    turned_from: str | None = None  # the scan's orientation, if it was turned to an assumed one


@dataclass
class Batch:
    recipe: Recipe
    settings: object  # all that shapes a result, apart from its scan
    overlap: float
    most_voxels: int
    with_probabilities: bool = False
    progress: Callable[[Case, int, int], None] = lambda case, done, total: None
    crew: Crew = ALONE  # whose ranks share each scan's windows
    _ensembles: dict[int, Ensemble] = field(default_factory=dict)  # by the count of input channels

    def run(self, cases: Sequence[Case]) -> Iterator[Outcome]:
        """In order. A case that fails does not stop the rest."""
        with ThreadPoolExecutor(1) as reader, ThreadPoolExecutor(1) as writer:
            upcoming = [reader.submit(self._read, case) for case in cases[:1]]
            writing: list[tuple[Case, Future[Outcome]]] = []
            for position, case in enumerate(cases):
                upcoming += [reader.submit(self._read, later) for later in cases[position + 1 : position + 2]]
                finish = self._process(case, upcoming.pop(0))
                yield from (_outcome(*pending) for pending in writing)
                writing = [(case, writer.submit(finish))]
                del finish
            yield from (_outcome(*pending) for pending in writing)

    def _process(self, case: Case, reading: Future[tuple[formats.Scan, Prepared]]) -> Callable[[], Outcome]:
        """Gives what is left for the writer's thread."""
        try:
            scan, prepared = reading.result()
            if len(shapes := set(self.crew.meet(tuple(prepared.volume.shape)))) > 1:
                raise FailedElsewhere(f"the ranks disagree on its shape: {sorted(shapes)}")
            labels = self._compute(case, scan, prepared)
            self.crew.meet()
        except RankLost:
            raise
        except Exception as error:
            outcome = _failure(case, error)
            if not isinstance(error, FailedElsewhere):
                self.crew.meet(failure=outcome.error)
            return lambda: outcome
        return functools.partial(self._write, case, scan, labels) if self.crew.rank == 0 else lambda: Outcome(case)

    def _read(self, case: Case) -> tuple[formats.Scan, Prepared]:
        scan, expected = formats.read(case.sources, self.most_voxels), self.recipe.channels
        if expected not in (None, len(scan.voxels)):
            hint = f"{case.name}_0000 to {case.name}_{(expected or 1) - 1:04}" if expected != 1 else None
            counts = f"the model takes {expected} channel{'s' * (expected != 1)}, but the scan has {len(scan.voxels)}"
            raise formats.BadScan(case.sources[0], counts + (f"; name their files {hint}" if hint else ""))
        return scan, self.recipe.prepare(scan, self.most_voxels)

    def _compute(self, case: Case, scan: formats.Scan, prepared: Prepared) -> numpy.ndarray:
        recipe, (volume, placement) = self.recipe, prepared
        tiling = Tiling.even(volume.shape[1:], recipe.patch, self.overlap)
        self.progress(case, 0, tiling.windows)
        if len(volume) not in self._ensembles:
            self._ensembles[len(volume)] = Ensemble(recipe.models, (len(volume), *recipe.patch), traced=True)
        sweep = Sweep(
            self._ensembles[len(volume)], tiling, recipe.mirror, functools.partial(self.progress, case), self.crew
        )
        label = functools.partial(labelling.label, sweep, volume, placement, recipe.regions)
        if not self.with_probabilities:
            return label()
        if self.crew.rank != 0:  # it gets no logits to write, but must sweep along the same axis as the first
            return label(Probabilities())
        with files.replacing(case.probabilities) as partial:
            labels = label(OnDisk(partial, functools.partial(nifti.probabilities_header, scan.grid)))
            receipts.claim(case)
        return labels

    def _write(self, case: Case, scan: formats.Scan, labels: numpy.ndarray) -> Outcome:
        labels, grid = self.recipe.postprocess(labels), scan.grid
        volumes = summaries.volumes(labels, grid.voxel_millilitres, self.recipe.names)
        receipts.claim(case)
        summaries.write_volumes(case.volumes, volumes)
        summaries.write_preview(case.preview, scan, labels)
        formats.write_labels(case.labels, labels, grid)
        receipts.write(case, self.settings)
        was_turned = grid.is_oriented and self.recipe.assumed_orientation not in (None, grid.orientation)
        return Outcome(case, volumes, turned_from=grid.orientation if was_turned else None)


def _failure(case: Case, error: Exception) -> Outcome:
    if isinstance(error, ModuleNotFoundError):
        raise error
    text = "it does not fit in memory" if isinstance(error, MemoryError) else cause(error)
    is_named = any(str(source) in text for source in case.sources)
    return Outcome(case, error=text if is_named else f"{case.sources[0]}: {text}")


def _outcome(case: Case, future: Future[Outcome]) -> Outcome:
    try:
        return future.result()
    except Exception as error:
        return _failure(case, error)
