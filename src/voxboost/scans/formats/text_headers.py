"""What NRRD and MetaImage headers say that ITK does not pass on. This needs no ITK, which is slow to import."""

import contextlib
import math
import os
import re
from collections.abc import Iterable
from pathlib import Path

from voxboost.scans.formats import names
from voxboost.scans.scan import BadScan

_LONGEST = 1 << 22  # bytes, with a list of data files
_DATA_FILE = re.compile(rb"^[ \t]*(?:data ?file:(?!=)|ElementDataFile[ \t]*[=:])(.*)\n?", re.MULTILINE | re.IGNORECASE)
_LIST = re.compile(r"LIST(?:\s+(\d+)D?)?", re.IGNORECASE)
_NUMBERED = re.compile(r"(.*%\d*d.*?)((?:\s+-?\d+)*)")


def is_nrrd(path: Path) -> bool:
    return names.ending(path) in (".nrrd", ".nhdr")


def _start(path: Path) -> bytes:
    with open(path, "rb") as file:
        return file.read(_LONGEST)


def read(path: Path) -> bytes:
    start = _start(path)
    end = re.search(rb"\n\r?\n", start) if is_nrrd(path) else _DATA_FILE.search(start)
    return start[: end.end()] if end else start


def field(header: bytes, name: str) -> str:
    """In lower case. NRRD's `key:=value` lines are comments of a kind, and not fields."""
    found = re.search(rf"(?im)^[ \t]*{name}[ \t]*[:=](?!=)(.*)", header.decode("utf-8", "replace"))
    return found[1].strip().lower() if found else ""


def data_files(path: Path) -> list[Path]:
    """Those that hold equal shares of the voxels, as ITK finds them. None if the voxels follow the header."""
    header = read(path)
    found = _DATA_FILE.search(header)
    if not found or (named := os.fsdecode(found[1].strip())).upper() == "LOCAL":
        return []
    sizes = [int(each) for each in field(header, "sizes" if is_nrrd(path) else "DimSize").split()]
    if listed := _LIST.fullmatch(named):
        lines = os.fsdecode(_start(path)[found.end() :]).split("\n")
        files = [path.parent / line.strip() for line in lines if line.strip()]
        needed = math.prod(sizes[int(listed[1] or 0) or -1 :])
        # ITK leaves these voxels unread, without complaint.
        if not is_nrrd(path) and lines[-1].strip() and len(files) <= needed:
            raise BadScan(path, "its list of data files must end with a line break")
        if not is_nrrd(path) and int(listed[1] or 0) >= len(sizes):
            raise BadScan(path, f"ITK cannot read its {named}: name the one data file in its place")
    elif numbered := _NUMBERED.fullmatch(named):
        needed = math.prod(sizes[-1:])
        files = _numbered(path, numbered[1], [int(each) for each in numbered[2].split()], needed)
    else:
        choices = [path.parent / (named + packing) for packing in ([""] if is_nrrd(path) else ["", ".gz", ".Z"])]
        return [next(filter(os.path.exists, choices), choices[0])]
    if is_nrrd(path) or not all(map(os.path.exists, files[:needed])):  # ITK counts NRRD's, and opening names the rest
        return files
    if len(files) < needed:
        raise BadScan(path, f"it is cut short: its header needs {needed:,} data files, but names {len(files):,}")
    return files[:needed]


def _numbered(path: Path, pattern: str, numbers: list[int], slices: int) -> list[Path]:
    """Up to the first that is missing, since the range may be of any length."""
    first = numbers[0] if numbers else 1
    last = numbers[1] if len(numbers) > 1 else first + slices - 1
    step = numbers[2] if len(numbers) > 2 else (last - first) // slices if len(numbers) == 2 else 1
    if step == 0 or (step < 0 and not is_nrrd(path)):  # ITK would repeat one slice, or read none
        raise BadScan(path, f"its header needs a positive step after the first and last numbers for {pattern}")
    files = []
    for number in range(first, last + (1 if step > 0 else -1), step):
        files.append(path.parent / (pattern % number))
        if not os.path.exists(files[-1]):
            break
    return files


def data_files_among(paths: Iterable[Path]) -> list[Path]:
    """Of any of these that are headers. A bad one gives none, and reading it will say why."""
    files: list[Path] = []
    for path in paths:
        if names.ending(path) == names.ANALYZE:
            files += filter(None, [names.analyze_voxels(path)])
        elif names.ending(path) in names.WITH_TEXT_HEADERS and os.path.isfile(path):
            with contextlib.suppress(OSError, ValueError, TypeError, ArithmeticError):
                files += data_files(path)
    return files
