"""Tables of structures, as a spreadsheet opens them."""

import csv
import io
import re
from collections.abc import Sequence
from pathlib import Path

from voxboost.scans.structures import MILLILITRE, Structure, Unit, unit_for

HEADINGS = "label", "name", "voxels", "millilitres"


def as_text(name: str) -> str:
    """A spreadsheet would take these for formulas."""
    return f"'{name}" if name.lstrip()[:1] in ("=", "+", "-", "@") else name


def as_number(value: float | None) -> str:
    return "" if value is None else f"{value:.6g}"


def row_of(structure: Structure) -> list[object]:
    return [structure.label, as_text(structure.name), structure.voxels, as_number(structure.millilitres)]


def further_heading(unit: Unit) -> list[str]:
    """A table's last column has the volumes again, if another unit suits them better."""
    return [] if unit == MILLILITRE else [unit.name]


def further_cell(structure: Structure, unit: Unit) -> list[str]:
    return [as_number(structure.millilitres and structure.millilitres / unit.millilitres)] * (unit != MILLILITRE)


def write_volumes(path: Path, structures: Sequence[Structure]) -> None:
    text, unit = io.StringIO(), unit_for(structures)
    rows = ([*row_of(each), *further_cell(each, unit)] for each in structures)
    csv.writer(text).writerows([[*HEADINGS, *further_heading(unit)], *rows])
    encoding = "ascii" if text.getvalue().isascii() else "utf-8-sig"  # Excel needs the mark
    path.write_text(text.getvalue(), encoding, errors="backslashreplace", newline="")


def read_volumes(path: Path) -> list[Structure] | None:
    """None if it is no longer such a table."""
    try:
        with open(path, encoding="utf-8-sig", errors="replace", newline="") as file:
            return [
                Structure(
                    int(row["label"]),
                    re.sub(r"^'(?=\s*[-=+@])", "", row["name"]),
                    int(row["voxels"]),
                    float(row["millilitres"]) if row["millilitres"] else None,
                )
                for row in csv.DictReader(file)
            ]
    except (OSError, ValueError, TypeError, KeyError, csv.Error):
        return None
