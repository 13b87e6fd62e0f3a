"""The steps from a stored scan to its result. Each runs on the workers, and is skipped if the journal has it."""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy

from voxboost.blocks import boxes, statistics, tasks, workers
from voxboost.blocks.boxes import Box
from voxboost.blocks.division import Division
from voxboost.blocks.statistics import Summary
from voxboost.blocks.sweeping import Finished, Job, Networks, Traits
from voxboost.blocks.volumes import Framing, Turned, Volume
from voxboost.blocks.workers import Report, Resident, Workers
from voxboost.core.messages import cause, counted
from voxboost.scans.cases import Case
from voxboost.scans.large import finishing, flat_output, ome_output, pyramid
from voxboost.scans.large.finishing import Made
from voxboost.scans.large.journal import Journal, step_of
from voxboost.scans.large.measuring import Keeper
from voxboost.scans.large.pyramid import Pyramid
from voxboost.scans.large.routing import Wishes
from voxboost.scans.pipeline import Pipeline
from voxboost.scans.recipes import NeedsWhole
from voxboost.scans.records import Record
from voxboost.scans.scan import Scan, by
from voxboost.scans.stores.stored import Stored
from voxboost.windows.confidence import Confidence

_CHUNK_SIDES = {False: 128, True: 64}  # for labels, and for an image
_WHOLE, _WHOLE_BLOCK = {"grid": None}, (128, 1024, 1024)  # the plan and blocks of a scan that is computed in one piece


class Model(Networks, Protocol):
    pipeline: Pipeline
    identity: str  # of its weights


class Listener(Protocol):
    warn: Callable[[str], None]

    def inform(self, text: str) -> None: ...

    def stage(self, subject: str, title: str) -> contextlib.AbstractContextManager[Report]: ...


class _Plan(NamedTuple):
    """What must not change once blocks have been written."""

    traits: Traits
    block: Sequence[int]
    chunks: Sequence[int]


