"""A traced network as the key of a plan and the weights for it."""

from typing import NamedTuple

import torch

from voxboost.exporting.capture.primitives import CHANNELS_LAST, CONTIGUOUS, OF_ANY_RANK
from voxboost.exporting.capture.tensors import Tensors, node
from voxboost.exporting.capture.tracing import Trace
from voxboost.ir.copies import COPY
from voxboost.ir.graphs import reachable
from voxboost.ir.nodes import GIVEN, Entry, Node
from voxboost.ops.convolution_nodes import CONVOLVE

Entries = tuple[Entry, ...]  # the first is the input, and the last is the contiguous result


class Head(NamedTuple):
    """A last 1×1×1 convolution. It is linear, so windows can be blended before it."""

    body: Entries  # which end in its input
    weight: torch.Tensor  # [classes, features]
    bias: torch.Tensor


class Network(NamedTuple):
    entries: Entries
    constants: list[torch.Tensor]  # for the given entries after the first. The head's body has the same ones.
    head: Head | None

    @classmethod
    def of(cls, trace: Trace) -> "Network":
        tensors, result = trace.tensors, trace.result
        given = [each for each in reachable([result]) if each in tensors.constants]
        head = None
        if result.primitive is CONVOLVE and result.attributes.geometry.is_pointwise:
            features, *parameters = result.inputs
            if all(each is None or each in tensors.constants for each in parameters):
                weight, bias = (each and tensors.constants[each] for each in parameters)
                bias = torch.zeros(len(weight)) if bias is None else bias
                head = Head(_entries(tensors, given, features), weight.flatten(1), bias)
        return cls(_entries(tensors, given, result), [tensors.constants[each] for each in given], head)


def _entries(tensors: Tensors, given: list[Node], result: Node) -> Entries:
    is_volume = result.primitive not in (GIVEN, CHANNELS_LAST, *OF_ANY_RANK)
    last = node(COPY, True, [result], result.shape) if is_volume else node(CONTIGUOUS, None, [result], result.shape)
    nodes = [tensors.input, *given, *(each for each in reachable([last]) if each.primitive is not GIVEN)]
    positions = {each: position for position, each in enumerate(nodes)}
    return tuple(
        Entry(each.primitive, tuple(map(positions.get, each.inputs)), each.attributes, each.shape, each.dtype, False)
        for each in nodes
    )
