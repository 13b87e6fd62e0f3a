"""Reads the names that a user gives a model's labels."""

import csv
import json
import re
from pathlib import Path
from typing import Any

_ITK_SNAP = re.compile(r'(\d+)(?:\s+[\d.]+){6}\s+"(.*)"')
_COLOUR_TABLES = [re.compile(rf"(\d+)\s+(.*?\S)(?:\s+\d+){{{count}}}") for count in (4, 3)]  # FreeSurfer's and Slicer's
_NUMBERED = re.compile(r"(\d+)(?: *[:=] *|\.? +)([^,;\t ].*)")
_NUMBER_HEADINGS = ("label", "index", "id", "value", "number", "class", "label_id", "labelvalue")
_NAME_HEADINGS = ("name", "structure", "label_name", "class_name", "label", "class")


def read(path: Path) -> dict[int, str]:
    """From JSON, a table with or without headings, or lines that begin with a number."""
    try:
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
    if text.lstrip().startswith(("{", "[")):
        return _of_json(json.loads(text, object_pairs_hook=_without_repeats))
    listed = [
        line.strip(" ") for line in text.strip("\r\n").splitlines() if not line.lstrip().startswith(("#", "sep="))
    ]
    lines = [line for line in listed if line.strip(",;\t")]
    for pattern in (_ITK_SNAP, *_COLOUR_TABLES, _NUMBERED):
        if all(matches := [pattern.fullmatch(line.strip()) for line in lines]):
            return [(match[1], match[2]) for match in matches if match]
    if delimiter := next((each for each in "\t;," if all(each in line for line in lines)), None):
        rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        return _of_table([[cell.strip() for cell in row] for row in rows])
    if any(matches):
        raise ValueError(f"{lines[matches.index(None)]!r} does not begin with a label's number")
    return _in_order(listed)  # in which an empty line is a label with no name


def _of_table(rows: list[list[str]]) -> list[tuple[Any, Any]]:
    if any(cell.isdecimal() for cell in rows[0]):
        if any(any(row[2:]) for row in rows):
            raise ValueError("a table of more than two columns needs the headings label and name")
        return [(row[0], row[1]) if rows[0][0].isdecimal() else (row[1], row[0]) for row in rows]
    headings = [cell.lower().replace(" ", "_") for cell in rows[0]]
    columns = {name: [(row + [""] * place)[place] for row in rows[1:]] for place, name in enumerate(headings)}
    numbers = [name for name in _NUMBER_HEADINGS if name in columns and any(map(str.isdecimal, columns[name]))]
    names = [name for name in _NAME_HEADINGS if name in columns and name not in numbers]
    if not numbers or not names:
        raise ValueError(f"its headings must include label and name, but are {', '.join(headings)}")
    if numbers[0] != "label" and any(columns[each] != columns[numbers[0]] for each in numbers):
        raise ValueError(f"either {' or '.join(numbers)} may hold the labels' numbers: head the right column label")
    return list(zip(columns[numbers[0]], columns[names[0]], strict=True))