@dataclass
class Work:
    case: Case
    scan: Stored
    wishes: Wishes
    model: Resident[Any]  # of a `Model`
    journal: Journal
    team: Workers
    listener: Listener

    def __post_init__(self) -> None:
        self._pipeline: Pipeline = self.model.get().pipeline
        self._recipe, self._surveys, self._has_changed = self._pipeline.recipe, 0, False

    def run(self, notes: Sequence[str]) -> Made:
        """`notes` are for the record, and the user has had them. The record's later ones are new."""
        self.journal.drop_damaged()
        self._has_changed = self.journal.recall("scan") != self.scan.stamp
        if self._has_changed:
            self.journal.keep("scan", None)
            self.journal.drop("survey*")
            self.journal.drop("level*")
            if not self.journal.recall("plan"):  # so there are no blocks to compare first
                self.journal.keep("scan", self.scan.stamp)
        try:
            keeper, blocks = self._by_blocks(self._framing())
        except NeedsWhole as reason:
            keeper, blocks = self._in_one_piece(str(reason))
            notes = [*notes, f"{self.case.title}: it was read whole, since {reason}"]
        notes = [*notes, *self._pipeline.margin_notes()]
        for level in range(1, len(keeper.pyramid.factors)):
            shrink = functools.partial(keeper.pyramid.shrink, self.journal, level)
            self._each(f"level {level} of the pyramid", shrink, keeper.pyramid.tasks(level))
        method = dict(self._pipeline.method())
        if self.wishes.as_image:  # which must not join a cohort of labels
            method["settings"] += " as an image"
        orientation = dict.fromkeys(("stored", "given to the model", "basis"))
        record = Record(self.case.name, method, (), list(map(str, self.case.sources)), orientation, notes)
        finish = functools.partial(finishing.finish, keeper, blocks, self.case, self._recipe.names, record)
        with self.listener.stage(self.case.name, "writing") as report:
            return workers.result(self.team, finish, report, "the last step")

    def _each(self, title: str, function: Callable[[Box, Report], Any], parts: Sequence[Box]) -> list[Any]:
        weights, name = list(map(boxes.voxels, parts)), lambda box: f"block {boxes.shown(box)} of {title}"
        with self.listener.stage(self.case.name, title) as report:
            return workers.results(self.team, function, parts, weights, report, name)

    def _framing(self) -> Framing:
        recipe, scan = self._recipe, self.scan
        if recipe.why_whole or not recipe.frame:
            raise NeedsWhole(recipe.why_whole)
        if recipe.orientation_for(scan.grid) != scan.grid.orientation and scan.grid.is_oriented:
            raise NeedsWhole("the model's reader turns it")
        framing = recipe.frame(Turned.of(scan, scan.to_zyx), scan.grid, self._survey)
        return framing._replace(size=scan.shape[1:], order=[scan.to_zyx[axis] for axis in framing.order])

    def _survey(self, volume: Volume, axis: int) -> Summary:
        self._surveys += 1
        function = functools.partial(_summarise, self.journal, f"survey{self._surveys}", volume, axis)
        parts = list(boxes.pieces(boxes.whole(volume.shape[1:]), statistics.PART))
        return statistics.joined(self._each("its statistics", function, parts), axis)

    def _by_blocks(self, framing: Framing) -> tuple[Keeper, list[Box]]:
        recipe, as_image = self._recipe, self.wishes.as_image
        windows = recipe.patch, self._pipeline.predictor.chosen_overlap, recipe.mirror, recipe.regions
        job = Job(self.model, framing, *windows, as_image, keeps_records=True)
        plan = self._earlier_plan(job) or self._new_plan(job)
        keeper = self._keeper(job.channels(plan.traits), plan.chunks)
        recipe.margin = plan.traits.margin
        blocks = Division(job, plan.traits).blocks(plan.block)
        if self._has_changed and (doubtful := list(filter(keeper.has, blocks))):
            compare = functools.partial(keeper.drop_if_outdated, framing.volume)
            self._each("comparing its changed files", compare, doubtful)
        self.journal.keep("scan", self.scan.stamp)
        missing = [box for box in blocks if not keeper.has(box)]
        done = f", of which {len(blocks) - len(missing):,} are done" if len(missing) < len(blocks) else ""
        self.listener.inform(
            f"{self.case.name}: {by(framing.size)} voxels in {counted(len(blocks), 'block')} of {by(plan.block)}"
            f"{done}. The network gets the axes as {', '.join(self.scan.letters[axis] for axis in framing.order)}."
        )
        with self.listener.stage(self.case.name, counted(len(missing), "block")) as report:
            tasks.compute(job, plan.traits, missing, keeper, self.team, lambda share, _: report(share))
        return keeper, blocks

    def _earlier_plan(self, job: Job) -> _Plan | None:
        """Unless a change to the scan has moved the network's grid, or the arrays are gone."""
        if not (kept := self.journal.recall("plan")) or kept["grid"] != _grid_of(job.framing):
            return None
        plan = _Plan(Traits(**kept["traits"]), kept["block"], kept["chunks"])
        return plan if self._keeper(job.channels(plan.traits), plan.chunks).pyramid.is_there() else None

    def _new_plan(self, job: Job) -> _Plan:
        plan = self._planned(job)
        self._create(self._keeper(job.channels(plan.traits), plan.chunks).pyramid, job.largest_label(plan.traits))
        self.journal.keep("plan", {**plan._asdict(), "traits": plan.traits._asdict(), "grid": _grid_of(job.framing)})
        return plan

    def _planned(self, job: Job) -> _Plan:
        try:
            traits = tasks.traits_of(job, self.team)
        except RuntimeError as error:
            if self.scan.shape[0] > 1 and "channels" in str(error):
                raise ValueError(f"{cause(error)}. Pick among the scan's with --channels") from None
            raise
        side, size = _CHUNK_SIDES[job.as_image], job.framing.size
        if not self.wishes.block:
            return _Plan(traits, Division(job, traits).shape([side] * 3, self.team), [side] * 3)
        wanted = list(map(min, self.wishes.block, size))
        chunks = [math.ceil(each / math.ceil(each / side)) for each in wanted]
        return _Plan(traits, list(map(boxes.rounded_up, wanted, chunks)), chunks)

    def _keeper(self, channels: tuple[int, ...], chunks: Sequence[int]) -> Keeper:
        size = self.scan.shape[1:]
        factors = pyramid.factors_for(size, [each.millimetres or each.size for each in self.scan.lengths])
        return Keeper(self.journal, Pyramid(self.journal.arrays, channels, size, chunks, factors), self.scan)

    def _create(self, arrays: Pyramid, largest_label: int) -> None:
        flat_output.check_holds(self.case.labels, arrays.channels, largest_label)
        dtype = numpy.dtype(numpy.float32) if arrays.channels else numpy.min_scalar_type(largest_label)
        self.journal.keep("plan", None)
        self.journal.drop("block*")
        self.journal.drop("level*")
        arrays.create(dtype, self.scan.letters, ome_output.version_for(self.scan))

    def _in_one_piece(self, reason: str) -> tuple[Keeper, list[Box]]:
        limit = self._pipeline.predictor.most_voxels
        if self.wishes.as_image or self.wishes.block:
            flag = "--as-image" if self.wishes.as_image else "--block"
            raise ValueError(f"{flag} is for a model that can go block by block, but {reason}")
        if math.prod(self.scan.shape) > limit:
            raise ValueError(f"it is too large to be read whole (--max-voxels is {limit:,}), but {reason}")
        keeper = self._keeper((), [_CHUNK_SIDES[False]] * 3)
        blocks = list(boxes.pieces(boxes.whole(keeper.pyramid.size), _WHOLE_BLOCK))
        if self._has_changed or self.journal.recall("plan") != _WHOLE or not keeper.pyramid.is_there():
            self._create(keeper.pyramid, max([255, *self._recipe.names, *(self._recipe.regions or ())]))
            self.journal.keep("plan", _WHOLE)
        self.journal.keep("scan", self.scan.stamp)
        if not all(map(keeper.has, blocks)):
            label = functools.partial(_label_whole, self.model, keeper, blocks)
            with self.listener.stage(self.case.name, "the whole scan") as report:
                workers.result(self.team, label, report, "the scan")
        return keeper, blocks


