"""Takes scans from file to file. One is read and another written while a third is computed."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy

from voxboost.core import files
from voxboost.core.messages import cause
from voxboost.core.settings import Settings
from voxboost.scans import formats, outputs, prediction, structures
from voxboost.scans.cases import Case
from voxboost.scans.formats import names, nifti
from voxboost.scans.prediction import Predictor, Stage
from voxboost.scans.recipes import Recipe
from voxboost.scans.records import Record
from voxboost.scans.results import Request, Results
from voxboost.scans.scan import BadScan, Scan
from voxboost.windows.crew import Crew, FailedElsewhere, RankLost
from voxboost.windows.probabilities import OnDisk, Probabilities


class Outcome(NamedTuple):
    case: Case
    volumes: Sequence[structures.Structure] = ()
    error: str | None = None
    notes: Sequence[str] = ()


@dataclass
class Batch:
    recipe: Recipe
    request: Request
    method: Mapping[str, Any]  # for each result's record
    overlap: float
    most_voxels: int
    announce: Callable[[Case, Sequence[Stage]], None]  # before a scan's first window
    progress: Callable[[Case, int, int], None]
    crew: Crew  # whose ranks share each scan's windows
    precision: str
    voxel_size: Sequence[float] | None

    def __post_init__(self) -> None:
        self._predictor = Predictor(Settings(precision=self.precision), self.crew)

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

    def _process(self, case: Case, reading: Future[tuple[Results, Scan, list[Stage]]]) -> Callable[[], Outcome]:
        """Gives what is left for the writer's thread."""
        try:
            results, scan, members = reading.result()
            if len(shapes := set(self.crew.meet(tuple(members[0].prepared.volume.shape)))) > 1:
                raise FailedElsewhere(f"the ranks disagree on its shape: {sorted(shapes)}")
            labels = self._compute(results, scan, members)
            self.crew.meet()
        except RankLost:
            raise
        except Exception as error:
            outcome = _failure(case, error)
            if not isinstance(error, FailedElsewhere):
                self.crew.meet(failure=outcome.error)
            return lambda: outcome
        if self.crew.rank != 0:
            return lambda: Outcome(case)
        orientation = members[0].prepared.orientation or self.recipe.orientation_for(scan.grid)
        return functools.partial(self._write, results, scan, labels, orientation)

    def _read(self, case: Case) -> tuple[Results, Scan, list[Stage]]:
        recipe, results = self.recipe, Results(case, self.request)
        results.check_replaceable()
        outputs.check(case)
        scan = formats.read(case.sources, self.most_voxels, recipe.reading, self.voxel_size)
        if recipe.channels not in (None, len(scan.voxels)):
            raise BadScan(case.sources[0], _wrong_channels(case, recipe.channels or 1, len(scan.voxels)))
        return results, scan, prediction.prepare(recipe, scan, self.overlap, self.most_voxels)

    def _compute(self, results: Results, scan: Scan, members: Sequence[Stage]) -> numpy.ndarray:
        case = results.case
        self.announce(case, list(prediction.all_stages(members)))
        case.labels.parent.mkdir(parents=True, exist_ok=True)
        label = functools.partial(self._predictor.label, members, functools.partial(self.progress, case))
        if not (results.wants("probabilities") or results.wants("npz")):
            return label(None)
        if self.crew.rank != 0:  # it gets no logits to write, but must sweep along the same axis as the first
            return label(Probabilities())
        with (
            results.writing("probabilities")
            if results.wants("probabilities")
            else files.scratch_beside(case.labels) as partial
        ):
            labels = label(file := OnDisk(partial, lambda shape: nifti.header_for(scan.grid, shape, numpy.float32)))
            if results.wants("npz") and self.recipe.for_nnunet:
                outputs.write_for_nnunet(results, scan.grid, file, self.recipe.for_nnunet)
        return labels

    def _write(self, results: Results, scan: Scan, labels: numpy.ndarray, orientation: str) -> Outcome:
        case, grid = results.case, scan.grid
        labels = self.recipe.postprocess(labels) if self.recipe.postprocess else labels
        found, notes = structures.measure(labels, scan, self.recipe.names), [*scan.notes, *self._notes(case, scan)]
        turning = {"stored": grid.orientation, "given to the model": orientation}
        sources = list(map(str, case.sources))
        record = Record(
            case.name, self.method, found, sources, turning if grid.is_oriented else dict.fromkeys(turning), notes
        )
        return Outcome(case, found, notes=[*notes, *outputs.write(results, scan, labels, record)])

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
