"""The steps before and after the networks, which a batch of files and a single scan share."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy

from voxboost.scans import formats, sides, structures
from voxboost.scans.cases import Case
from voxboost.scans.formats import names
from voxboost.scans.orientation.choice import Choice, Chooser
from voxboost.scans.prediction import Predictor, Stage
from voxboost.scans.records import Record
from voxboost.scans.scan import Grid, Scan, by


class Labelled(NamedTuple):
    scan: Scan
    labels: numpy.ndarray  # [k, j, i]
    record: Record


class Pipeline:
    def __init__(self, predictor: Predictor, chooser: Chooser, method: Callable[[], Mapping[str, Any]]) -> None:
        self.predictor, self.chooser, self.method = predictor, chooser, method
        self.recipe = predictor.recipe

    def read(self, case: Case, voxel_size: Sequence[float] | None) -> Scan:
        return formats.read(case.sources, self.predictor.most_voxels, self.recipe.reading, voxel_size)

    def check(self, case: Case, found: int, grid: Grid) -> None:
        """`found` is its count of channels."""
        expected = self.recipe.channels or found
        if found != expected == 1:
            raise ValueError(f"the model takes 1 channel, but the scan has {found}")
        if found != expected:
            files = f"; name their files {case.name}_0000 to {case.name}_{expected - 1:04}" * (
                found < expected and bool(case.sources)
            )
            raise ValueError(f"the model takes {expected} channels, but the scan has {found}{files}")
        if not grid.has_voxel_size and any(stage.needs_voxel_size for stage in self.recipe.stages()):
            raise ValueError("it does not state its voxel size, which the model needs: pass --voxel-size")

    def finish(
        self, case: Case, scan: Scan, choice: Choice, labels: numpy.ndarray, confidence: float | None
    ) -> Labelled:
        """Post-processes and measures what the networks gave. The record has no method yet."""
        labels = self.recipe.postprocess(labels) if self.recipe.postprocess else labels
        turning = {"stored": scan.grid.orientation, "given to the model": choice.orientation, "basis": choice.basis}
        record = Record(
            case.name,
            {},
            (),
            list(map(str, case.sources)),
            turning if scan.grid.is_oriented else dict.fromkeys(turning),
            [*scan.notes, *self.orientation_notes(case, scan.grid, choice), *self.margin_notes()],
            confidence and round(confidence, 4),
        )
        return self.measured(Labelled(scan, labels, record))

    def measured(self, labelled: Labelled, own_names: Mapping[int, str] | None = None) -> Labelled:
        """With all that follows from the labels alone. `own_names` replace the model's."""
        (scan, labels, record), named = labelled, own_names or self.recipe.names
        are_swapped = sides.are_swapped(labels, scan.grid, named)
        doubts = ["structures that are named left lie on the patient's right: check its orientation"] * are_swapped
        found = structures.measure(labels, scan, named)
        return labelled._replace(record=record._replace(structures=found, doubts=doubts))

    def margin_notes(self) -> list[str]:
        margin = self.recipe.margin[-len(self.recipe.patch) :]
        text = f"the network's result is {by(margin)} voxels short on each side, which is taken as valid padding"
        return [text] * any(margin)

    def orientation_notes(self, case: Case, grid: Grid, choice: Choice) -> Iterator[str]:
        recipe = self.recipe
        if choice.note:
            yield choice.note
        elif choice.basis == "default" and grid.is_oriented and grid.orientation != choice.orientation:
            advice = "If the model was trained otherwise, pass --orientation; auto looks for it."
            yield f"turned {case.name} from {grid.orientation} to {choice.orientation}. {advice}"
        if not grid.is_oriented and not grid.is_picture:
            cause = f"{case.title}: its header does not say which way it lies"
            if recipe.orientation and not recipe.is_orientation_unknown:
                yield f"{cause}, so it was not turned to {recipe.orientation}"
            elif recipe.seeks_orientation and recipe.trained_on not in names.TIFF:
                yield f"{cause}, so the model got it as it is stored"


def as_given(choice: Choice, members: Sequence[Stage]) -> Choice:
    """A model that turns scans itself has the last word."""
    own = members[0].prepared.orientation
    return Choice(own, "model") if own and own != choice.orientation else choice
