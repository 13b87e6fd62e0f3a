"""Lets a kernel read a norm or a concatenation where its parts lie, so that it is never written."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from voxboost.core.fusion import DEFERRED_ACTIVATIONS, Source
from voxboost.cpu import statistics
from voxboost.ir.graphs import Graph, Rewriting
from voxboost.ir.nodes import Node, Primitive
from voxboost.plan import draft
from voxboost.plan.buffers import Buffer

MOST_PARTS = 5  # of a concatenation that a convolution reads; each adds a copy of the input transform to its code
DEFERRED = Primitive("norm", is_part_of_reader=True)  # a norm that its reader applies. It lowers to a `Source`.


def parts_of(x: Any, most: int) -> list[Any]:
    """Up to `most` nodes or lazy values whose channels, side by side, are those of `x`."""
    if not x.primitive.is_concatenation or most == 1:
        return [x]
    parts = [each for part in x.inputs for each in parts_of(part, most)]
    return parts if len(parts) <= most else [x]


def deferred(x: Node, graph: Rewriting, is_read_once: bool = True) -> Node:
    """For a rule. A kernel that reads each voxel several times takes only the cheap activations on."""
    x = graph.shared.get(x, x) if x.primitive is DEFERRED else x
    if not (x.primitive.is_norm and (is_read_once or x.attributes.activation.kind in DEFERRED_ACTIVATIONS)):
        return x
    if x not in graph.shared:
        graph.shared[x] = replace(x, primitive=DEFERRED)
        graph.shared[graph.shared[x]] = x  # for a later reader that cannot take it on
    return graph.shared[x]


def source(attributes: Any, x: Any, known: Any, weight: Any, bias: Any, slopes: Any) -> Source:
    """From a norm's attributes and its inputs, which are buffers or tensors."""
    affine = statistics.affine(statistics.Scaling(known, weight, bias, attributes.eps))
    return Source(x, affine, attributes.activation._replace(slopes=slopes))


@DEFERRED.lowering
def _lower_deferred(node: Node, graph: Graph, *inputs: Any) -> Source:
    return source(node.attributes, *inputs)


def as_sources(inputs: Sequence[Any]) -> list[Any]:
    """For a lowering, from inputs that may have been `deferred`. It notes what they bring for reports."""
    for each in inputs:
        if isinstance(each, Source):
            draft.note_fused("input's norm", f"input's {each.activation.kind}")
    return [Source(each) if isinstance(each, Buffer) else each for each in inputs]
