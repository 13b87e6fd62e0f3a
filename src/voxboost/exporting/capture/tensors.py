"""Which node each of a forward pass's tensors holds.

It is kept for each storage, so views need no rules, and a write through one is seen through all the others.
"""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from voxboost.exporting.capture.primitives import CHANNELS_LAST, OF_ANY_RANK, VIEW, WRITE, View
from voxboost.ir.nodes import GIVEN, Node, Primitive
from voxboost.ops.checks import Declined

_LEAST_COLLAPSED = 1 << 12  # elements of a constant, from which one that repeats a single value is stored as that


class _Stored(NamedTuple):
    node: Node
    strides: tuple[int, ...]  # stock's, for the node's shape
    dtype: torch.dtype = torch.float32  # stock's. A mask's node has zeros and ones.


def node(primitive: Primitive, attributes: Hashable, inputs: Sequence[Node | None], shape: Sequence[int]) -> Node:
    return Node(primitive, tuple(inputs), attributes, tuple(shape), torch.float32, 0)


def as_volume(shape: Sequence[int]) -> tuple[int, ...]:
    """As `geometry.viewed` lifts a batch of images, lines or voxels."""
    if not 2 <= len(shape) <= 5:
        raise Declined(f"on a tensor of {len(shape)} axes")
    return (*shape[:-1], *[1] * (5 - len(shape)), shape[-1]) if len(shape) > 2 else (*shape, 1, 1, 1)


def storage_of(x: torch.Tensor) -> StorageWeakRef:
    return StorageWeakRef(x.untyped_storage())


def _long_axes(shape: Sequence[int], strides: Sequence[int]) -> list[tuple[int, int]]:
    return [(size, stride) for size, stride in zip(shape, strides, strict=True) if size != 1]


def _strides(x: torch.Tensor, shape: Sequence[int]) -> tuple[int, ...]:
    """For a shape that differs from its own only by axes of size 1."""
    own = (stride for _, stride in _long_axes(x.shape, x.stride()))
    return tuple(1 if size == 1 else next(own) for size in shape)


def fills_its_storage(x: torch.Tensor) -> bool:
    span = 1
    for size, stride in sorted(_long_axes(x.shape, x.stride()), key=lambda axis: axis[1]):
        span = span * size if stride == span else -1
    return span * x.element_size() == x.untyped_storage().nbytes()


class Tensors:
    """A tensor is *traced* if it depends on the input. Any other is a constant."""

    def __init__(self, x: torch.Tensor) -> None:
        self.input = node(GIVEN, x.stride(), (), x.shape)
        self.constants: dict[Node, torch.Tensor] = {}
        self._stored: dict[StorageWeakRef, _Stored | None] = {storage_of(x): _Stored(self.input, x.stride())}
        self._copied: dict[Hashable, Node] = {}  # the constants, by where they were found
        self._volumes: dict[Node, Node] = {}

    def is_traced(self, x: Any) -> bool:
        return isinstance(x, torch.Tensor) and x.layout is torch.strided and storage_of(x) in self._stored

    def hold(self, x: torch.Tensor, value: Node | None) -> None:
        """For a new result. None marks one that no kernel gives, and so nothing may read."""
        if x.numel():
            assert value is None or fills_its_storage(x)
            self._stored[storage_of(x)] = _Stored(value, _strides(x, value.shape), x.dtype) if value else None

    def write(self, target: torch.Tensor, source: torch.Tensor) -> None:
        """Call it before the target changes. The two have one shape."""
        if target.dtype != torch.float32 or (self.is_traced(source) and source.dtype != torch.float32):
            raise Declined(f"from {source.dtype} to {target.dtype}")
        if fills_its_storage(target):
            return self.hold(target, self.whole(source) or self.value(source))
        if not self.is_traced(target):
            memory = target.new_empty(0).set_(target.untyped_storage())
            self.hold(memory, self.value(memory))
        before = self._found(target)
        part = View(before.strides, tuple(target.shape), target.stride(), int(target.storage_offset()))
        after = node(WRITE, part, [before.node, self.value(source)], before.node.shape)
        self._stored[storage_of(target)] = before._replace(node=after)
        return None

    def _found(self, x: torch.Tensor) -> _Stored:
        if (stored := self._stored[storage_of(x)]) is None or x.dtype != stored.dtype:
            raise Declined(f"on {'indices or statistics' if stored is None else x.dtype}")
        return stored

    def whole(self, x: Any) -> Node | None:
        """The node that it shows all of, in order. Their shapes may differ by axes of size 1."""
        if not self.is_traced(x):
            return None
        value, strides, _ = self._found(x)
        is_same = _long_axes(x.shape, x.stride()) == _long_axes(value.shape, strides)
        return value if is_same and not x.storage_offset() else None

    def is_volume(self, x: Any) -> bool:
        """Whether a kernel for volumes gives it, and so may take over what follows."""
        value = self.whole(x)
        is_made = value is not None and value.primitive not in (GIVEN, *OF_ANY_RANK)
        return is_made and 2 < x.dim() <= 5 and value.shape == as_volume(x.shape)  # type: ignore[union-attr]

    def value(self, x: Any, shape: Sequence[int] | None = None) -> Node:
        """Of a tensor or a number. The shape may add or drop axes of size 1."""
        x = x if isinstance(x, torch.Tensor) else torch.tensor(float(x), dtype=torch.float32)
        shape = tuple(x.shape if shape is None else shape)
        if not x.numel():
            raise Declined("on an empty tensor")
        if not self.is_traced(x):
            return self._constant(x.reshape(shape))
        if (value := self.whole(x)) and value.shape == shape:
            return value
        value, strides, _ = self._found(x)
        return node(VIEW, View(strides, shape, _strides(x, shape), int(x.storage_offset())), [value], shape)

    def if_given(self, x: torch.Tensor | None) -> Node | None:
        return None if x is None else self.value(x)

    def volume(self, x: torch.Tensor) -> Node:
        """As the kernels for volumes take it."""
        value = self.value(x, as_volume(x.shape))
        if value.primitive not in (GIVEN, *OF_ANY_RANK):
            return value
        return self._volumes.setdefault(value, node(CHANNELS_LAST, None, [value], value.shape))

    def _constant(self, x: torch.Tensor) -> Node:
        if x.is_complex():
            raise Declined("on complex numbers")
        values, place = x.detach().to("cpu", torch.float32), (x.data_ptr(), x.shape, x.stride())
        if (known := self._copied.get(place)) and torch.equal(self.constants[known], values):
            return known
        first = values[(0,) * x.dim()]
        is_uniform = x.numel() >= _LEAST_COLLAPSED and bool((values == first).all())
        copy = first.clone().expand(x.shape) if is_uniform else values.clone(memory_format=torch.contiguous_format)
        self._copied[place] = known = node(GIVEN, copy.stride(), (), x.shape)
        self.constants[known] = copy
        return known
