"""A norm's few numbers for each sample and channel. They are NumPy's, whose calls cost a fifth of torch's."""

import functools
from collections.abc import Callable
from typing import NamedTuple, ParamSpec, TypeVar

import numpy as np
import numpy.typing
import torch

Numbers = numpy.typing.NDArray[np.floating]

_P = ParamSpec("_P")
_R = TypeVar("_R")


def quietly(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Lets NaN and infinity pass without warnings. Before NumPy 2, a shared `errstate` is not thread-safe."""

    @functools.wraps(function)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        with np.errstate(all="ignore"):
            return function(*args, **kwargs)

    return call


def numbers(tensor: torch.Tensor) -> Numbers:
    """Its values as float64. They may share its memory."""
    exact = tensor.float() if tensor.dtype == torch.bfloat16 else tensor
    return exact.numpy(force=True).astype(np.float64, copy=False)


class Affine(NamedTuple):
    """(x − centre) · scale + shift, for [samples, channels]. float32 holds the centre exactly."""

    centre: Numbers
    scale: Numbers
    shift: Numbers


@quietly
def affine_of(
    mean: torch.Tensor, variance: torch.Tensor, weight: torch.Tensor | None, bias: torch.Tensor | None, eps: float
) -> Affine:
    exact = numbers(mean)
    centre = exact.astype(np.float32).astype(np.float64)
    scale = (1 if weight is None else numbers(weight)) / np.sqrt(numbers(variance) + eps)
    shift = (centre - exact) * scale
    return Affine(centre, scale, shift if bias is None else shift + numbers(bias))
