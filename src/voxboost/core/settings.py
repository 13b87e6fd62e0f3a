"""The options of `accelerate` and of the compile back end."""

from collections.abc import Mapping
from typing import Any, NamedTuple

PRECISIONS = ("float32", "half")
_OPTIONS = ("winograd", "channels_last", "precision")


class Settings(NamedTuple):
    winograd: bool = True
    channels_last: bool = True
    precision: str = "float32"
    index_pools: int = 0  # not an option: after this many poolings with indices, Winograd may resume
    gpu: bool = True  # only `enable` and `run` turn it off, which leaves calls on a GPU to PyTorch

    def minding_ties(self, index_pools: int) -> "Settings":
        """For a model that asks for pooling indices. Their count is 0 where it is not known."""
        return self._replace(winograd=False, index_pools=index_pools) if self.winograd else self

    def updated(self, options: Mapping[str, Any]) -> "Settings":
        """With a user's options, which it checks."""
        for name, value in options.items():
            if name not in _OPTIONS:
                raise ValueError(f"voxboost has no option {name!r}; it has {', '.join(_OPTIONS)}")
            if name == "precision" and not (isinstance(value, str) and value in PRECISIONS):
                raise ValueError(f"precision must be 'float32' or 'half', not {value!r}")
            if name != "precision" and not isinstance(value, bool):
                raise TypeError(f"{name} must be True or False, not {value!r}")
        return self._replace(**options)
