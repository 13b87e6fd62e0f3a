"""What a model's entropies in several orientations say about the one that it was trained in."""

import itertools
import math
import statistics
from collections.abc import Mapping
from typing import NamedTuple

Entropies = Mapping[str, float]  # by orientation; infinite where the model found too little to judge by

_OPPOSITE = str.maketrans("RLAPSI", "LRPAIS")
_CLEAR = 1.1  # the ratio of two entropies that is more than a near tie
_SLACK = 0.005  # nats, so that the ratio of two tiny entropies is never clear
_STANDS_OUT = 1.25  # the ratio by which a winner must beat the typical orientation
# For one that is to be accepted after meeting only so many of its neighbours: its ratio to each, and to their median.
SHORT_CUTS = {3: (1.55, 1.55), 4: (1.3, 1.7), 7: (_CLEAR, 1.55)}


class Verdict(NamedTuple):
    orientation: str
    is_side_unsure: bool = False  # the model is about as sure with left and right swapped


def anatomical_axes(orientation: str) -> str:
    """The same order of axes, each growing towards the right, anterior or superior."""
    return orientation.translate(str.maketrans("LPI", "RAS"))


def is_orientation(letters: str) -> bool:
    """Whether they name one direction along each of the three anatomical axes."""
    return sorted(anatomical_axes(letters)) == sorted("RAS")


def reflected(orientation: str, *axes: int) -> str:
    return "".join(letter.translate(_OPPOSITE) if axis in axes else letter for axis, letter in enumerate(orientation))


def orders(orientation: str) -> list[str]:
    """Its three directions, in every order."""
    return list(map("".join, itertools.permutations(orientation)))


def in_order_of(orientation: str, other: str) -> str:
    """Its three directions, with its axes in the other's order."""
    return next(each for each in orders(orientation) if anatomical_axes(each) == anatomical_axes(other))


def all_orientations(first: str) -> list[str]:
    flips = [axes for count in range(4) for axes in itertools.combinations(range(3), count)]
    return [reflected(order, *axes) for order in orders(first) for axes in flips]


def neighbours(orientation: str) -> list[str]:
    """Those that a model most easily mistakes for it: one reflection, LPS for RAS, and then two axes swapped."""
    i, j, k = list(orientation)
    return [*(reflected(orientation, *axes) for axes in ([0], [1], [2], [0, 1])), j + i + k, k + j + i, i + k + j]


def beats(entropy: float, other: float, ratio: float = _CLEAR) -> bool:
    return entropy * ratio + _SLACK < other


def is_far_ahead(orientation: str, entropies: Entropies, of_each: float, of_median: float) -> bool:
    """Whether it beats the others by so much that the rest need not be tried."""
    own, others = entropies[orientation], [value for each, value in entropies.items() if each != orientation]
    # Where the model finds nothing, that does not tell how sure it is of something that it finds by mistake.
    found = [value for value in others if math.isfinite(value)]
    return bool(found) and beats(own, min(found), of_each) and beats(own, statistics.median(found), of_median)


def verdict(usual: str, entropies: Entropies) -> Verdict | None:
    """None if no orientation stands out. The `usual` one stays unless it is clearly beaten, and so does its side."""
    least = min(entropies.values())
    if not beats(least, statistics.median(entropies.values()), _STANDS_OUT):
        return None
    tied = [each for each, value in entropies.items() if not beats(least, value)]
    side = "R" if "R" in usual else "L"
    chosen = min(tied, key=lambda each: (each != usual, side not in each, entropies[each]))
    if chosen != usual and len(set(map(anatomical_axes, tied))) > 1:  # a model that is lost has several favourites
        return None
    return Verdict(chosen, any(("R" in each) != ("R" in chosen) for each in tied))
