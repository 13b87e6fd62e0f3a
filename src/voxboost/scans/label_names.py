"""Reads the names that a user gives a model's labels."""

import csv
import json
import re
from pathlib import Path
from typing import Any

_ITK_SNAP = re.compile(r'(\d+)(?:\s+[\d.]+){6}\s+"(.*)"')
_FREESURFER = re.compile(r"(\d+)\s+(\S+)(?:\s+\d+){4}")  # and 3D Slicer's colour tables
_NUMBERED = re.compile(r"(\d+)(?:\s*[:=]\s*|\s+)(.+)")
_NUMBER_HEADINGS = ("label", "index", "id", "value", "number", "class", "label_id", "labelvalue")
_NAME_HEADINGS = ("name", "structure", "label_name", "class_name", "label", "class")


def read(path: Path) -> dict[int, str]:
    """From JSON, a table with or without headings, or lines that begin with a number."""
    try:
        if path.suffix.lower() == ".json":
            return checked(_of_json(json.loads(path.read_bytes(), object_pairs_hook=_without_repeats)))
        return checked(_of_text(path.read_text("utf-8-sig")))
    except OSError as error:
        raise ValueError(f"cannot read the names in {path}: {error.strerror}") from None
    except UnicodeError:
        raise ValueError(f"cannot read the names in {path}: save it as UTF-8") from None
    except (ValueError, csv.Error) as error:
        raise ValueError(f"cannot read the names in {path}: {error}") from None


def checked(pairs: list[tuple[Any, Any]]) -> dict[int, str]:
    names: dict[int, str] = {}
    for label, name in pairs:
        if not re.fullmatch(r"\d{1,9}", str(label).strip(), re.ASCII):
            raise ValueError(f"the label of {name!r} must be one whole number from 0, not {label!r}")
        if not isinstance(name, str) or not name.strip():
            raise ValueError(f"label {label} has no name")
        if names.setdefault(int(label), name.strip()) != name.strip():
            raise ValueError(f"label {label} has two names")
    if not names:
        raise ValueError("there are none")
    return names


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if repeated := [key for key, value in pairs if dict(pairs)[key] != value]:
        raise ValueError(f"{repeated[0]!r} is listed twice")
    return dict(pairs)


def _of_json(content: Any) -> list[tuple[Any, Any]]:
    """Numbers to names, names to numbers as in nnU-Net's dataset.json, or a list."""
    if isinstance(content, dict) and isinstance(content.get("labels"), (dict, list)):
        content = content["labels"]
    if isinstance(content, list):
        return _in_order(content)
    if not isinstance(content, dict):
        raise ValueError("it must hold an object or a list")
    if all(key.strip().isdecimal() for key in content):
        return list(content.items())
    return [(label, name) for name, label in content.items()]


def _in_order(names: list[Any]) -> list[tuple[Any, Any]]:
    if names and str(names[0]).lower() != "background":
        raise ValueError("names without numbers must begin with 'background', to show that they count from 0")
    return list(enumerate(names))


def _of_text(text: str) -> list[tuple[Any, Any]]:
    if "\0" in text:
        raise UnicodeError
    lines = [line.strip() for line in text.splitlines()]
    lines = [line for line in lines if line.strip(",;") and not line.startswith(("#", "sep="))]
    for pattern in (_ITK_SNAP, _FREESURFER):
        if all(matches := [pattern.fullmatch(line) for line in lines]):
            return [(match[1], match[2]) for match in matches if match]
    if (delimiter := re.match(r'(?:"[^"]*"|\w+)\s*([,;\t])', lines[0])) and all(delimiter[1] in each for each in lines):
        rows = csv.reader(lines, delimiter=delimiter[1], skipinitialspace=True)
        return _of_table([[cell.strip() for cell in row] for row in rows])
    matches = [_NUMBERED.fullmatch(line) for line in lines]
    if not any(matches):
        return _in_order(lines)
    if not all(matches):
        raise ValueError(f"{lines[matches.index(None)]!r} does not begin with a label's number")
    return [(match[1], match[2]) for match in matches if match]


def _of_table(rows: list[list[str]]) -> list[tuple[Any, Any]]:
    if any(cell.isdecimal() for cell in rows[0]):
        if any(any(row[2:]) for row in rows):
            raise ValueError("a table of more than two columns needs the headings label and name")
        number = 0 if rows[0][0].isdecimal() else 1
        name = 1 - number
    else:
        headings, rows = [cell.lower().replace(" ", "_") for cell in rows[0]], rows[1:]
        numeric = [
            all(row[place : place + 1] and row[place].isdecimal() for row in rows) for place in range(len(headings))
        ]
        numbers = [headings.index(each) for each in _NUMBER_HEADINGS if each in headings]
        names = [headings.index(each) for each in _NAME_HEADINGS if each in headings]
        number = next((place for place in numbers if numeric[place]), next(iter(numbers), -1))
        name = next((place for place in names if place != number), -1)
        if -1 in (number, name):
            raise ValueError(f"its headings must include label and name, but are {', '.join(headings)}")
    return [((row + [""] * number)[number], (row + [""] * name)[name]) for row in rows]
