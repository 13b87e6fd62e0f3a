"""The library's one array of constants: weights, steps, tables and text."""

import hashlib
from array import array
from collections.abc import Iterable
from typing import Any

from voxboost.jit.machine import CACHE_LINE


class Data:
    def __init__(self) -> None:
        self.parts: list[memoryview] = []
        self.size = 0
        self._offsets: dict[bytes, int] = {}  # by each shared part's digest

    def append(self, content: Any) -> int:
        """Of anything with contiguous bytes. Gives their offset, which is aligned to a cache line."""
        offset, part = self.size, memoryview(content).cast("B")
        self.parts += part, memoryview(bytes(-len(part) % CACHE_LINE))
        self.size += len(part) + len(self.parts[-1])
        return offset

    def shared(self, content: Any) -> int:
        """Like `append`, but the same bytes are stored only once."""
        digest = hashlib.sha256(content).digest()
        if digest not in self._offsets:
            self._offsets[digest] = self.append(content)
        return self._offsets[digest]

    def words(self, numbers: Iterable[int]) -> int:
        return self.shared(array("q", numbers))

    def text(self, text: str) -> int:
        return self.shared(text.replace("\0", "\\0").encode("utf-8", "backslashreplace") + b"\0")
