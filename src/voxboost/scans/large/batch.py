"""Takes large scans from file to file, one after another."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from voxboost.blocks.workers import Resident, Workers
from voxboost.core.messages import counted
from voxboost.scans import receipts
from voxboost.scans.batch import Outcome, failure
from voxboost.scans.cases import Case
from voxboost.scans.large import journal
from voxboost.scans.large.publishing import Publication
from voxboost.scans.large.routing import Wishes
from voxboost.scans.large.work import Listener, Work
from voxboost.scans.orientation.choice import Choice
from voxboost.scans.origins import Origin, digest
from voxboost.scans.pipeline import Pipeline
from voxboost.scans.results import Request
from voxboost.scans.scan import MOST_VOXELS
from voxboost.scans.stores import stored
from voxboost.scans.stores.stored import Stored


@dataclass
class LargeBatch:
    model: Resident[Any]  # of a `work.Model`
    request: Request
    wishes: Wishes
    team: Workers
    listener: Listener

    def segment(self, case: Case) -> Outcome:
        """It has neither a record nor an error if the result was finished already."""
        try:
            return self._segment(case)
        except ConnectionError:  # no other scan would fare better
            raise
        except Exception as error:
            outcome, folder = failure(case, error), journal.folder_of(case.labels)
            is_kept = os.path.exists(folder) and str(folder) not in str(outcome.error)
            return outcome._replace(error=f"{outcome.error}" + f". The work so far is in {folder}" * is_kept)

    def _opened(self, case: Case) -> tuple[Stored, list[str]]:
        pipeline: Pipeline = self.model.get().pipeline
        limit = None if pipeline.predictor.most_voxels == MOST_VOXELS else pipeline.predictor.most_voxels
        selection, reading = self.wishes.selection, pipeline.recipe.reading
        scan, notes = stored.opened(case.files, selection, reading, self.request.voxel_size, limit)
        if scan.shape[0] > (expected := pipeline.recipe.channels or scan.shape[0]):
            takes = counted(expected, "channel")
            raise ValueError(f"the model takes {takes}, but the scan has {scan.shape[0]}: pick with --channels")
        pipeline.check(case, scan.shape[0], scan.grid)
        choice = Choice(scan.grid.orientation, "model")
        return scan, [*notes, *pipeline.orientation_notes(case, scan.grid, choice)]

    def _segment(self, case: Case) -> Outcome:
        (scan, notes), request = self._opened(case), self.request
        publication = Publication(case, request.maker, scan.stamp, self.wishes.as_image, request.overwrite)
        job = {
            "origin": publication.origin._asdict(),
            "place": receipts.scan_of(case),
            "layout": digest((scan.layout, self.wishes.as_image, self.model.get().identity)),
            "block": self.wishes.block and list(self.wishes.block),
        }

        def is_same(earlier: Any) -> bool:
            """The scan may have been moved, or changed where it lies, but not both."""
            origin = Origin(**earlier["origin"])
            is_this_scan = origin.scan == publication.origin.scan or earlier["place"] == job["place"]
            has_these_blocks = earlier["layout"] == job["layout"] and job["block"] in (None, earlier["block"])
            return is_this_scan and has_these_blocks and publication.has_same_method(origin)

        if not request.overwrite and publication.is_finished():
            journal.clear_leftover(case.labels, is_same)
            return Outcome(case, notes=_of_missing(case, publication.roles))
        publication.check_free()
        for text in notes:  # before work that may take days
            self.listener.warn(text)
        with journal.opened(case.labels, job, is_same, request.overwrite) as book:
            made = Work(case, scan, self.wishes, self.model, book, self.team, self.listener).run(notes)
            if self._opened(case)[0].stamp != scan.stamp:
                raise ValueError("it changed while it was being read")
            more = publication.publish(made.result, made.descriptions, book.folder / f"replaced-{book.runner}")
        return Outcome(case, made.record, notes=[*made.record.notes[len(notes) :], *more])


def _of_missing(case: Case, roles: Sequence[str]) -> list[str]:
    missing = [case.outputs[role] for role in roles if not os.path.exists(case.outputs[role])]
    return [f"{path} is missing: --overwrite redoes its scan" for path in missing]