def _grid_of(framing: Framing) -> list[int]:
    return [*framing.volume.shape, *(end for part in framing.crop for end in (part.start, part.stop))]


def _summarise(journal: Journal, kind: str, volume: Volume, axis: int, box: Box, report: Report) -> Summary:
    journal.check_wanted()
    if not journal.has(step := step_of(kind, box)):
        journal.save(step, **statistics.summarise(volume, axis, box, report)._asdict())
    facts = journal.load(step)
    return Summary(*(facts[name] for name in Summary._fields))


def _label_whole(model: Resident[Model], keeper: Keeper, blocks: Sequence[Box], report: Report) -> None:
    stored, predictor = keeper.scan, model.get().pipeline.predictor
    voxels = Turned.of(stored, stored.to_zyx).read(boxes.whole(stored.grid.size[::-1])).contiguous().numpy()
    members = predictor.prepare(Scan(voxels, stored.grid), predictor.recipe.orientation_for(stored.grid))
    labels, figure = predictor.label(members, lambda done, total: report(done / total), None)
    labels = predictor.recipe.postprocess(labels) if predictor.recipe.postprocess else labels
    if labels.max() > numpy.iinfo(keeper.pyramid.array(0).dtype).max:
        raise ValueError(f"its labels go up to {labels.max()}, beyond those that the model names: pass --labels")
    labels = labels.transpose(numpy.argsort(stored.to_zyx))
    confidence = Confidence.joined([[-math.log(figure), 1]] if figure else [])
    for box in blocks:
        with tasks.blaming(tasks.name_of([box])):
            keeper.put(Finished(box, labels[box], confidence))
