"""Faster versions of functions in `torch.nn.functional`, with the same signatures and results.

A channels-first input gives a channels-first result. A channels-last input gives a channels-last
one, as does a convolution's input with a single channel. Whatever has no kernel goes to PyTorch.
"""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ParamSpec

import torch

from voxboost.core.settings import Settings
from voxboost.eager import watching
from voxboost.ops import trilinear as contractions
from voxboost.ops.operator import Operator
from voxboost.ops.table import OPERATORS

_Arguments = ParamSpec("_Arguments")


def _as_function(operator: Operator) -> Callable[..., Any]:
    definition = operator.definition

    @functools.wraps(definition)
    def function(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not watching.is_torch_supported():
            return definition(*args, **kwargs)
        if not watching.is_on():
            return operator(*args, **kwargs)
        with watching.unwatched():
            return operator(*args, **kwargs)

    function.__module__ = __name__  # where pickle finds it
    return function


def _for_images(name: str) -> Callable[..., Any]:
    stock = getattr(torch.nn.functional, name)

    def function(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return stock(*args, **kwargs)
        return watching.call(stock, args, kwargs, Settings(), is_lone_layer=True, minds_ties=False)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"As `torch.nn.functional.{name}`, with its result in the same layout."
    return function


def _checking_torch(contraction: Callable[_Arguments, torch.Tensor]) -> Callable[_Arguments, torch.Tensor]:
    @functools.wraps(contraction)
    def function(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> torch.Tensor:
        if not torch.compiler.is_compiling():
            watching.is_torch_supported()  # the contraction then finds the verdict itself
        return contraction(*args, **kwargs)

    function.__module__ = __name__
    return function


bilinear = _checking_torch(contractions.bilinear)
if TYPE_CHECKING:  # which would keep only one of its two signatures
    trilinear = contractions.trilinear
else:
    trilinear = _checking_torch(contractions.trilinear)
_FUNCTIONS = {name: _as_function(operator) for name, operator in OPERATORS.items() if operator.is_public}
_LOWER_RANKS = [name.replace("3d", ending) for name in _FUNCTIONS if name.endswith("3d") for ending in ("1d", "2d")]
_FUNCTIONS |= {name: _for_images(name) for name in _LOWER_RANKS}
globals().update(_FUNCTIONS)
__all__ = ["bilinear", "trilinear"]
__all__ += _FUNCTIONS

if TYPE_CHECKING:

    def __getattr__(name: str) -> Callable[..., Any]: ...
