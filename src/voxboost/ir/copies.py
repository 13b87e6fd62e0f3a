"""A dense copy of a volume, in the layout that the attributes give: True for channels-first."""

import torch

from voxboost.core import recorder
from voxboost.core.geometry import dense_strides, has_adjacent_channels, is_dense
from voxboost.cpu import layout
from voxboost.ir.graphs import Graph
from voxboost.ir.nodes import GIVEN, Node, primitive
from voxboost.plan.buffers import Buffer


@primitive("convert")
def COPY(channels_first: bool, x: torch.Tensor) -> torch.Tensor:
    if has_adjacent_channels(x) == channels_first:
        recorder.note_conversion(channels_first, x.nbytes)
    return x.new_empty_strided(x.shape, dense_strides(x.shape, channels_first)).copy_(x)


@COPY.lowering
def _lower(node: Node, graph: Graph, x: Buffer) -> Buffer:
    (source,), channels_first = node.inputs, node.attributes
    if is_dense(x, channels_first) and source.primitive is not GIVEN and graph.only_reader(source):
        return x.as_strided(x.shape, dense_strides(x.shape, channels_first))
    return layout.convert(x, channels_first)
