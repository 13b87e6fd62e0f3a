"""Ranks a cohort's results by how much they need a look, and says why."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy

from voxboost.scans.cohort import Cohort, Entry

UNUSUAL = 3.5  # robust deviations from the median
_LEAST_TO_COMPARE = 3  # scans
_DEVIATIONS_PER_MEDIAN = 1.4826  # in a normal distribution
_LEAST_SPREAD = 0.05  # of the median, so that near-identical scans raise no alarm
_LEAST_ENTROPY_SPREAD = 0.002  # nats


class Standing(NamedTuple):
    entry: Entry
    confidence: float | None
    reasons: Sequence[str]  # for doubt
    remarks: Sequence[str]


def ranked(cohort: Cohort) -> list[Standing]:
    """First the doubtful results and then the rest, each with the least sure first."""
    unsure, odd = _unsure([each.confidence for each in cohort.summaries]), _odd_volumes(cohort)
    has_labels = [row.any() for row in cohort.sizes]
    is_empty_usual = 0 < 2 * sum(has_labels) < len(has_labels)  # as where most scans have no lesion
    empty, others = [], []
    for row, (entry, summary) in enumerate(zip(cohort.entries, cohort.summaries, strict=True)):
        if has_labels[row] or summary.is_edited:
            reasons = list(filter(None, [unsure[row], *summary.doubts, odd.get(row)]))
            remarks = ["Its labels were edited after they were made."] if summary.is_edited else []
            others.append(Standing(entry, summary.confidence, reasons, remarks))
        elif is_empty_usual:
            others.append(Standing(entry, None, [], ["Nothing was labelled, as in most of these scans."]))
        else:
            empty.append(Standing(entry, None, ["nothing was labelled"], []))
    return [*empty, *sorted(others, key=lambda each: (not each.reasons, each.confidence or math.inf))]


def _unsure(confidences: Sequence[float | None]) -> list[str | None]:
    """By the median and its deviation, which the doubtful results themselves do not move."""
    entropies = [-math.log(each) for each in confidences if each]
    if len(entropies) < _LEAST_TO_COMPARE:
        return [None] * len(confidences)
    median = float(numpy.median(entropies))
    deviation = float(numpy.median(numpy.abs(numpy.subtract(entropies, median)))) * _DEVIATIONS_PER_MEDIAN
    least = math.exp(-median - UNUSUAL * max(deviation, median * _LEAST_SPREAD, _LEAST_ENTROPY_SPREAD))
    reason = f"the model is far less sure of it than of most, whose confidence is about {math.exp(-median):.3f}"
    return [reason if each and each < least else None for each in confidences]


def _odd_volumes(cohort: Cohort) -> dict[int, str]:
    """Each scan's least usual structure, if that is unusual, by its row."""
    sizes, rows = cohort.sizes[cohort.is_comparable], numpy.flatnonzero(cohort.is_comparable).tolist()
    if len(sizes) < _LEAST_TO_COMPARE or not cohort.structures:
        return {}
    medians = numpy.median(sizes, 0)
    distances = numpy.abs(sizes - medians)
    spreads = numpy.maximum(numpy.median(distances, 0) * _DEVIATIONS_PER_MEDIAN, medians * _LEAST_SPREAD)
    # Where most scans lack a structure, only the mean says what is usual.
    spreads = numpy.where(spreads > 0, spreads, distances.mean(0) + sizes.std(0))
    scores = distances / numpy.where(spreads > 0, spreads, 1)

    def reason(row: int, column: int) -> str:
        own, usual = (f"{as_figure(size)} {cohort.unit}" for size in (sizes[row, column], medians[column]))
        return f"{cohort.structures[column].title} has {own}, where the median is {usual}"

    worst = enumerate(scores.argmax(1))
    return {rows[row]: reason(row, column) for row, column in worst if scores[row, column] > UNUSUAL}


def as_figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
