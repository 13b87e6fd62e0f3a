"""Keeps labels that are about to be replaced, and that could not be made again."""

import itertools
import os
import shutil
from pathlib import Path

from voxboost.core import files
from voxboost.scans import receipts
from voxboost.scans.cases import Case

FOLDER = "voxboost-earlier"


def _place_for(path: Path) -> Path:
    """In the first numbered folder that lacks its name."""
    places = (path.parent / FOLDER / str(number) / path.name for number in itertools.count(1))
    target = next(place for place in places if not os.path.lexists(place))
    target.parent.mkdir(parents=True, exist_ok=True)
    receipts.write(Case("", [], target), receipts.Receipt("", {}))  # so that no search takes it for a scan
    return target


def move(path: Path) -> Path:
    return path.rename(_place_for(path))


def copy(path: Path) -> Path:
    """Of a file or a folder."""
    target = _place_for(path)
    if path.is_dir():
        with files.replacing_folder(target) as partial:
            shutil.copytree(path, partial, dirs_exist_ok=True)
    else:
        with files.replacing(target) as partial:
            shutil.copyfile(path, partial)
    return target
