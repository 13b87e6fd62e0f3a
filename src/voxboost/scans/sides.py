"""Notices labels whose names put them on the wrong side of the patient."""

import re
from collections.abc import Mapping

import numpy

from voxboost.scans.scan import Grid

_SAMPLED = 1 << 20  # voxels
_LEAST_APART = 5  # millimetres
_SIDES = {**dict.fromkeys(("l", "lh", "lt"), "left"), **dict.fromkeys(("r", "rh", "rt"), "right")}
_WORD = re.compile(r"[A-Za-z]?\d+|[A-Z]+(?![a-z])|[A-Z]?[a-z]+")  # the L of the vertebra L1 is no side


def are_swapped(labels: numpy.ndarray, grid: Grid, names: Mapping[int, str]) -> bool:
    """Whether most structures that are named left lie to the right of their partners."""
    by_words = {_words(name): label for label, name in names.items()}
    pairs = [
        (label, by_words[partner])
        for words, label in by_words.items()
        if "left" in words and (partner := words - {"left"} | {"right"}) in by_words
    ]
    if not pairs or not grid.is_oriented:
        return False
    step = max(round((labels.size / _SAMPLED) ** (1 / 3)), 1)
    sample = labels[::step, ::step, ::step]
    places = numpy.nonzero(sample)
    rightwards, found = grid.affine[0, 2::-1] @ places * step, sample[places]
    length = max(names) + 1
    counts, sums = (numpy.bincount(found, weights, length) for weights in (None, rightwards))
    gaps = [
        sums[left] / counts[left] - sums[right] / counts[right]
        for left, right in pairs
        if counts[left] and counts[right]
    ]
    return bool(sum(gap > _LEAST_APART for gap in gaps) > len(gaps) / 2)


def _words(name: str) -> frozenset[str]:
    return frozenset(_SIDES.get(word.lower(), word.lower()) for word in _WORD.findall(name))
