"""Nodes on tensors of any rank, for the steps that an accelerated model leaves to PyTorch.

Their results may have any strides, so the kernels for volumes read them through `CHANNELS_LAST`.
"""

import itertools
import math
from dataclasses import replace
from typing import Any, NamedTuple

from voxboost.core.geometry import dense_strides, padded_position
from voxboost.cpu import arrays, layout, normalization, strided
from voxboost.ir.graphs import Graph
from voxboost.ir.nodes import Node, Primitive
from voxboost.ops.activations import ACTIVATE
from voxboost.ops.combination import ADD, PAD
from voxboost.plan import buffers
from voxboost.plan.buffers import Buffer


class View(NamedTuple):
    """Part of a tensor's memory, as stock would lay that out."""

    whole_strides: tuple[int, ...]
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    def of(self, whole: Buffer) -> Buffer:
        """For a buffer that has stock's strides."""
        return replace(whole, offset=whole.offset + 4 * self.offset).as_strided(self.shape, self.strides)

    def in_stocks_layout(self, x: Buffer) -> Buffer:
        return strided.copy(buffers.empty(x.shape).as_strided(x.shape, self.whole_strides), x)


VIEW, WRITE, JOIN, TAKE, EACH, REDUCE, PRODUCT, CONTIGUOUS = OF_ANY_RANK = tuple(
    map(Primitive, ("view", "write", "cat", "index", "element-wise", "reduce", "matmul", "copy"))
)
CHANNELS_LAST = Primitive("convert")


@CHANNELS_LAST.lowering
def _channels_last(node: Node, graph: Graph, x: Buffer) -> Buffer:
    return layout.dense_as(x, channels_first=False).as_strided(x.shape, dense_strides(x.shape, False))


@CONTIGUOUS.lowering
def _contiguous(node: Node, graph: Graph, x: Buffer) -> Buffer:
    """Always in memory of its own, so that it can be a plan's result."""
    return layout.convert(x, channels_first=True) if x.dim() == 5 else strided.copy(buffers.empty(x.shape), x)


@VIEW.lowering
def _view(node: Node, graph: Graph, x: Buffer) -> Buffer:
    view: View = node.attributes
    return _without_copying(view, x) or view.of(view.in_stocks_layout(x))


def _without_copying(view: View, x: Buffer) -> Buffer | None:
    """Stock's offsets are numbers with a digit for each axis. Strides serve if no step carries into another digit."""
    axes: list[tuple[int, int, int]] = []  # stock's stride, the size and our stride, the innermost first
    for stocks, size, own in sorted(zip(view.whole_strides, x.shape, x.strides, strict=True)):
        if axes and (stocks, own) == (axes[-1][0] * axes[-1][1], axes[-1][2] * axes[-1][1]):
            axes[-1] = axes[-1][0], axes[-1][1] * size, axes[-1][2]
        elif size > 1:
            axes.append((stocks, size, own))

    def digits(offset: int) -> list[int]:
        return [offset // stocks % size for stocks, size, _ in axes]

    start, steps = digits(view.offset), list(map(digits, view.strides))
    for place, (_, size, _) in enumerate(axes):
        if start[place] + sum(step[place] * (n - 1) for step, n in zip(steps, view.shape, strict=True)) >= size:
            return None
    offset, *strides = (sum(n * own for n, (*_, own) in zip(each, axes, strict=True)) for each in (start, *steps))
    return view._replace(strides=tuple(strides), offset=offset).of(x)


@WRITE.lowering
def _write(node: Node, graph: Graph, whole: Buffer, part: Buffer) -> Buffer:
    y = node.attributes.in_stocks_layout(whole)
    strided.copy(node.attributes.of(y), part)
    return y


def _along(x: Buffer, axis: int, start: int, length: int) -> Buffer:
    return x[(*[slice(None)] * axis, slice(start, start + length))]


@JOIN.lowering
def _join(node: Node, graph: Graph, *parts: Buffer) -> Buffer:
    y, axis = arrays.empty_like(max(parts, key=Buffer.numel), node.shape), node.attributes
    for part, start in zip(parts, itertools.accumulate((each.shape[axis] for each in parts), initial=0), strict=False):
        strided.copy(_along(y, axis, start, part.shape[axis]), part)
    return y


TAKE.lowering(lambda node, graph, x: arrays.take(x, *node.attributes))
EACH.lowering(lambda node, graph, *operands: arrays.each(node.attributes, operands, node.shape))
PRODUCT.lowering(lambda node, graph, left, right: arrays.multiply(left, right))


@REDUCE.lowering
def _reduce(node: Node, graph: Graph, x: Buffer) -> Buffer:
    name, axes = node.attributes
    if (name, axes, x.dim()) == ("add", (2, 3, 4), 5) and x.strides[1] == 1 and math.prod(x.shape[2:]) > 1:
        return strided.copy(buffers.empty(x.shape[:2]), normalization.moments(x)[:, 0]).view(*node.shape)
    return arrays.reduce(name, x, axes)


def _pad(node: Node, graph: Graph, x: Buffer) -> Buffer:
    amounts, mode = node.attributes
    for axis, before, after in zip((4, 3, 2), amounts[::2], amounts[1::2], strict=True):
        if before or after:
            size = x.shape[axis]
            x = arrays.take(
                x, axis, [padded_position(position, size, mode) for position in range(-before, size + after)]
            )
    return x


def _activate(node: Node, graph: Graph, x: Buffer, slopes: Buffer | None) -> Buffer:
    slope = strided.contiguous(slopes).view(len(slopes), 1, 1, 1) if slopes else strided.number(node.attributes.alpha)
    return arrays.each(node.attributes.kind, [x, slope], node.shape)


# For the nodes that no neighbour has taken over, and that a session would run on stock.
LEFT_OVER: dict[Primitive, Any] = {
    PAD: _pad,
    ACTIVATE: _activate,
    ADD: lambda node, graph, *terms: arrays.each("add", terms, node.shape),
}
