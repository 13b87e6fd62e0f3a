"""Puts a library's three files in their folder, in place of nothing but an earlier export's."""

import contextlib
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from voxboost.core import files
from voxboost.exporting import archive, sources
from voxboost.exporting.library.objects import Member

_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_]{0,63}")
# The C library has these as a header, or with _create or _destroy, or in capitals with _OK.
_TAKEN = re.compile(
    r"std[a-z]+|assert|ctype|errno|features|float|limits|locale|malloc|math|memory|signal|string|time|unistd"
    r"|pthread(_\w+)?|sem|timer|thrd|tss|mtx|cnd|memfd|epoll|[frwx]",
    re.IGNORECASE,
)
_LONGEST_SOURCE = 1 << 24


class Paths(NamedTuple):
    header: Path
    archive: Path
    example: Path

    @classmethod
    def checked(cls, folder: str | os.PathLike[str], name: str) -> "Paths":
        """For use before long work."""
        if not (isinstance(name, str) and _NAME.fullmatch(name)):
            raise ValueError(
                f"the name must be a letter and then up to 63 letters, digits or underscores, not {name!r}"
            )
        if _TAKEN.fullmatch(name):
            raise ValueError(f"the name {name} would clash with the C library's own names")
        paths = cls(*(Path(folder, each) for each in (f"{name}.h", f"{name}.a", "example.c")))
        nearest = next(each for each in paths.header.absolute().parents if os.path.lexists(each))
        if not nearest.is_dir() or not os.access(nearest, os.W_OK):
            why = "may not be written in" if nearest.is_dir() else "is not a folder"
            raise ValueError(f"cannot write to {folder}: {nearest} {why}")
        for path in filter(os.path.lexists, paths):
            if not (path.is_file() and _is_ours(path)):
                raise ValueError(f"{path} has been edited, or is not from an export: move it, or use another folder")
        return paths

    def write(self, header: str, members: Sequence[Member], example: str) -> None:
        """None of them appears until all are whole."""
        self.checked(self.header.parent, self.header.stem)
        self.header.parent.mkdir(parents=True, exist_ok=True)
        files.clear_partial(self.header.parent)
        with contextlib.ExitStack() as stack:
            for path, text in (self.header, header), (self.example, example):
                stack.enter_context(files.replacing(path)).write_bytes(text.encode())
            with open(stack.enter_context(files.replacing(self.archive)), "wb") as file:
                archive.write(file, members)


def _is_ours(path: Path) -> bool:
    if path.suffix == ".a":
        with open(path, "rb") as file:
            return archive.is_ours(file)
    return path.stat().st_size < _LONGEST_SOURCE and sources.is_unchanged(path.read_text("utf-8", "replace"))
