"""Finds nnU-Net's results folders from the ways in which people name a model."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from voxboost.integrations import model_files

_DEFAULT_NAMES = "nnUNetTrainer__nnUNetPlans__"
_DEEPEST = 4  # folders between an archive's top and a results folder
_DATASET = re.compile(r"Dataset(\d+)_(.*)")


class Location(NamedTuple):
    folder: Path
    fold: str | None = None
    checkpoint: str | None = None


def is_checkpoint(path: Path) -> bool:
    return path.suffix == ".pth" and _is_fold(path.absolute().parent) and not model_files.holds_network(path)


def _is_fold(folder: Path) -> bool:
    return folder.name.startswith("fold_") and (folder.parent / "plans.json").is_file()


def dataset_named(name: str) -> Path | None:
    """By its number, its name or both. None if that is not what the name means."""
    results, is_certain = os.environ.get("nnUNet_results"), name.isdecimal() or _DATASET.fullmatch(name)  # noqa: SIM112
    if not results:
        if is_certain:
            raise ValueError(f"there is no folder {name}, and nnUNet_results is not set to look for it in")
        return None
    datasets = [match for path in sorted(Path(results).glob("Dataset*")) if (match := _DATASET.fullmatch(path.name))]
    found = [
        each[0] for each in datasets if name in (each[0], each[2]) or (name.isdecimal() and int(name) == int(each[1]))
    ]
    if len(found) > 1:
        raise ValueError(f"{name} may be any of {', '.join(found)} in {results}")
    if is_certain and not found:
        raise ValueError(f"{results} has no dataset {name}; it has {', '.join(each[0] for each in datasets) or 'none'}")
    return Path(results, found[0]) if found else None


def locate(path: Path, configurations: Sequence[str]) -> list[Location]:
    """One for each of these configurations, or else the only one that is there."""
    whole = Path(os.path.abspath(path))
    if path.is_file():
        given = Location(whole.parents[1], whole.parent.name.removeprefix("fold_"), whole.name)
    elif _is_fold(whole):
        given = Location(whole.parent, whole.name.removeprefix("fold_"))
    else:
        folders = _results_folders(path)
        return [Location(_chosen(path, folders, name)) for name in configurations or [""]]
    return [given._replace(folder=_chosen(path, [given.folder], name)) for name in configurations or [""]]


def _results_folders(path: Path) -> list[Path]:
    for depth in range(_DEEPEST + 1):
        if found := sorted(each.parent for each in path.glob("*/" * depth + "plans.json")):
            return found
    raise ValueError(f"{path} has no plans.json, as nnU-Net's results do, and is no MONAI bundle")


def _chosen(path: Path, folders: Sequence[Path], configuration: str) -> Path:
    found = [
        each for each in folders if not configuration or f"__{each.absolute().name}".endswith(f"__{configuration}")
    ]
    usual = [each for each in found if each.name == _DEFAULT_NAMES + configuration]
    if len(usual or found) == 1:
        return (usual or found)[0]
    if len({each.parent for each in found}) > 1:
        raise ValueError(f"{path} holds several datasets; pass one of {', '.join(map(str, found))}")
    choices = ", ".join(each.absolute().name.removeprefix(_DEFAULT_NAMES) for each in found or folders)
    problem = "holds several models" if found else f"has no configuration {configuration}"
    raise ValueError(f"{path} {problem}; -c can be {choices}")
