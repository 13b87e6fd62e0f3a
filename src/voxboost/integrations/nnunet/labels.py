"""The labels of a `dataset.json`, and what each number that the model writes means."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

_LARGEST = 2**16 - 1  # nnU-Net writes uint16


class Labels(NamedTuple):
    classes: int
    regions: list[int] | None  # the number that each is written as
    names: dict[int, str]  # of the numbers that are written
    foreground: list[int]  # every training label but the background
    unwritten: Sequence[str] = ()  # names whose number the network has no class for

    @classmethod
    def of(cls, dataset: Mapping[str, Any]) -> "Labels":
        given = dataset["labels"]
        if not isinstance(given, Mapping):
            raise ValueError(f"labels must give a number for each name, not {given!r:.60}")
        listed = {str(name): _numbers(f"the label {name}", value) for name, value in given.items() if name != "ignore"}
        trained = {label for values in listed.values() for label in values}
        foreground = sorted(trained - {0})
        if not foreground:
            raise ValueError("labels has only the background")
        if all(len(values) == 1 for values in listed.values()):
            # The network has a class for each label, and the class's index is written, whatever the label's number.
            names = {index: _names_of([index], listed) for index in sorted(trained) if index < len(trained)}
            unwritten = [name for name, (label,) in listed.items() if label not in names]
            return cls(len(trained), None, names, foreground, unwritten)
        regions = {name: set(values) for name, values in listed.items() if any(values)}
        order = _numbers("regions_class_order", dataset["regions_class_order"])
        if len(order) != len(regions):
            raise ValueError(f"regions_class_order has {len(order)} entries for {len(regions)} regions")
        background = next((name for name in listed if name not in regions), "background")
        return cls(len(order), order, {**_region_names(regions, order), 0: background}, foreground)


def number(what: str, value: Any) -> int:
    """A label, which nnU-Net also takes as text or with a decimal point."""
    try:
        if int(value) == float(value) and 0 <= int(value) <= _LARGEST:
            return int(value)
    except (TypeError, ValueError, OverflowError):
        pass
    raise ValueError(f"{what} must be a whole number from 0 to {_LARGEST}, not {value!r:.60}")


def _numbers(what: str, value: Any) -> list[int]:
    return [number(what, each) for each in (value if isinstance(value, (list, tuple)) and value else [value])]


def _names_of(values: list[int], listed: Mapping[str, list[int]]) -> str:
    return " and ".join(name for name in listed if listed[name] == values)


def _region_names(regions: Mapping[str, set[int]], order: Sequence[int]) -> dict[int, str]:
    """Regions are painted in turn, so a number stands for what the later ones leave of its own."""
    painted = list(zip(regions.items(), order, strict=True))
    written_as = {label: written for (_, labels), written in painted for label in labels}
    names = {}
    for written in sorted(set(order)):
        kept = {
            name: {label for label in labels if written_as[label] == written}
            for (name, labels), own in painted
            if own == written
        }
        chosen: list[str] = []
        for name in sorted(kept, key=lambda name: (-len(kept[name]), kept[name] != regions[name])):
            if not any(kept[name] <= kept[larger] for larger in chosen):
                chosen.append(name)
        whole = [name for name in kept if name in chosen and kept[name] == regions[name]]
        names[written] = " and ".join([*whole, *(f"rest of {name}" for name in chosen if name not in whole)])
    return names
