"""A module that is called in another's place."""

from typing import Any

from torch import nn

from voxboost.core.torch_private import BUFFERS, CHILDREN, PARAMETERS, UNSAVED_BUFFERS


class StandIn(nn.Module):
    """Shares the original's parameters, buffers, submodules and attributes, under the same names."""

    original: Any

    def __init__(self, original: nn.Module) -> None:
        super().__init__()
        vars(self).update(original=original, training=getattr(original, "training", False))
        for name in (PARAMETERS, BUFFERS, CHILDREN, UNSAVED_BUFFERS):
            if hasattr(original, name):  # or else this torch has a fault, and only the original is called
                vars(self)[name] = getattr(original, name)

    def train(self, mode: bool = True) -> Any:
        self.training = mode
        self.original.train(mode)
        return self

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("original"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self) or name.startswith("_"):
            vars(self)[name] = value
        else:
            setattr(self.original, name, value)
