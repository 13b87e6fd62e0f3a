"""Takes scans from file to file. One is read and another written while a third is computed."""

import functools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy

from voxboost.core.messages import cause
from voxboost.core.settings import Settings
from voxboost.scans import formats, summaries
from voxboost.scans.cases import Case
from voxboost.scans.formats import names, nifti
from voxboost.scans.recipes import Prepared, Recipe
from voxboost.scans.results import Request, Results
from voxboost.scans.scan import BadScan, Scan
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
    notes: Sequence[str] = ()


@dataclass
class Batch:
    recipe: Recipe
    request: Request
    overlap: float
    most_voxels: int
    progress: Callable[[Case, int, int], None] = lambda case, done, total: None
    crew: Crew = ALONE  # whose ranks share each scan's windows
    precision: str = "float32"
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

    def _process(self, case: Case, reading: Future[tuple[Results, Scan, Prepared]]) -> Callable[[], Outcome]:
        """Gives what is left for the writer's thread."""
        try:
            results, scan, prepared = reading.result()
            if len(shapes := set(self.crew.meet(tuple(prepared.volume.shape)))) > 1:
                raise FailedElsewhere(f"the ranks disagree on its shape: {sorted(shapes)}")
            labels = self._compute(results, scan, prepared)
            self.crew.meet()
        except RankLost:
            raise
        except Exception as error:
            outcome = _failure(case, error)
            if not isinstance(error, FailedElsewhere):
                self.crew.meet(failure=outcome.error)
            return lambda: outcome
        return functools.partial(self._write, results, scan, labels) if self.crew.rank == 0 else lambda: Outcome(case)

    def _read(self, case: Case) -> tuple[Results, Scan, Prepared]:
        recipe, results = self.recipe, Results(case, self.request)
        results.check_replaceable()
        scan = formats.read(case.sources, self.most_voxels, recipe.reading)
        if recipe.channels not in (None, len(scan.voxels)):
            raise BadScan(case.sources[0], _wrong_channels(case, recipe.channels or 1, len(scan.voxels)))
        return results, scan, recipe.prepare(scan, recipe.orientation_for(scan.grid), self.most_voxels)

    def _compute(self, results: Results, scan: Scan, prepared: Prepared) -> numpy.ndarray:
        case, recipe, (volume, placement) = results.case, self.recipe, prepared
        tiling = Tiling.even(volume.shape[1:], recipe.patch, self.overlap)
        self.progress(case, 0, tiling.windows)
        if len(volume) not in self._ensembles:
            self._ensembles[len(volume)] = Ensemble(
                recipe.models, (len(volume), *recipe.patch), Settings(precision=self.precision)
            )
        sweep = Sweep(
            self._ensembles[len(volume)], tiling, recipe.mirror, functools.partial(self.progress, case), self.crew
        )
        label = functools.partial(labelling.label, sweep, volume, placement, recipe.regions)
        if not self.request.probabilities:
            return label()
        if self.crew.rank != 0:  # it gets no logits to write, but must sweep along the same axis as the first
            return label(Probabilities())
        with results.writing("probabilities") as partial:
            return label(OnDisk(partial, lambda shape: nifti.header_for(scan.grid, shape, numpy.float32)))

    def _write(self, results: Results, scan: Scan, labels: numpy.ndarray) -> Outcome:
        labels, grid = self.recipe.postprocess(labels), scan.grid
        volumes = summaries.volumes(labels, grid.voxel_millilitres, self.recipe.names)
        with results.writing("volumes") as partial:
            summaries.write_volumes(partial, volumes)
        with results.writing("preview") as partial:
            summaries.write_preview(partial, scan, labels)
        with results.writing("labels") as partial:
            formats.write_labels(partial, labels, grid)
        return Outcome(results.case, volumes, notes=[*scan.notes, *self._notes(results.case, scan), *results.finish()])

    def _notes(self, case: Case, scan: Scan) -> Iterator[str]:
        grid, target = scan.grid, self.recipe.orientation_for(scan.grid)
        if self.recipe.is_orientation_unknown and grid.is_oriented and grid.orientation != target:
            advice = "If the model was trained otherwise, pass --orientation."
            yield f"turned {case.name} from {grid.orientation} to {target}. {advice}"
        if self.recipe.orientation and not self.recipe.is_orientation_unknown and not grid.is_oriented:
            yield f"{case.sources[0]}: its header does not say which way it lies, so it was not turned to {target}"
        if grid.tilt and grid.header is None and names.ending(case.labels) in names.NIFTI:
            yield (
                f"{case.sources[0]}: its slices are tilted by {grid.tilt:.2g}°, as by a gantry. NIfTI holds that only "
                "in its sform, which nibabel reads and ITK refuses; for ITK or 3D Slicer, write .nrrd"
            )


def _wrong_channels(case: Case, expected: int, found: int) -> str:
    if expected == 1:
        return f"the model takes 1 channel, but the scan has {found}"
    files = f"{case.name}_0000 to {case.name}_{expected - 1:04}"
    return f"the model takes {expected} channels, but the scan has {found}; name their files {files}"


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
