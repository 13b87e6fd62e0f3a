"""Asks scans that are stored alike, one by one, until two agree on an orientation. Any one of them may be spoiled."""

import math
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from voxboost.scans.orientation import evidence
from voxboost.scans.orientation.evidence import Verdict
from voxboost.scans.orientation.probes import Probe

_MOST_SCANS = 6
_MOST_SEARCHES = 3  # through every orientation
_AS_SURE = 1.2  # the ratio within which another scan's entropy bears out the first's


class Opinion(NamedTuple):
    verdict: Verdict
    entropy: float


class Poll:
    def __init__(self, usual: str, ignores_reflections: bool) -> None:
        """`usual` is what these scans would be given as without evidence."""
        self.usual, self._ignores_reflections = usual, ignores_reflections
        self.opinions: list[Opinion] = []
        self._scans = self._searches = 0

    @property
    def majority(self) -> Verdict | None:
        counts = Counter(each.verdict.orientation for each in self.opinions)
        return next((each.verdict for each in self.opinions if counts[each.verdict.orientation] > 1), None)

    @property
    def is_over(self) -> bool:
        return self.majority is not None or self._scans >= _MOST_SCANS

    @property
    def is_divided(self) -> bool:
        return len({each.verdict.orientation for each in self.opinions}) > 1

    def like(self, orientation: str) -> str:
        """Where only the order of the axes counts, none is reflected."""
        return evidence.in_order_of(self.usual, orientation) if self._ignores_reflections else orientation

    def ask(self, probe: Probe, likely: str | None, announce: Callable[[], None]) -> Verdict | None:
        """`likely` is what scans that are stored otherwise have shown. `announce` is called before a long search."""
        self._scans += 1
        verdict = next((each.verdict for each in self.opinions if self._bears_out(probe, each)), None)
        verdict = verdict or self._by_short_cut(probe, likely or self.usual) or self._by_trying_all(probe, announce)
        if verdict:
            self.opinions.append(Opinion(verdict, probe.entropies([verdict.orientation])[verdict.orientation]))
        return verdict

    def _bears_out(self, probe: Probe, opinion: Opinion) -> bool:
        orientation = opinion.verdict.orientation
        entropy = probe.entropies([orientation]).get(orientation, math.inf)
        if evidence.beats(opinion.entropy, entropy, _AS_SURE):
            return False
        return orientation == self.usual or evidence.beats(entropy, probe.entropies([self.usual])[self.usual])

    def _by_short_cut(self, probe: Probe, likely: str) -> Verdict | None:
        for count, ratios in () if self._ignores_reflections else evidence.SHORT_CUTS.items():
            entropies = probe.entropies([self.usual, likely, *evidence.neighbours(likely)[:count]])
            if likely in entropies and evidence.is_far_ahead(likely, entropies, *ratios):
                return Verdict(likely)
        return None

    def _by_trying_all(self, probe: Probe, announce: Callable[[], None]) -> Verdict | None:
        """Neighbours that are all alike are no reason to stop: a model may be equally lost in every wrong one."""
        if self._searches >= _MOST_SEARCHES:
            return None
        self._searches += 1
        if self._ignores_reflections:
            return evidence.verdict(self.usual, probe.entropies(evidence.orders(self.usual)))
        announce()
        return evidence.verdict(self.usual, probe.entropies(evidence.all_orientations(self.usual)))

    def is_refuted_elsewhere(self, probe: Probe, verdict: Verdict) -> bool:
        """By another window of the only scan that there is."""
        for other in probe.elsewhere() if verdict.orientation != self.usual else ():
            entropies = other.entropies([self.usual, verdict.orientation])
            if min(entropies.values()) < math.inf:
                return not evidence.beats(entropies[verdict.orientation], entropies[self.usual])
        return False
