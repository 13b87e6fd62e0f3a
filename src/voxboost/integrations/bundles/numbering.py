"""Which number each class or mask is written as, and what each written number means."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy
from torch import nn

from voxboost.integrations.bundles import probing
from voxboost.integrations.bundles.metadata import Metadata
from voxboost.integrations.bundles.postprocessing import Ending
from voxboost.integrations.bundles.probing import Paint

_MOST_NESTED = 4  # more masks than this are taken for separate organs, and their combinations are not named


class Numbering(NamedTuple):
    names: Mapping[int, str]
    regions: Sequence[int] | None = None  # a label for each mask
    order: Sequence[int] | None = None  # in which the masks are painted, unless it is their own
    adds: bool = False  # the labels of overlapping masks, in place of painting over
    notes: Sequence[str] = ()

    @property
    def can_stream(self) -> bool:
        return not self.adds and self.order is None

    def painted(self, masks: numpy.ndarray) -> numpy.ndarray:
        if len(regions := self.regions or ()) != len(masks):
            raise ValueError(
                f"the bundle gives {len(masks)} masks, which may overlap: give each a label with --regions"
            )
        labels = numpy.zeros(masks.shape[1:], numpy.int32)
        for channel in self.order or range(len(masks)):
            labels[masks[channel]] = regions[channel] + (labels[masks[channel]] if self.adds else 0)
        return labels


def choose(ending: Ending, whole: Ending, metadata: Metadata, network: nn.Module, regions: Any) -> Numbering:
    """`whole` is the `ending` with no step left out."""
    renumbers, would_renumber = probing.may_renumber(ending), probing.may_renumber(whole)
    names = metadata.channel_names or ({} if would_renumber else metadata.label_names)
    channels = _channel_names(names, network, ending.gives_masks)
    # Names that do not fit the channels are of the numbers that the bundle writes.
    written = (metadata.label_names or ({} if channels else names)) if renumbers == would_renumber else {}
    if ending.gives_masks:
        own = probing.painting(whole, len(channels)) if would_renumber else None
        if own and renumbers and not regions:
            return _named_or_noted(written or _painted_names(own, channels, names))
        if own and renumbers and len(channels) > 1 and own([0]) is not None:
            raise ValueError("it gives its masks labels itself: for --regions, also pass --no-postprocessing")
        return _painted_by_us(ending, channels, names if channels or not would_renumber else {}, regions, own)
    if regions:
        raise ValueError("--regions is for sigmoids, but it takes the largest class")
    if written or not channels:
        return Numbering(written)
    if len(channels) == 1:
        return Numbering({1: channels[0]})
    if not renumbers:
        return Numbering(names)
    numbers = [probing.number_of(ending, len(channels), [each]) for each in range(len(channels))]
    if None in numbers or not any(numbers):
        return _named_or_noted({})
    groups = {own: [name for name, each in zip(channels, numbers, strict=True) if each == own] for own in numbers}
    return Numbering({number: " or ".join(group) for number, group in groups.items() if number})


def _named_or_noted(names: Mapping[int, str]) -> Numbering:
    note = "the labels have no names, since the bundle does not say how its post-processing numbers them."
    return Numbering(names, notes=[] if names else [note])


def _painted_names(paint: Paint, channels: Sequence[str], names: Mapping[int, str]) -> Mapping[int, str]:
    """Metadata that lists a background with no mask, and just the numbers that are written, describes those."""
    found = _mask_names(paint, channels)
    return names if len(names) > len(channels) > 1 and found.keys() == names.keys() - {0} else found


def _painted_by_us(
    ending: Ending, channels: Sequence[str], names: Mapping[int, str], regions: Any, own: Paint | None
) -> Numbering:
    numbering = _for_masks(ending, channels, regions, own)
    if len(numbering.regions or ()) != len(channels):
        structures = [name for _, name in sorted(names.items()) if not _is_background(name)]
        labels = [label for label in numbering.regions or () if label]
        fits = len(structures) == len(labels)
        return numbering._replace(names=dict(zip(labels, structures, strict=True)) if fits else {})

    def paint(chosen: Sequence[int]) -> int:
        return int(numbering.painted(numpy.isin(range(len(channels)), chosen)[:, None])[0])

    return numbering._replace(names=_mask_names(paint, channels, are_exclusive=ending.activation == "softmax"))


def _for_masks(ending: Ending, channels: Sequence[str], regions: Any, own: Paint | None) -> Numbering:
    structures = _structures(channels)
    if regions:
        order = _priorities(own, channels) if own and len(structures) <= _MOST_NESTED else None
        return Numbering({}, regions, None if order == list(range(len(channels))) else order)
    if ending.activation == "softmax" and channels:
        return Numbering({}, list(range(len(channels))))
    if len(structures) > _MOST_NESTED:
        raise ValueError(f"its {len(structures)} masks may overlap: give each a label with --regions, such as 1,2,3")
    bits = [1 << structures.index(each) if each in structures else 0 for each in range(len(channels))]
    if len(structures) < 2:
        return Numbering({}, bits if structures else [1])
    note = "the bundle's masks may overlap, so each combination of them has a label; --regions gives one to each mask."
    return Numbering({}, bits, adds=True, notes=[note])


def _channel_names(names: Mapping[int, str], network: nn.Module, are_masks: bool) -> list[str]:
    """Empty if the names cannot be those of the channels. Some metadata counts a background that has no mask."""
    if sorted(names) != list(range(len(names))):
        return []
    listed = [names[number] for number in sorted(names)]
    options = [listed, listed[1:]] if are_masks and listed and _is_background(listed[0]) else [listed]
    widths = [len(each) for each in network.parameters() if each.dim()]
    return next(
        (each for width in reversed(widths) for each in options if len(each) == width), [] if widths else listed
    )


def _is_background(name: str) -> bool:
    return name.lower() == "background"


def _structures(channels: Sequence[str]) -> list[int]:
    return [number for number, name in enumerate(channels) if not _is_background(name)]


def _combinations(structures: Sequence[int]) -> list[tuple[int, ...]]:
    return [each for count in range(1, len(structures) + 1) for each in itertools.combinations(structures, count)]


def _priorities(paint: Paint, channels: Sequence[str]) -> list[int]:
    """The channels, with those that the bundle paints over others last."""
    numbers = [paint(each) for each in _combinations(_structures(channels))]
    if None in numbers:
        return list(range(len(channels)))
    wins = [0 if _is_background(name) else numbers.count(paint([each])) for each, name in enumerate(channels)]
    return sorted(range(len(channels)), key=wins.__getitem__)


def _mask_names(paint: Paint, channels: Sequence[str], are_exclusive: bool = False) -> dict[int, str]:
    structures = _structures(channels)
    may_nest = len(structures) <= _MOST_NESTED and not are_exclusive
    groups: dict[int | None, list[set[int]]] = {}
    for chosen in _combinations(structures) if may_nest else [(each,) for each in structures]:
        groups.setdefault(paint(chosen), []).append(set(chosen))

    def listed(chosen: set[int], word: str) -> str:
        return f" {word} ".join(channels[each] for each in sorted(chosen))

    def name(group: list[set[int]]) -> str:
        always, ever = set.intersection(*group), set.union(*group)
        never = set(structures) - ever if may_nest else set()
        if always and (len(group) == 2 ** len(ever - always) or not may_nest):
            text = listed(always, "and")
        elif not may_nest or len(group) == 2 ** len(ever) - 1:
            text = listed(ever, "or")
        else:
            return "; or ".join(name([each]) for each in group)
        return f"{text} without {listed(never, 'or')}" if never else text

    return {} if None in groups else {number: name(group) for number, group in groups.items() if number}
