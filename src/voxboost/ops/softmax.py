"""Softmax over a volume's channels, with which many networks end."""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F

from voxboost.cpu import softmax as kernels
from voxboost.ir import reading
from voxboost.ir.graphs import Graph, Rewriting
from voxboost.ir.nodes import Node, primitive
from voxboost.ops import nodes
from voxboost.ops.checks import Declined, require
from voxboost.ops.operator import Call, Decision, How, always_channels_first, aten, binds, operator
from voxboost.pending import placeholders
from voxboost.plan.buffers import Buffer

_LEAST_CHANNELS = 8  # fewer would leave most of a vector idle


@operator("softmax", layout=always_channels_first, is_public=False)
def softmax(input: torch.Tensor) -> torch.Tensor:
    return input.softmax(1)


@binds(F.softmax, torch.softmax, torch.Tensor.softmax, aten.softmax.int)
def _over_channels(input: Any, dim: Any = None, *rest: Any, dtype: Any = None, **others: Any) -> Call | None:
    is_ours = placeholders.cell_of(input) and input.dim() == 5 and type(dim) is int and dim in (1, -4)
    is_plain = dtype is None and not rest and "out" not in others
    return softmax.bind(input) if is_ours and is_plain and input.shape[1] >= _LEAST_CHANNELS else None


@primitive("softmax")
def SOFTMAX(attributes: None, x: torch.Tensor) -> torch.Tensor:
    return x.softmax(1)


@softmax.node("cpu")
def _decide(call: Call, how: How) -> Decision:
    x = call.input
    require(x.dtype == torch.float32)
    if not nodes.follows_in_inference(x):  # stock saves its result, which the model may then not change
        raise Declined("only inference")
    return nodes.decision(SOFTMAX, None, x.shape, x.dtype, x)


@SOFTMAX.rewrite
def _read_a_norm(node: Node, graph: Rewriting) -> Node:
    return replace(node, inputs=(reading.deferred(node.inputs[0], graph),))


@SOFTMAX.lowering
def _lower(node: Node, graph: Graph, x: Any) -> Buffer:
    return kernels.softmax(*reading.as_sources([x]))
