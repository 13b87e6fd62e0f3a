"""Decides once for each way in which scans are stored."""

import itertools
import math
import threading
from collections import Counter
from collections.abc import Callable, Iterable
from typing import NamedTuple

from voxboost.scans.orientation import evidence
from voxboost.scans.orientation.evidence import Verdict
from voxboost.scans.orientation.probes import Probe
from voxboost.scans.prediction import Predictor
from voxboost.scans.scan import Grid, Scan

_MOST_SEARCHES = 3  # each on another scan, for one way of storing


class Choice(NamedTuple):
    orientation: str
    basis: str  # "option", "model", "evidence" or "default"
    note: str | None = None  # if the choice is in doubt


class Chooser:
    """Threads may share it."""

    def __init__(self, predictor: Predictor, is_given: bool) -> None:
        """`is_given` says that the user named the orientation."""
        self._predictor, self._is_given = predictor, is_given
        self._decided: dict[tuple[str, str], Choice] = {}  # by the stored and the usual orientation
        self._searches: Counter[tuple[str, str]] = Counter()
        self._trained_in: str | None = None  # as found for scans that are stored otherwise
        self._lock = threading.Lock()
        # With every reflection averaged, only the order of the axes can change the labels.
        first = predictor.recipe.stages()[0]
        self._ignores_reflections = len(first.mirror) == len(first.patch)

    def key(self, grid: Grid) -> tuple[str, str] | None:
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

    def choose(self, scan: Scan, witnesses: Iterable[Scan], tell: Callable[[str], None]) -> Choice:
        """`witnesses` have the scan's key, and may include it. Only as many are read as are needed."""
        if choice := self.known(scan.grid):
            return choice
        with self._lock:
            key = stored, usual = scan.grid.orientation, self._predictor.recipe.orientation_for(scan.grid)
            if key in self._decided:
                return self._decided[key]
            found = self._search(key, witnesses, tell)
            text = _explanation(stored, usual, found)
            if found:
                choice = Choice(found.orientation, "evidence", text if found.is_side_unsure else None)
                self._trained_in = found.orientation
            else:
                choice = Choice(usual, "default", text)
            if found or self._searches[key] >= _MOST_SEARCHES:  # or else the next scan may tell more
                self._decided[key] = choice
            tell(text)
            return choice

    def _search(self, key: tuple[str, str], witnesses: Iterable[Scan], tell: Callable[[str], None]) -> Verdict | None:
        """Scans are turned only if a second probe, where there is one, agrees: the first may be of a spoiled scan."""
        usual, probe, proposal, is_contested = key[1], None, None, False
        for scan in itertools.islice(witnesses, _MOST_SEARCHES + 1):
            if not (probe := Probe(self._predictor, scan)).entropies([usual]):  # it will fail in its own turn
                continue
            if proposal:
                if (agrees := self._agrees(probe, usual, proposal)) is None:
                    continue
                if agrees:
                    return proposal
                proposal, is_contested = None, True
            elif likely := self._by_short_cut(probe, usual):
                return Verdict(likely)
            if self._searches[key] >= _MOST_SEARCHES:
                break
            self._searches[key] += 1
            proposal = self._by_trying_all(probe, key, tell)
            if proposal and proposal.orientation == usual:
                return proposal
        if is_contested or not proposal or not probe:
            return None
        opinions = (self._agrees(each, usual, proposal) for each in probe.elsewhere())
        return proposal if next((each for each in opinions if each is not None), True) else None

    def _by_short_cut(self, probe: Probe, usual: str) -> str | None:
        likely = self._trained_in or usual
        for count, ratios in () if self._ignores_reflections else evidence.SHORT_CUTS.items():
            entropies = probe.entropies([usual, likely, *evidence.neighbours(likely)[:count]])
            if likely in entropies and evidence.is_far_ahead(likely, entropies, *ratios):
                return likely
        return None

    def _by_trying_all(self, probe: Probe, key: tuple[str, str], tell: Callable[[str], None]) -> Verdict | None:
        """Neighbours that are all alike are no reason to stop: a model may be equally lost in every wrong one."""
        stored, usual = key
        if self._ignores_reflections:
            return evidence.verdict(usual, probe.entropies(evidence.orders(usual)))
        tell(f"trying all 48 orientations on a scan that is stored as {stored}; --orientation spares that.")
        return evidence.verdict(usual, probe.entropies(evidence.all_orientations(usual)))

    def _agrees(self, probe: Probe, usual: str, proposal: Verdict) -> bool | None:
        """None if the model finds nothing there."""
        rivals = [] if self._ignores_reflections else evidence.neighbours(proposal.orientation)
        entropies = probe.entropies([usual, proposal.orientation, *rivals])
        own, least = entropies.get(proposal.orientation, math.inf), min(entropies.values())
        return None if least == math.inf else evidence.beats(own, entropies[usual]) and not evidence.beats(least, own)


def _explanation(stored: str, usual: str, found: Verdict | None) -> str:
    chosen = found.orientation if found else usual
    action = f"scans stored as {stored} " + ("stay so" if chosen == stored else f"are turned to {chosen}")
    if not found:
        return (
            f"the model records no orientation, and is not clearly surest of any, so {action}. If it was trained "
            "otherwise, pass --orientation."
        )
    if found.is_side_unsure:
        return (
            f"the model records no orientation, and {action}, in which it is surest. But it is about as sure with "
            "left and right swapped: check the sides, or pass --orientation."
        )
    return f"the model records no orientation, and {action}, in which it is surest."
