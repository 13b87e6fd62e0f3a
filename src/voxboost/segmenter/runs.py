"""One run from files to files: what to keep, what to segment, and the files that describe it all."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from voxboost.blocks.workers import Workers
from voxboost.core import files
from voxboost.core.messages import abridged, counted
from voxboost.scans import batch, cases, set_aside, shared_files, upkeep
from voxboost.scans.cases import Case
from voxboost.scans.formats import names
from voxboost.scans.large.routing import Wishes
from voxboost.scans.orientation.witnesses import Witnesses
from voxboost.scans.origins import digest
from voxboost.scans.prediction import Stage
from voxboost.scans.results import Request, Results
from voxboost.segmenter import earlier_receipts, spreading
from voxboost.segmenter.differences import Differences
from voxboost.segmenter.loaded import Loaded
from voxboost.segmenter.method import Method
from voxboost.windows.crew import ALONE, Crew

_MOST_NAMED = 20


class Report(NamedTuple):
    """What a run did."""

    written: list[Path]  # each new result's labels
    kept: list[Path]  # those of the results that were finished already
    failures: list[str]  # each names its scan and the cause
    cohort: list[Path]  # the table and the page, if there are any


class Watcher:
    """It hears how a run goes. This one passes on only what is wrong or unexpected."""

    def __init__(self, warn: Callable[[str], None]) -> None:
        self.warn, self._said = warn, set[str]()

    def inform(self, text: str) -> None:
        pass

    @contextlib.contextmanager
    def working_on(self, own: Sequence[Case], method: Method) -> Iterator[None]:
        yield

    def announce(self, case: Case, stages: Sequence[Stage]) -> None:
        pass

    def advance(self, case: Case, done: int, total: int) -> None:
        pass

    @contextlib.contextmanager
    def stage(self, subject: str, title: str) -> Iterator[Callable[[float], None]]:
        """One of several long steps. Gives a function that takes the share of it that is done."""
        yield lambda share: None

    def report(self, outcome: batch.Outcome, is_only: bool) -> None:
        for text in [outcome.error] if outcome.error else outcome.notes:
            if text not in self._said:  # a note on the model comes with every scan
                self._said.add(text)
                self.warn(text)


class Run:
    def __init__(
        self, loaded: Loaded, request: Request, plan: cases.Agenda, watcher: Watcher, crew: Crew, team: Workers
    ) -> None:
        self._loaded, self._method, self._pipeline, self._request = loaded, loaded.method, loaded.pipeline, request
        self._plan, self._watcher, self._crew, self._team, self._is_only = plan, watcher, crew, team, False
        inform = watcher.inform if crew.rank == 0 else lambda text: None
        self._witnesses = Witnesses(loaded.pipeline, plan.cases, request.voxel_size, inform)

    def into(self, output: Path, large: Sequence[Case], wishes: Wishes) -> Report:
        """The `large` scans come after those of the plan."""
        planned, crew, self._is_only = self._plan.cases, self._crew, len(self._plan.cases) + len(large) == 1
        prepare_output(output, self._request.is_named, {case.labels.parent for case in planned})
        everything = (Results(case, self._request) for case in planned if not self._request.overwrite)
        finished = {results.case.name: results for results in everything if results.is_finished()}
        pending = [case for case in planned if case.name not in finished]
        if len(set(crew.gather(tuple(case.name for case in pending)))) > 1:
            raise ValueError("the ranks see different scans: they must share the input and output folders")
        errors = self._keep(list(finished.values())) if finished and crew.rank == 0 else {}
        if pending:
            errors |= self._spread(pending) if self._team.is_cluster else self._segment(pending)
        outcomes = self._segment_large(large, wishes) if large else []
        errors |= {each.case.name: each.error for each in outcomes if each.error}
        unchanged = {*finished, *(each.case.name for each in outcomes if not each.record)}
        # `torchrun` would stop the rest as soon as one rank failed.
        errors = {name: error for theirs in crew.gather(errors) for name, error in theirs.items()}
        failures = [*self._plan.failures, *(errors[name] for name in sorted(errors))]
        done, failed = (
            [case for case in (*planned, *large) if (case.name in errors) == each] for each in (False, True)
        )
        cohort = self._describe_all(output, done, failed, failures) if crew.rank == 0 and not wishes.as_image else []
        written, kept = ([case.labels for case in done if (case.name in unchanged) == each] for each in (False, True))
        return Report(written, kept, failures, cohort)

    def _keep(self, finished: Sequence[Results]) -> dict[str, str]:
        """Gives the errors, by their cases' names."""
        warn, kept = self._watcher.warn, [results.case.name for results in finished]
        counts = f"{len(kept)} finished of {len(self._plan.cases)}"
        self._watcher.inform(f"skipping {counts}: kept {abridged(kept, _MOST_NAMED)}. --overwrite redoes them.")
        differences = Differences(self._method, self._pipeline, self._witnesses)
        errors, differing = {}, defaultdict[str, list[str]](list)
        for results in finished:
            case = results.case
            read_scan = functools.cache(functools.partial(self._pipeline.read, case, self._request.voxel_size))
            try:
                for text in upkeep.renew(results, self._pipeline, read_scan):
                    warn(text)
            except Exception as error:
                errors[case.name] = (
                    f"{batch.failure(case, error).error}. Its labels are kept, but left out of the cohort"
                )
                warn(errors[case.name])
            try:
                for difference in differences.of(case, read_scan):
                    differing[difference].append(case.name)
            except ValueError as error:
                differing[f"refuse the scan ({error})"].append(case.name)
        for difference, own in differing.items():
            warn(f"kept {', '.join(own)}, though today's version would {difference}.")
        if differing:
            warn(f"--overwrite makes them today's way, and keeps an earlier release's labels in {set_aside.FOLDER}.")
        return errors

    def _segment(self, pending: Sequence[Case]) -> dict[str, str]:
        """Gives this rank's errors, by their cases' names."""
        crew, watcher, errors = self._crew, self._watcher, dict[str, str]()
        by_scan = len(pending) >= crew.size or len(self._method.recipe.stages()) > 1
        own = pending[crew.rank :: crew.size] if by_scan else pending
        hooks = watcher.announce, watcher.advance
        with watcher.working_on(own, self._method):
            work = batch.Batch(self._pipeline, self._request, self._witnesses, *hooks, ALONE if by_scan else crew)
            for outcome in work.run(own):
                if by_scan or crew.rank == 0:
                    errors |= {outcome.case.name: outcome.error} if outcome.error else {}
                    watcher.report(outcome, self._is_only)
        return errors

    def _spread(self, pending: Sequence[Case]) -> dict[str, str]:
        watcher, model, errors = self._watcher, self._loaded.resident(), dict[str, str]()
        with watcher.stage("the cohort", counted(len(pending), "scan")) as report:
            scans = self._request, self._plan.cases, pending
            for outcome in spreading.outcomes(model, *scans, self._team, report, watcher.inform):
                errors |= {outcome.case.name: outcome.error} if outcome.error else {}
                watcher.report(outcome, self._is_only)
        return errors

    def _segment_large(self, large: Sequence[Case], wishes: Wishes) -> list[batch.Outcome]:
        try:
            from voxboost.scans.large.batch import LargeBatch
        except ModuleNotFoundError as error:
            raise ValueError(f"{error.name} is missing. Install voxboost with its [large] extra.") from None

        work, outcomes = LargeBatch(self._loaded.resident(), self._request, wishes, self._team, self._watcher), []
        for outcome in map(work.segment, large):
            if not outcome.record and not outcome.error:
                self._watcher.inform(f"kept {outcome.case.labels}, which is finished. --overwrite redoes it.")
            self._watcher.report(outcome, self._is_only and not wishes.as_image)
            outcomes.append(outcome)
        return outcomes

    def _describe_all(self, output: Path, done: list[Case], failed: list[Case], failures: list[str]) -> list[Path]:
        written, notes = shared_files.write(shared_run(self._method, self._request, output), done, failed, failures)
        for text in notes:
            self._watcher.warn(text)
        return written


def shared_run(method: Method, request: Request, output: Path) -> shared_files.Run:
    export, shown = method.recipe.for_nnunet, method.shown()
    comparable = {shown["settings"], *map(digest, earlier_receipts.version_2(method))}
    documents = export.documents if export and "npz" in request.extras else {}
    return shared_files.Run(
        output, request.is_named, shown, comparable, method.recipe.names, documents, request.overwrite
    )


def prepare_output(output: Path, is_one_file: bool, folders: set[Path]) -> None:
    if not is_one_file and not output.is_file():
        output.mkdir(parents=True, exist_ok=True)
    is_zarr = is_one_file and output.name.lower().endswith(names.ZARR)
    files.check_writable(output.with_suffix(".csv") if is_zarr else output if is_one_file else output / "labels.nii.gz")
    for folder in {output.parent if is_one_file else output, *folders}:
        files.clear_partial(folder)
