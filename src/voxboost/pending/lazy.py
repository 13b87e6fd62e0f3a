"""`Lazy`: a tensor, or what computes it from others. Its values never change, so it may be computed at any time."""

import itertools
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from voxboost.core import recorder, torch_versions
from voxboost.core.fusion import Activation
from voxboost.ir.nodes import GIVEN, Primitive

_serials = itertools.count()


class Lazy:
    """It is pending until its primitive is `GIVEN`. A volume is then usually channels-last."""

    __slots__ = (
        *("__weakref__", "attributes", "depth", "device", "dtype", "inputs", "is_borrowed", "is_outside"),
        *("is_pinned", "origin", "primitive", "readers", "serial", "shape", "tensor"),
    )

    def __init__(
        self, primitive: Primitive, attributes: Any, inputs: Sequence[Any], shape: Sequence[int], dtype: torch.dtype
    ) -> None:
        """`inputs` are lazy values or None, and the first gives the device."""
        self.primitive, self.attributes, self.inputs = primitive, attributes, inputs
        self.shape, self.dtype = shape, dtype
        self.tensor: Any = None
        # The values and placeholders that need it. These have no callbacks, in which Python would swallow Ctrl-C.
        self.readers: list[weakref.ref[Any]] = []
        self.is_pinned = False  # something that is not among the readers needs it, so it stays as it is
        self.is_outside = False  # it stands for one of the user's tensors
        self.is_borrowed = False  # `tensor` is that very one, whose rank may differ
        self.serial, self.depth = next(_serials), 0
        if inputs:
            self.device: torch.device = inputs[0].device
            self.origin, reference = recorder.here(), weakref.ref(self)
            for each in inputs:
                if each is not None:
                    each.readers.append(reference)
                    self.depth = max(self.depth, each.depth + 1)

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Lazy":
        value = cls(GIVEN, tensor.stride(), (), tensor.shape, tensor.dtype)
        value.tensor, value.device, value.origin = tensor, tensor.device, recorder.NOWHERE
        return value

    def then(self, primitive: Primitive, attributes: Any, *others: Any) -> "Lazy":
        """A value of this shape, made from this one."""
        return Lazy(primitive, attributes, (self, *others), self.shape, self.dtype)

    def activated(self, activation: Activation, slopes: "Lazy | None") -> "Lazy":
        """For a primitive that `takes_activation`, and that has none yet."""
        attributes, inputs = self.attributes._replace(activation=activation), (*self.inputs[:-1], slopes)
        value = Lazy(self.primitive, attributes, inputs, self.shape, self.dtype)
        value.origin = self.origin
        return value

    @property
    def is_pending(self) -> bool:
        return self.primitive is not GIVEN

    @property
    def has_one_reader(self) -> bool:
        """If so, that reader may overwrite it."""
        return not self.is_pinned and sum(reader() is not None for reader in self.readers) == 1

    def values(self) -> Any:
        """Once it is computed. They have no history."""
        if not self.is_borrowed:
            return self.tensor
        with torch_versions.without_function_modes():
            return self.tensor.detach().as_strided(self.shape, self.attributes)

    def settle(self, tensor: Any) -> None:
        """Gives it its values, and lets go of its inputs. Statistics on a GPU are a tuple."""
        self.tensor = tensor
        self.become(GIVEN, tensor.stride() if isinstance(tensor, torch.Tensor) else None)

    def become(self, primitive: Primitive, attributes: Any) -> None:
        inputs, reference = self.inputs, weakref.ref(self)
        self.primitive, self.attributes, self.inputs = primitive, attributes, ()
        self.depth, self.is_borrowed = 0, False
        for each in filter(None, inputs):
            each.readers.remove(reference)


def snapshot(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().clone(memory_format=torch.contiguous_format)
