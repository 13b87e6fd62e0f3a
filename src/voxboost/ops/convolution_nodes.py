"""Convolution in a graph: what it takes over from its neighbours, and its lowering.

One kernel computes activation(norm(convolution(sources)) + residual), or any part of that.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from voxboost.core.fusion import IDENTITY, Activation, Epilogue
from voxboost.core.geometry import Convolution
from voxboost.cpu import convolution as kernels
from voxboost.cpu import statistics, strided
from voxboost.cpu.convolution import bottleneck, slabs
from voxboost.ir import reading
from voxboost.ir.copies import COPY
from voxboost.ir.graphs import Graph, Rewriting
from voxboost.ir.nodes import Node, Primitive, primitive
from voxboost.ops.combination import ADD, PAD
from voxboost.ops.norms import FROZEN_STATISTICS, NORMALIZE, STATISTICS
from voxboost.plan import draft
from voxboost.plan.buffers import Buffer


class Layer(NamedTuple):
    geometry: Convolution
    winograd: bool
    is_half: bool = False
    label: str = "convolution"
    activation: Activation = IDENTITY


@primitive("convolution")
def CONVOLVE(layer: Layer, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    geometry, bias = layer.geometry, None if bias is None else bias.float()
    _, _, _, stride, padding, dilation = zip(*geometry.axes, strict=True)
    x, weight = x.float(), weight.float().reshape(geometry.weight_shape)
    if geometry.transposed:
        reaches = [(axis.input - 1) * axis.stride + axis.dilation * (axis.kernel - 1) + 1 for axis in geometry.axes]
        extra = [axis.output + 2 * axis.padding - reach for axis, reach in zip(geometry.axes, reaches, strict=True)]
        return F.conv_transpose3d(x, weight, bias, stride, padding, extra, geometry.groups, dilation)
    spans = [(axis.span(range(axis.output), False), axis.input) for axis in reversed(geometry.axes)]
    amounts = [amount for span, size in spans for amount in (-span.start, max(span.stop - size, 0))]
    return F.conv3d(F.pad(x, amounts), weight, bias, stride, 0, dilation, geometry.groups)


class _Inputs(NamedTuple):
    """Those of a `FUSED` node, after its sources."""

    weight: Any
    bias: Any
    norm: Any = None  # a `FOLDED` node
    residual: Any = None
    slopes: Any = None


FUSED = Primitive("convolution", takes_activation=True)
FOLDED = Primitive(
    "convolution", is_part_of_reader=True
)  # the scale and the shift that do a bias and then a frozen norm
UPSAMPLED = Primitive("convolution", is_part_of_reader=True)  # a source that its reader computes slab by slab
EXPANDED = Primitive("convolution", is_part_of_reader=True)  # a source that its reader computes strip by strip


def _split(inputs: tuple[Any, ...]) -> tuple[tuple[Any, ...], _Inputs]:
    return inputs[: -len(_Inputs._fields)], _Inputs(*inputs[-len(_Inputs._fields) :])


def _with(node: Node, **inputs: Node | None) -> Node:
    sources, rest = _split(node.inputs)
    return replace(node, inputs=(*sources, *rest._replace(**inputs)))


def _is_open(node: Node, graph: Rewriting) -> bool:
    """Whether it is a convolution whose one reader may still add to its epilogue."""
    is_own = node.primitive is FUSED and graph.is_private(node)
    return is_own and node.attributes.activation == IDENTITY and _split(node.inputs)[1].residual is None


@CONVOLVE.rewrite
def _read_sources(node: Node, graph: Rewriting) -> Node:
    (x, weight, bias), layer = node.inputs, node.attributes
    if x.primitive is PAD and layer.geometry.is_unpadded:
        (amounts, mode), (x,) = x.attributes, x.inputs
        padded = layer.geometry.padded(x.shape[2:], amounts[4::-2], "zeros" if mode == "constant" else mode)
        node = replace(node, attributes=layer._replace(geometry=padded))
    sources = [x]
    if layer.geometry.groups == 1:
        sources = [
            reading.deferred(each, graph, is_read_once=False) for each in reading.parts_of(x, reading.MOST_PARTS)
        ]
        sources = _with_expansion(node, sources, graph) or _with_upsampling(node, sources, graph)
    return replace(node, primitive=FUSED, inputs=(*sources, *_Inputs(weight, bias)))


def _plain_convolution(x: Node, reader: Node, graph: Rewriting) -> Any:
    """Its sources and its other inputs, if it is a float32 convolution that its one reader could compute."""
    if not (x.primitive is FUSED and graph.is_private(x) and x.dtype == reader.dtype == torch.float32):
        return None
    sources, rest = _split(x.inputs)
    is_written = all(each.primitive not in (UPSAMPLED, EXPANDED) and each.dtype == x.dtype for each in sources)
    return (sources, rest) if is_written and rest.norm is None and rest.residual is None else None


def _with_expansion(node: Node, sources: list[Node], graph: Rewriting) -> list[Node]:
    x, found = sources[0], _plain_convolution(sources[0], node, graph)
    if not (found and len(sources) == len(found[0]) == 1 and x.attributes.activation != IDENTITY):
        return []
    ((source,), rest), is_apt = found, bottleneck.suits(x.attributes.geometry, node.attributes.geometry)
    inputs = reading.deferred(source, graph), rest.weight, rest.bias, rest.slopes
    return [replace(x, primitive=EXPANDED, inputs=inputs)] if is_apt else []


def _with_upsampling(node: Node, sources: list[Node], graph: Rewriting) -> list[Node]:
    """In half precision it is small enough to be written."""
    for number, x in enumerate(sources if slabs.suits(node.attributes.geometry) else ()):
        found, layer = _plain_convolution(x, node, graph), x.attributes
        if found and layer.activation == IDENTITY and not layer.is_half and kernels.Upsampled.suits(layer.geometry):
            sources[number] = replace(x, primitive=UPSAMPLED, inputs=(*found[0], *found[1][:2]))
            break
    return sources


@NORMALIZE.rewrite
def _fold_frozen_norm(node: Node, graph: Rewriting) -> Node | None:
    x, known, weight, bias, slopes = node.inputs
    if not (known.primitive is FROZEN_STATISTICS and _is_open(x, graph) and _split(x.inputs)[1].norm is None):
        return None
    inputs = *known.inputs, weight, bias, _split(x.inputs)[1].bias
    folded = replace(node, primitive=FOLDED, inputs=inputs, attributes=node.attributes.eps)
    fused = replace(x, attributes=x.attributes._replace(activation=node.attributes.activation))
    return _with(fused, norm=folded, slopes=slopes)


def _take_residual(node: Node, graph: Rewriting) -> Node | None:
    for x, residual in sorted([node.inputs[:2], node.inputs[1::-1]], key=lambda pair: -pair[0].serial):
        if _is_open(x, graph) and x.attributes.geometry.groups == 1:
            return _with(x, residual=residual)
    return None


ADD.rewrites.insert(0, _take_residual)


@FOLDED.lowering
def _lower_folded(node: Node, graph: Graph, mean: Buffer, variance: Buffer, *parameters: Any) -> Buffer:
    weight, bias, earlier_bias = parameters
    scaling = statistics.Scaling(statistics.frozen(mean, variance, 1), weight, bias, node.attributes)
    return statistics.affine(scaling, earlier_bias)[0]


@UPSAMPLED.lowering
def _lower_upsampled(node: Node, graph: Graph, *inputs: Any) -> kernels.Upsampled:
    draft.note_fused("input's transposed convolution", products=node.attributes.geometry.products)
    return kernels.Upsampled(reading.as_sources(inputs[:-2]), inputs[-2], inputs[-1], node.attributes.geometry)


@EXPANDED.lowering
def _lower_expanded(node: Node, graph: Graph, x: Any, weight: Buffer, bias: Any, slopes: Any) -> bottleneck.Expansion:
    (source,), layer = reading.as_sources([x]), node.attributes
    draft.note_fused(f"input's {layer.label}", products=layer.geometry.products)
    weight, activation = kernels.in_shape(weight, layer.geometry), layer.activation._replace(slopes=slopes)
    return bottleneck.Expansion(source, weight, bias, activation)


@FUSED.lowering
def _lower(node: Node, graph: Graph, *inputs: Any) -> Buffer:
    (sources, (weight, bias, norm, residual, slopes)), layer = _split(inputs), node.attributes
    parts = {"bias": bias, "batch norm": norm, "residual add": residual, layer.activation.kind: True}
    draft.note_fused(*(name for name, part in parts.items() if part), products=layer.geometry.products)
    epilogue = Epilogue(norm and norm[0], norm[1] if norm else bias, layer.activation._replace(slopes=slopes), residual)
    if isinstance(sources[0], bottleneck.Expansion):
        return bottleneck.convolve(sources[0], kernels.in_shape(weight, layer.geometry), epilogue)

    readers, only_reader, read = graph.readers[node], graph.only_reader(node), reading.as_sources(sources)
    draft.note_fused(*["cat"] * (len(sources) > 1))
    # Half precision rounds after the sums are taken.
    if (
        node.dtype == torch.float32
        and layer.geometry.groups == 1
        and STATISTICS in [each.primitive for each in readers]
    ):
        graph.moments[node] = strided.zeros((node.shape[0], 2, node.shape[1]), torch.float64)
        draft.note_fused("norm statistics")
    return kernels.convolve(
        read,
        weight,
        layer.geometry,
        epilogue._replace(moments=graph.moments.get(node)),
        node.dtype,
        layer.winograd,
        half=layer.is_half,
        may_narrow=layer.is_half and graph.may_narrow and _may_be_float16(node, graph),
        may_be_planar=only_reader is not None and only_reader.primitive is COPY and only_reader.attributes,
        is_only_normalised=all(map(_is_measured_norm, readers)) and not graph.is_read_outside(node),
    )


def _is_measured_norm(reader: Node) -> bool:
    """Then the zeros of its input do not survive it."""
    is_norm = reader.primitive in (NORMALIZE, reading.DEFERRED) and reader.inputs[1].primitive is STATISTICS
    return is_norm or reader.primitive is STATISTICS


def _may_be_float16(x: Node, graph: Graph) -> bool:
    def takes_it(reader: Node) -> bool:
        if reader.primitive is FUSED:
            return reader.attributes.geometry.groups == 1 and _split(reader.inputs)[1].residual is not x
        if reader.primitive is reading.DEFERRED:
            return _may_be_float16(reader, graph)
        return reader.primitive is STATISTICS and x in graph.moments

    return x not in graph.results and all(map(takes_it, graph.readers[x]))
