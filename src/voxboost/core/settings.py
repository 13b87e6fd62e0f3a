"""The options of `accelerate` and of the compile back end."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class Settings(NamedTuple):
    winograd: bool = True
    channels_last: bool = True

    def updated(self, options: Mapping[str, Any]) -> "Settings":
        """With a user's options, which it checks."""
        for name, value in options.items():
            if name not in self._fields:
                raise ValueError(f"voxboost has no option {name!r}; it has {' and '.join(self._fields)}")
            if not isinstance(value, bool):
                raise TypeError(f"{name} must be True or False, not {value!r}")
        return self._replace(**options)
