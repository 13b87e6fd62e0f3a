"""A volume that may still have to be computed, and the recipes for doing so.

A value never changes. A recipe reads only other values and its own copies of small tensors, so it may run at any time.
"""

import itertools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from voxboost.core import recorder
from voxboost.core.fusion import Activation, Source
from voxboost.core.geometry import Convolution

_serials = itertools.count()


class Value:
    """Either `tensor` is set, or `recipe` and `inputs` are. The tensor has no history, and usually is channels-last."""

    def __init__(
        self, shape: Sequence[int], dtype: torch.dtype, device: torch.device, recipe: Any, inputs: Sequence["Value"]
    ) -> None:
        self.shape, self.dtype, self.device = tuple(shape), dtype, device
        self.tensor: Any = None
        self.recipe, self.inputs = recipe, tuple(inputs)
        self.sums: torch.Tensor | None = None  # Σx and Σx², if they were gathered while it was written
        self.readers: weakref.WeakSet[Any] = weakref.WeakSet()  # the values and placeholders that still need it
        self.is_pinned = False  # something that is not among the readers needs it, so it stays as it is
        self.is_borrowed = False  # its memory is the user's
        self.may_be_narrow = False  # its tensor may be float16, though it is float32: `fusion.compute` widens it
        self.may_be_planar = False  # its last reader wants it channels-first
        self.serial, self.origin = next(_serials), recorder.here()
        self.depth: int = 1 + max((each.depth for each in inputs if each.tensor is None), default=0)
        for each in inputs:
            each.is_pinned |= self in each.readers
            each.readers.add(self)

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Value":
        value = cls(tensor.shape, tensor.dtype, tensor.device, None, ())
        value.tensor = tensor
        return value

    def then(self, recipe: Any, *others: "Value") -> "Value":
        """A value of this shape, made from this one."""
        return Value(self.shape, self.dtype, self.device, recipe, (self, *others))

    @property
    def has_one_reader(self) -> bool:
        """If so, that reader may fuse it away or overwrite it."""
        return len(self.readers) == 1 and not self.is_pinned

    def forget_recipe(self) -> None:
        for each in self.inputs:
            each.readers.discard(self)
        self.recipe, self.inputs = None, ()


@dataclass
class Convolve:
    weight: torch.Tensor
    bias: torch.Tensor | None
    geometry: Convolution
    winograd: bool
    is_half: bool = False
    label: str = "convolution"  # in reports


@dataclass
class Head:
    """A 1×1×1 convolution on a GPU, which a sliding window may apply after blending."""

    weight: torch.Tensor
    bias: torch.Tensor | None
    definition: Callable[[torch.Tensor], torch.Tensor]


@dataclass
class Activate:
    activation: Activation


@dataclass
class Pad:
    amounts: Sequence[int]  # before and after each axis, from the width back to the depth
    mode: str


@dataclass
class Map:
    """An element-wise function of torch's, or "sum" over the channels."""

    name: str
    constants: Sequence[torch.Tensor | float | None]  # its operands, with None in the place of each input

    def definition(self, *inputs: torch.Tensor) -> torch.Tensor:
        if self.name == "sum":
            return inputs[0].sum(1, keepdim=True)
        remaining = iter(inputs)
        operands = [
            next(remaining) if each is None else torch.as_tensor(each, dtype=torch.float32) for each in self.constants
        ]
        return getattr(torch, self.name)(*operands)


@dataclass
class Scores:
    """Of attention: query @ key · scale + addends, which are its inputs in that order and need not be volumes."""

    scale: float = 1.0
    shapes: Sequence[Sequence[int]] = ()  # that the scores had as each addend was added
    is_softmax: bool = False
    links: Sequence[torch.Tensor] = ()  # in training, the history of each input
    exposures: Sequence[Any] = ()  # in training, those of the earlier steps

    def definition(self, query: torch.Tensor, key: torch.Tensor, *addends: torch.Tensor) -> torch.Tensor:
        with torch.autocast("cpu", enabled=False):
            scores = query @ key
        if self.scale != 1:
            scores *= self.scale
        for addend, shape in zip(addends, self.shapes, strict=True):
            scores.view(tuple(shape)).add_(addend)
        return (scores.softmax(-1) if self.is_softmax else scores).view(1, 1, -1, *scores.shape[-2:])


class Add:
    pass


class Cat:
    """Along the channels."""


class Normalize:
    """`ops/norms.py` has the CPU's. GPUs and shards have their own."""

    label: str
    statistics: Sequence[torch.Tensor]  # the mean and the variance, once they are known
    is_frozen: bool  # they were given
    is_readable: bool  # a CPU kernel can apply it while reading

    def measure(self, x: Value) -> None:
        """Takes the statistics of the computed `x`."""
        raise NotImplementedError

    def source(self, x: torch.Tensor, activation: Activation) -> Source:
        raise NotImplementedError

    def apply(self, x: torch.Tensor, activation: Activation, in_place: bool) -> torch.Tensor:
        raise NotImplementedError

    def definition(self, x: torch.Tensor) -> torch.Tensor:
        raise NotImplementedError

    def takes(self, x: Value, activation: Activation, trains: bool) -> bool:
        """Whether `apply` can add this activation."""
        return True

    def gradients(
        self, gradient: torch.Tensor, operands: Sequence[Any], activation: Activation, wanted: Sequence[bool]
    ) -> Sequence[torch.Tensor | None]:
        """Of the operands, which are the input, the weight, the bias and PReLU's slopes."""
        raise NotImplementedError

    def folded(self, bias: torch.Tensor | None) -> tuple[torch.Tensor, torch.Tensor]:
        """The scale and the shift that do a convolution's bias and then this frozen norm."""
        raise NotImplementedError


def snapshot(tensor: Any) -> Any:
    """A copy for a recipe, since the original may change before that runs."""
    return None if tensor is None else tensor.detach().clone(memory_format=torch.contiguous_format)
