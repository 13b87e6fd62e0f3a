"""The header and the example. The user's text reaches them only through `_comment`."""

import hashlib
import math
import re
import textwrap
from collections.abc import Iterator, Sequence
from importlib import metadata, resources
from string import Template
from typing import NamedTuple

from voxboost.core.messages import printable
from voxboost.exporting.library import contexts
from voxboost.exporting.library.contents import Contents, Window
from voxboost.scans.expectations import Expectation

_WIDTH = 120
_AXES = "depth", "height", "width"
_DIRECTIONS = {"R": "right", "L": "left", "A": "anterior", "P": "posterior", "S": "superior", "I": "inferior"}
_SEAL = "/* voxboost replaces this file only while it is unchanged: {} */\n"


class Description(NamedTuple):
    """What the header says beyond the library's own contents."""

    title: str
    expectation: Expectation
    notes: Sequence[str] = ()
    why_no_window: str = ""


def _comment(text: str) -> str:
    """It cannot end or nest a comment, break a line, or join the next by a backslash or a trigraph."""
    return re.sub(r"(?<=\*)(?=/)|(?<=/)(?=\*)|(?<=\?)(?=\?)|(?<=\\)$", "'", printable(text))


def _lines(text: str, indent: str = "") -> str:
    """Of a block comment."""
    wrapped = textwrap.wrap(printable(text), _WIDTH - 8 - len(indent), break_long_words=False, break_on_hyphens=False)
    return "".join(
        f" * {indent}{'  ' * bool(number and indent)}{_comment(line)}\n" for number, line in enumerate(wrapped)
    )


def _filled(template: str, contents: Contents, **values: object) -> str:
    text = resources.files(__package__).joinpath("texts", template).read_text("utf-8")
    return Template(text).substitute(name=contents.name, NAME=contents.name.upper(), **values)


def header(contents: Contents, description: Description) -> str:
    prefix, members = contents.name.upper(), len(contents.members)
    paragraphs = ["".join(_preparation(contents, description.expectation)), *map(_lines, description.notes)]
    names = "".join(_lines(f"{label}: {name}", "  ") for label, name in sorted(contents.label_names.items()))
    why_not = f"/* There is no {contents.name}_segment, since {_comment(description.why_no_window)}. */\n"
    *others, last = (f'"{each.isa.name}"' for each in contents.target.machines(contents.precision))
    text = _filled(
        "header.h.in",
        contents,
        title=_comment(description.title),
        version=metadata.version("voxboost"),
        target=contents.target.name,
        precision="half" if contents.precision == "half" else "single",
        description="".join(f" *\n{each}" for each in paragraphs),
        shapes="".join(
            f"#define {prefix}_{name} {value}\n" for name, value in _macros(contents, description.expectation)
        ),
        statuses=",\n".join(f"    {prefix}_{status.name} = {status.value}" for status in contexts.Status),
        most_threads=contexts.MOST_THREADS,
        kernels=f"{', '.join(others)} or {last}" if others else last,
        averaged=f", which are the mean of {members} networks' results" if members > 1 else "",
        labels=f"\n{names}" if names else "",
        window=_window(contents, contents.window) if contents.window else why_not,
    )
    return _sealed(text)


def example(contents: Contents) -> str:
    return _sealed(_filled("example.c.in", contents, libraries="-lm" if contents.target.is_windows else "-lm -pthread"))


def _braced(numbers: Sequence[object]) -> str:
    return f"{{{', '.join(map(str, numbers))}}}"


def _directions(expectation: Expectation) -> str | None:
    return expectation.orientation and "".join(expectation.orientation[axis] for axis in expectation.axes)


def _macros(contents: Contents, expectation: Expectation) -> Iterator[tuple[str, object]]:
    for side, shape in ("INPUT", contents.input_shape), ("OUTPUT", contents.output_shape):
        yield f"{side}_RANK", len(shape)
        yield f"{side}_SHAPE", _braced(shape or [1])
        yield f"{side}_COUNT", f"((size_t){math.prod(shape)})"
    for name, shape in ("CHANNELS", contents.input_shape), ("CLASSES", contents.output_shape):
        yield name, shape[1] if len(shape) > 1 else 1
    if expectation.spacing:
        yield "SPACING", _braced([float(length or 0) for length in expectation.spacing])
    if directions := _directions(expectation):
        yield "ORIENTATION", f'"{directions}"'


def _preparation(contents: Contents, expectation: Expectation) -> Iterator[str]:
    yield _lines("The model expects:")
    if directions := _directions(expectation):
        towards = ", ".join(f"{axis} to {_DIRECTIONS[letter]}" for axis, letter in zip(_AXES, directions, strict=True))
        yield _lines(f"Orientation: indices grow along the {towards}.", "  ")
    else:
        stored = ", ".join("xyz"[axis] for axis in expectation.axes)
        files = f"that of its training files, whose {stored} are the depth, height and width"
        yield _lines(f"Orientation: {files}, unless a step below turns them.", "  ")
    if expectation.spacing:
        lengths = " x ".join(f"{length:g}" if length else "0 (the scan's own)" for length in expectation.spacing)
        yield _lines(f"Spacing: {lengths} {expectation.unit}, along the depth, height and width.", "  ")
    else:
        yield _lines("Spacing: that of its training scans, unless a step below changes it.", "  ")
    for step in expectation.steps or ["Normalisation: not recorded, so as in its training."]:
        yield _lines(step, "  ")


def _window(contents: Contents, window: Window) -> str:
    axes = " and ".join(", ".join(_AXES[axis] for axis in sorted(window.mirror)).rsplit(", ", 1))
    choice = "Each voxel gets the number of its largest class."
    if window.regions:
        threshold = contents.labelling.threshold
        choice = f"Classes paint the labels {_braced(window.regions)} in turn, each where it is above {threshold:g}."
    return _filled(
        "window.h.in",
        contents,
        channels=contents.input_shape[1],
        overlap=f"{window.overlap:g}",
        mirror=f"Each is the mean of its reflections along the {axes}." if axes else "None is reflected.",
        choice=choice,
    )


def _sealed(text: str) -> str:
    return text + _SEAL.format(hashlib.sha256(text.encode()).hexdigest()[:16])


def is_unchanged(text: str) -> bool:
    """Whether it is a file as we wrote it."""
    return text == _sealed(text[: text.rfind(_SEAL[:20])])
