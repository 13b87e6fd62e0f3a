"""Decides once for each way in which scans are stored."""

import functools
import threading
from collections import Counter
from collections.abc import Callable, Iterable
from typing import NamedTuple

from voxboost.scans.orientation.evidence import Verdict
from voxboost.scans.orientation.poll import Poll
from voxboost.scans.orientation.probes import Probe
from voxboost.scans.prediction import Predictor
from voxboost.scans.scan import Grid, Scan

Key = tuple[str, str]  # the stored orientation, and the one that the model would get without evidence


class Choice(NamedTuple):
    orientation: str
    basis: str  # "option", "model", "evidence" or "default"
    note: str | None = None  # if the choice is in doubt


class Chooser:
    """Threads may share it."""

    def __init__(self, predictor: Predictor, is_given: bool) -> None:
        """`is_given` says that the user named the orientation."""
        self._predictor, self._is_given = predictor, is_given
        self._polls: dict[Key, Poll] = {}
        self._decided: dict[Key, Choice] = {}
        self._lock = threading.Lock()
        # With every reflection averaged, only the order of the axes can change the labels.
        self._ignores_reflections = all(len(each.mirror) == len(each.patch) for each in predictor.recipe.stages())

    def key(self, grid: Grid) -> Key | None:
        """Scans with the same key share a decision. None if it needs no evidence."""
        recipe = self._predictor.recipe
        is_open = recipe.seeks_orientation and grid.is_oriented and min(grid.size) > 1
        return (grid.orientation, recipe.orientation_for(grid)) if is_open else None

    def known(self, grid: Grid) -> Choice | None:
        """None if `choose` has yet to run the network."""
        if key := self.key(grid):
            return self._decided.get(key)
        recipe = self._predictor.recipe
        basis = "option" if self._is_given else "default" if recipe.is_orientation_unknown else "model"
        return Choice(recipe.orientation_for(grid), basis)

    def choose(
        self, scan: Scan, cohort: Iterable[Scan] | None = None, tell: Callable[[str], None] | None = None
    ) -> Choice:
        """`cohort` has all scans with its key, of which few are read. Without it, later calls may bring more."""
        with self._lock:
            if choice := self.known(scan.grid):
                return choice
            key = stored, usual = scan.grid.orientation, self._predictor.recipe.orientation_for(scan.grid)
            poll, tell = self._polls.setdefault(key, Poll(usual, self._ignores_reflections)), tell or (lambda _: None)
            warning = f"trying all 48 orientations on a scan that is stored as {stored}; --orientation spares that."
            own = self._ask(poll, [scan] if cohort is None else cohort, functools.partial(tell, warning))
            if cohort is None and not poll.majority and own:
                choice, text = _explained(stored, poll, own, self._established(poll))
            else:
                only = poll.opinions[0].verdict if len(poll.opinions) == 1 else None
                choice, text = _explained(stored, poll, poll.majority or only, self._established(poll))
            if cohort is not None or poll.is_over:
                self._decided[key] = choice
            tell(text)
            return choice

    def _ask(self, poll: Poll, scans: Iterable[Scan], announce: Callable[[], None]) -> Verdict | None:
        """Gives the last one's verdict."""
        probe, verdict = None, None
        for scan in scans:
            each = Probe(self._predictor, scan)
            if scan.voxels.min() == scan.voxels.max() or not each.can_show(poll.usual):
                continue
            votes = self._votes(poll).most_common(1)
            probe, verdict = each, poll.ask(each, votes[0][0] if votes else None, announce)
            if poll.is_over:
                break
        if probe and verdict and len(poll.opinions) == 1 and poll.is_refuted_elsewhere(probe, verdict):
            poll.opinions.clear()
            return None
        return verdict

    def _votes(self, poll: Poll) -> Counter[str]:
        """Of the scans that are stored otherwise. A model was trained in one orientation, however they are."""
        verdicts = (each.verdict for other in self._polls.values() if other is not poll for each in other.opinions)
        return Counter(poll.like(each.orientation) for each in verdicts if not each.is_side_unsure)

    def _established(self, poll: Poll) -> str | None:
        (first, most), (_, fewer) = [*self._votes(poll).most_common(2), ("", 0), ("", 0)][:2]
        return first if most > max(fewer, 1) else None


def _explained(stored: str, poll: Poll, found: Verdict | None, established: str | None) -> tuple[Choice, str]:
    if established and (not found or found.orientation not in (poll.usual, established)):
        orientation, basis = established, "evidence"
        reason, doubt = "in which it is surest of other scans", "These show no such preference: check them"
    elif not found:
        orientation, basis = poll.usual, "default"
        reason, doubt = "since it is not clearly surest of any", "It may have been trained otherwise: check them"
    else:
        orientation, basis, reason, doubt = found.orientation, "evidence", "in which it is surest", None
        if found.is_side_unsure:
            doubt = "But it is about as sure with left and right swapped: check the sides"
        elif poll.is_divided:
            doubt = "But some of them fit another, so their headers may be wrong: check them"
    action = "stay so" if orientation == stored else f"are turned to {orientation}"
    text = f"the model records no orientation, and scans stored as {stored} {action}, {reason}."
    text += f" {doubt}, or pass --orientation." if doubt else ""
    return Choice(orientation, basis, text if doubt else None), text
