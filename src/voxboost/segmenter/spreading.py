"""Spreads a cohort of ordinary scans over a cluster, a scan to a task."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from voxboost.blocks import workers
from voxboost.blocks.workers import Report, Resident, Workers
from voxboost.scans import batch
from voxboost.scans.batch import Outcome
from voxboost.scans.cases import Case
from voxboost.scans.orientation.witnesses import Witnesses
from voxboost.scans.results import Request
from voxboost.segmenter.loaded import Loaded
from voxboost.windows.crew import ALONE


def outcomes(
    model: Resident[Loaded],
    request: Request,
    cohort: Sequence[Case],
    pending: Sequence[Case],
    team: Workers,
    progress: Report,
    inform: Callable[[str], None],
) -> Iterator[Outcome]:
    """As they come. The whole `cohort` decides the orientation, so that every worker finds the same."""
    fields, told = {name: value for name, value in request._asdict().items() if name != "maker"}, set[str]()
    function = functools.partial(_segment, model, fields, cohort)
    running = workers.as_completed(team, function, pending, [1] * len(pending), progress, lambda case: "it")
    with contextlib.closing(running):
        for number, result in running:
            outcome, remarks = (batch.failure(pending[number], result), []) if isinstance(result, Exception) else result
            for text in (text for text in remarks if text not in told):
                told.add(text)
                inform(text)
            yield outcome


def _segment(
    model: Resident[Loaded], fields: dict[str, Any], cohort: Sequence[Case], case: Case, report: Report
) -> tuple[Outcome, list[str]]:
    loaded, remarks = model.get(), list[str]()
    request = Request(loaded.maker, **fields)
    witnesses = Witnesses(loaded.pipeline, cohort, request.voxel_size, remarks.append)
    work = batch.Batch(
        loaded.pipeline, request, witnesses, lambda *_: None, lambda _, done, total: report(done / total), ALONE
    )
    (outcome,) = work.run([case])
    return outcome, remarks
