"""A readable record beside each result: how it was made, and what was measured. Version 1 is JSON."""

import contextlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from voxboost.scans.structures import Structure

ENDING = ".voxboost.json"
_VERSION = 1


class Record(NamedTuple):
    case: str
    method: Mapping[str, Any]  # the same for all scans of a run
    structures: Sequence[Structure]
    sources: Sequence[str] = ()
    orientation: Mapping[str, str | None] = {}
    notes: Sequence[str] = ()


def write(path: Path, record: Record) -> None:
    fields = {"format": _VERSION, **record._asdict(), "structures": [each._asdict() for each in record.structures]}
    text = json.dumps(fields, indent=2, ensure_ascii=False) + "\n"
    path.write_text(text, "utf-8", errors="backslashreplace", newline="")


def read(path: Path) -> Record | None:
    """None if it is missing, or no longer such a record."""
    with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
        fields = json.loads(path.read_bytes())
        structures = [
            Structure(
                int(x["label"]), str(x["name"]), int(x["voxels"]), float(x["millilitres"]), list(map(float, x["means"]))
            )
            for x in fields["structures"]
        ]
        return Record(str(fields["case"]), dict(fields["method"]), structures, notes=list(map(str, fields["notes"])))
    return None
