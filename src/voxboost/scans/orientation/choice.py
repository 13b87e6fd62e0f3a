"""Decides once for each way in which scans are stored."""

import itertools
import math
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from voxboost.scans.orientation import evidence
from voxboost.scans.orientation.evidence import Verdict
from voxboost.scans.orientation.probes import Probe
from voxboost.scans.prediction import Predictor
from voxboost.scans.scan import Grid, Scan

_MOST_SEARCHES = 3  # through every orientation, for one way of storing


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
            found = self._search(key, self._probes(usual, witnesses), tell)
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

    def _probes(self, usual: str, witnesses: Iterable[Scan]) -> Iterator[Probe]:
        probe, count = None, 0
        for scan in witnesses:
            if (each := Probe(self._predictor, scan)).entropies([usual]):  # or else it will fail in its own turn
                probe, count = each, count + 1
                yield probe
        if probe and count == 1:
            yield from probe.elsewhere()

    def _search(self, key: tuple[str, str], probes: Iterator[Probe], tell: Callable[[str], None]) -> Verdict | None:
        """A scan is turned only if a second probe, where there is one, agrees: the first may be a spoiled scan."""
        usual, recipe = key[1], self._predictor.recipe.stages()[0]
        # With every reflection averaged, only the order of the axes can change the labels.
        ignores_reflections = len(recipe.mirror) == len(recipe.patch)
        candidates = evidence.orders(usual) if ignores_reflections else evidence.all_orientations(usual)
        proposal, is_contested = None, False
        for probe in itertools.islice(probes, _MOST_SEARCHES + 1):
            if proposal:
                rivals = [] if ignores_reflections else evidence.neighbours(proposal.orientation)
                entropies = probe.entropies([usual, proposal.orientation, *rivals])
                own, least = entropies.get(proposal.orientation, math.inf), min(entropies.values())
                if evidence.beats(own, entropies[usual]) and not evidence.beats(least, own):
                    return proposal
                if least == math.inf:
                    continue
                proposal, is_contested = None, True
            elif not (ignores_reflections or is_contested):
                likely = self._trained_in or usual
                for count, ratios in evidence.SHORT_CUTS.items():
                    entropies = probe.entropies([usual, likely, *evidence.neighbours(likely)[:count]])
                    if likely in entropies and evidence.is_far_ahead(likely, entropies, *ratios):
                        return Verdict(likely)
            if self._searches[key] >= _MOST_SEARCHES:
                break
            if not self._searches[key]:
                tell(f"trying {len(candidates)} orientations for scans stored as {key[0]}; --orientation spares that.")
            self._searches[key] += 1
            proposal = evidence.verdict(usual, probe.entropies(candidates))
            if proposal and proposal.orientation == usual:
                return proposal
        return None if is_contested else proposal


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
