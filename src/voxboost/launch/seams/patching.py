"""Replaces an attribute of another package's, in a way that can be undone."""

from collections.abc import Callable
from typing import Any


class Patch:
    """A replacement must pass calls on once `is_on` is false, since a program may have kept it or wrapped it."""

    def __init__(self, owner: Any, name: str) -> None:
        self._owner, self._name = owner, name
        self.stock: Any = getattr(owner, name)
        self.is_on = False

    def apply(self, replacement: Any) -> Callable[[], None]:
        """Returns how to undo it."""

        def undo() -> None:
            self.is_on = False
            if getattr(self._owner, self._name) is replacement:
                setattr(self._owner, self._name, self.stock)

        setattr(self._owner, self._name, replacement)
        self.is_on = True
        return undo
