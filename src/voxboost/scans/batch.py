"""Takes scans from file to file. One is read and another written while a third is computed."""

import functools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import numpy

from voxboost.core.messages import cause
from voxboost.scans import outputs, prediction
from voxboost.scans.cases import Case
from voxboost.scans.orientation.choice import Choice
from voxboost.scans.orientation.witnesses import Witnesses
from voxboost.scans.pipeline import Pipeline, as_given
from voxboost.scans.prediction import Stage
from voxboost.scans.records import Record
from voxboost.scans.results import Request, Results
from voxboost.scans.scan import Scan
from voxboost.windows.crew import Crew, FailedElsewhere, RankLost
from voxboost.windows.probabilities import Probabilities


class Outcome(NamedTuple):
    case: Case
    record: Record | None = None
    error: str | None = None
    notes: Sequence[str] = ()


class _Read(NamedTuple):
    results: Results
    scan: Scan
    members: list[Stage] | None  # unless its orientation is still open


@dataclass
class Batch:
    pipeline: Pipeline
    request: Request
    witnesses: Witnesses
    announce: Callable[[Case, Sequence[Stage]], None]  # before a scan's first window
    progress: Callable[[Case, int, int], None]
    crew: Crew  # whose ranks share each scan's windows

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

    def _process(self, case: Case, reading: Future[_Read]) -> Callable[[], Outcome]:
        """Gives what is left for the writer's thread."""
        try:
            results, scan, members = reading.result()
            choice = self.witnesses.choice_for(case, scan)
            members = members or self.pipeline.predictor.prepare(scan, choice.orientation)
            if len(views := set(self.crew.meet((*members[0].prepared.volume.shape, choice.orientation)))) > 1:
                raise FailedElsewhere(f"the ranks disagree on its shape or orientation: {sorted(views)}")
            labels, confidence = self._compute(results, scan, members)
            self.crew.meet()
        except RankLost:
            raise
        except Exception as error:
            outcome = failure(case, error)
            if not isinstance(error, FailedElsewhere):
                self.crew.meet(failure=outcome.error)
            return lambda: outcome
        if self.crew.rank != 0:
            return lambda: Outcome(case)
        return functools.partial(self._write, results, scan, as_given(choice, members), labels, confidence)

    def _read(self, case: Case) -> _Read:
        results = Results(case, self.request)
        results.check_replaceable()
        outputs.check(case)
        scan = self.pipeline.read(case, self.request.voxel_size)
        self.pipeline.check(case, len(scan.voxels), scan.grid)
        choice = self.pipeline.chooser.known(scan.grid)
        return _Read(results, scan, self.pipeline.predictor.prepare(scan, choice.orientation) if choice else None)

    def _compute(self, results: Results, scan: Scan, members: Sequence[Stage]) -> tuple[numpy.ndarray, float | None]:
        case, predictor = results.case, self.pipeline.predictor
        self.announce(case, list(prediction.all_stages(members)))
        case.labels.parent.mkdir(parents=True, exist_ok=True)
        label = functools.partial(predictor.label, members, functools.partial(self.progress, case), crew=self.crew)
        if not (results.wants("probabilities") or results.wants("npz")):
            return label(None)
        if self.crew.rank != 0:  # it gets no logits to write, but must sweep along the same axis as the first
            return label(Probabilities())
        with outputs.probabilities_file(results, scan.grid, predictor.recipe.for_nnunet) as file:
            return label(file)

    def _write(
        self, results: Results, scan: Scan, choice: Choice, labels: numpy.ndarray, confidence: float | None
    ) -> Outcome:
        labelled = self.pipeline.finish(results.case, scan, choice, labels, confidence)
        record = labelled.record._replace(method=self.pipeline.method())
        notes = [text for text in record.notes if text != choice.note]  # which was said as it was decided
        notes += [f"{results.case.name}: {doubt}" for doubt in record.doubts]
        return Outcome(results.case, record, notes=[*notes, *outputs.write(results, labelled._replace(record=record))])


def failure(case: Case, error: Exception) -> Outcome:
    if isinstance(error, ModuleNotFoundError):
        raise error
    text = "it does not fit in memory" if isinstance(error, MemoryError) else cause(error)
    is_named = any(str(source) in text for source in case.sources)
    return Outcome(case, error=text if is_named else f"{case.title}: {text}")


def _outcome(case: Case, future: Future[Outcome]) -> Outcome:
    try:
        return future.result()
    except Exception as error:
        return failure(case, error)
