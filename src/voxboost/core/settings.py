"""The options of `accelerate` and of the compile back end."""

from collections.abc import Mapping
from typing import Any, NamedTuple

PRECISIONS = ("float32", "half")


class Settings(NamedTuple):
    winograd: bool = True
    channels_last: bool = True
    precision: str = "float32"

    def updated(self, options: Mapping[str, Any]) -> "Settings":
        """With a user's options, which it checks."""
        for name, value in options.items():
            if name not in self._fields:
                raise ValueError(f"voxboost has no option {name!r}; it has {', '.join(self._fields)}")
            if name == "precision" and not (isinstance(value, str) and value in PRECISIONS):
                raise ValueError(f"precision must be 'float32' or 'half', not {value!r}")
            if name != "precision" and not isinstance(value, bool):
                raise TypeError(f"{name} must be True or False, not {value!r}")
        return self._replace(**options)
