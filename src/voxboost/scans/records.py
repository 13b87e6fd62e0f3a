"""A readable record beside each result: how it was made, and what was measured.

Version 2 is JSON. Version 1 lacked the confidence, the doubts, the orientation's basis and the mark of an edit.
"""

import contextlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from voxboost.scans.structures import Structure

ENDING = ".voxboost.json"
_VERSION = 2


class Record(NamedTuple):
    case: str
    method: Mapping[str, Any]  # the same for all scans of a run
    structures: Sequence[Structure]
    sources: Sequence[str] = ()
    orientation: Mapping[str, str | None] = {}
    notes: Sequence[str] = ()
    confidence: float | None = None  # the network's, in the labels that it made
    doubts: Sequence[str] = ()  # reasons to look at this result, whatever the others are like
    edited: bool = False  # the labels, since they were made


def write(path: Path, record: Record) -> None:
    fields = {"format": _VERSION, **record._asdict(), "structures": [each._asdict() for each in record.structures]}
    text = json.dumps(fields, indent=2, ensure_ascii=False) + "\n"
    path.write_text(text, "utf-8", errors="backslashreplace", newline="")


def as_stored(value: Any) -> Any:
    """As it comes back from a record."""
    return json.loads(json.dumps(value))


def read(path: Path) -> Record | None:
    """None if it is missing, or no longer such a record."""
    with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
        fields = json.loads(path.read_bytes())
        return Record(
            str(fields["case"]),
            dict(fields["method"]),
            list(map(_structure, fields["structures"])),
            list(map(str, fields["sources"])),
            dict(fields["orientation"]),
            list(map(str, fields["notes"])),
            _number(fields.get("confidence")),
            list(map(str, fields.get("doubts", ()))),
            bool(fields.get("edited")),
        )
    return None


def _structure(fields: Mapping[str, Any]) -> Structure:
    size = int(fields["voxels"]), _number(fields["millilitres"])
    return Structure(int(fields["label"]), str(fields["name"]), *size, list(map(float, fields["means"])))


def _number(value: Any) -> float | None:
    return None if value is None else float(value)
