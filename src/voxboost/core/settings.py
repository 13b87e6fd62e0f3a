"""The options of `accelerate` and of the compile back end."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class Settings(NamedTuple):
    winograd: bool = True
    channels_last: bool = True

    def careful_as(self, other: "Settings") -> "Settings":
        """With whatever either of the two turns off."""
        return Settings(self.winograd and other.winograd, self.channels_last and other.channels_last)

    def updated(self, options: Mapping[str, Any]) -> "Settings":
        """With a user's options, which it checks."""
        for name, value in options.items():
            if name not in self._fields:
                raise ValueError(f"voxboost has no option {name!r}; it has {' and '.join(self._fields)}")
            if not isinstance(value, bool):
                raise TypeError(f"{name} must be True or False, not {value!r}")
        return self._replace(**options)
