"""What labels were made from, in enough detail to tell a user's change from an upgrade."""

import functools
import hashlib
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

_CHUNK = 1 << 20


def describe(paths: Iterable[Path]) -> list[tuple[str, int, int]]:
    """Enough to notice that one of these files has been written to."""
    return [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in paths if os.path.isfile(path)]


def digest(facts: object) -> str:
    return hashlib.sha256(ascii(facts).encode()).hexdigest()


class Inputs:
    """Files as they were when this was made. A copy of them counts as the same."""

    def __init__(self, paths: Sequence[Path], given: object = None) -> None:
        """`given` is what no file holds: a digest of a scan in memory, or the user's voxel size."""
        self._paths, self.given = list(filter(os.path.isfile, paths)), given
        self.stamp = self._stamp_now()

    def _stamp_now(self) -> str:
        return digest((list(map(os.path.realpath, self._paths)), describe(self._paths), self.given))

    @functools.cached_property
    def content(self) -> str:
        """It reads them. If they have changed meanwhile, it equals no other file's."""
        try:
            hashes = list(map(_hash_of, self._paths))
        except OSError:
            return self.stamp
        return digest((hashes, self.given)) if self._stamp_now() == self.stamp else self.stamp

    def fingerprint(self) -> list[str]:
        return [self.stamp, self.content]

    def have(self, fingerprint: Sequence[str]) -> bool:
        return self.stamp == fingerprint[0] or self.content == fingerprint[1]


def _hash_of(path: Path) -> str:
    content = hashlib.sha256()
    with open(path, "rb") as file:
        while chunk := file.read(_CHUNK):
            content.update(chunk)
    return content.hexdigest()


class Origin(NamedTuple):
    release: str
    scan: Sequence[str]  # its fingerprint
    model: Sequence[str]
    options: str  # a digest of those that the user gave
    settings: Mapping[str, Any]  # what they came to, with the defaults
    names: str | None = None  # a digest of those that the user gave, if the labels' file holds them


class EarlierOrigin(NamedTuple):
    """All that a receipt of version 1 or 2 says."""

    version: int
    state: str  # one digest of the scan's files, the model's and the settings
