"""`Node`, the only class in a graph, and `Primitive`, which says what a node computes."""

import itertools
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import torch

_Function = TypeVar("_Function", bound=Callable[..., Any])
_serials = itertools.count()


@dataclass(eq=False)
class Primitive:
    """Its definition takes a node's attributes and then its inputs, and uses only stock operators.

    A primitive that only rewrites make has none. One without a lowering, or on a GPU, runs as its definition.
    """

    label: str  # in reports, unless the attributes have one
    definition: Any = None
    # Its attributes have an `activation`, which it applies last, and its last input is PReLU's slopes.
    takes_activation: bool = False
    is_norm: bool = False  # its inputs are a volume and then those of a `Scaling`, which a reader can apply
    is_concatenation: bool = False  # along the channels, so a reader can take its inputs in its place
    is_part_of_reader: bool = False  # it is lowered just before its first reader, and reported with that
    is_only_defined: bool = False  # it is in no plan, so its attributes need not be hashable
    lower: Any = None
    rewrites: list[Callable[["Node", Any], "Node | None"]] = field(default_factory=list)

    def lowering(self, lower: _Function) -> _Function:
        """Marks `lower(node, graph, *inputs)`, which adds launches on the inputs' buffers and gives the result's."""
        self.lower = lower
        return lower

    def rewrite(self, rule: _Function) -> _Function:
        """Marks `rule(node, graph)`, which gives a node to compute in its place, or None for the next rule."""
        self.rewrites.append(rule)
        return rule


def primitive(label: str, **traits: Any) -> Callable[[Callable[..., Any]], Primitive]:
    """A decorator for the definition."""
    return lambda definition: Primitive(label, definition, **traits)


GIVEN = Primitive("given")  # a tensor that exists already. Its attributes are its strides.


class Entry(NamedTuple):
    """A node as part of a key: its inputs are positions in the graph. A plan depends on nothing else."""

    primitive: Primitive
    inputs: tuple[int | None, ...]
    attributes: Hashable
    shape: tuple[int, ...]
    dtype: torch.dtype
    is_read_outside: bool


@dataclass(frozen=True, eq=False)
class Node:
    primitive: Primitive
    inputs: tuple[Any, ...]  # nodes, and None for an absent one
    attributes: Any
    shape: tuple[int, ...]
    dtype: torch.dtype
    origin: int  # the position of the entry that it began as, under which reports show it
    serial: int = field(default_factory=_serials.__next__, init=False)  # its inputs' are lower


def label_of(node: Any) -> str:
    return str(getattr(node.attributes, "label", node.primitive.label))
