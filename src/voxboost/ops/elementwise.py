"""Element-wise steps and sums over the channels. A chain of them that nothing else reads becomes one kernel."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from voxboost.cpu import formulas as kernels
from voxboost.cpu import strided
from voxboost.cpu.formulas import Term
from voxboost.ir import reading
from voxboost.ir.graphs import Graph, Rewriting
from voxboost.ir.nodes import Node, Primitive, primitive
from voxboost.ops.activations import ACTIVATE
from voxboost.ops.combination import ADD
from voxboost.ops.convolution_nodes import FUSED
from voxboost.plan import draft
from voxboost.plan.buffers import Buffer

_MOST_MEMBERS = 24


class ElementFunction(NamedTuple):
    name: str  # one of torch's, or "sum"
    are_constants: tuple[bool, ...]  # for each input, whether it has one value for each sample and channel


@primitive("element-wise")
def MAP(function: ElementFunction, *inputs: torch.Tensor) -> torch.Tensor:
    return inputs[0].sum(1, keepdim=True) if function.name == "sum" else getattr(torch, function.name)(*inputs)


class _Formula(NamedTuple):
    terms: tuple[Term, ...]
    sources: int  # which come first among its inputs
    constants: tuple[float | None, ...]  # None stands for the next of the other inputs


FORMULA = Primitive("element-wise")


def _is_member(given: Node, graph: Rewriting) -> bool:
    """An activation or a sum belongs only after a `MAP`. Elsewhere other kernels take it on."""
    follows = given.primitive in (ACTIVATE, ADD) and any(each and each.primitive is MAP for each in given.inputs)
    is_taken = given in graph.rewritten and graph.rewritten[given].primitive is FUSED
    return (follows and not is_taken) or given.primitive is MAP


def _members(result: Node, graph: Rewriting) -> set[Node]:
    """Newest first, so that all of a node's readers have been judged before it."""
    members, waiting = {result}, set(filter(None, result.inputs))
    while waiting and len(members) < _MOST_MEMBERS:
        waiting.remove(given := max(waiting, key=lambda each: each.serial))
        is_private = not graph.is_read_outside(given) and members.issuperset(graph.readers[given])
        volumes = given.inputs[:1] if given.primitive is ACTIVATE else given.inputs
        if _is_member(given, graph) and is_private and all(each.shape[1] in (1, result.shape[1]) for each in volumes):
            members.add(given)
            waiting.update(filter(None, given.inputs))
    return members


def _gather(node: Node, graph: Rewriting) -> Node | None:
    result = graph.original[node]
    if not _is_member(result, graph) or node.shape[1] == 1:  # one channel would fill no vector
        return None
    members, numbers = _members(result, graph), dict[Node, int]()
    terms: list[Term] = []
    sources: list[Node] = []
    constants: list[Node | float] = []

    def constant(value: Node | float, is_wide: bool) -> int:
        terms.append(Term("constant", (len(constants),), is_wide))
        constants.append(graph.rewritten[value] if isinstance(value, Node) else value)
        return len(terms) - 1

    def operands(given: Node) -> Iterator[int]:
        if given.primitive is ACTIVATE:
            x, slopes = given.inputs
            yield from (
                number(x),
                constant(slopes or float(given.attributes.alpha), bool(slopes and slopes.shape[0] > 1)),
            )
            return
        are_constants = given.attributes.are_constants if given.primitive is MAP else (False, False)
        for each, is_constant in zip(given.inputs, are_constants, strict=True):
            yield constant(each, each.shape[1] > 1) if is_constant else number(each)

    def number(given: Node) -> int:
        if given not in numbers:
            if given in members:
                name = "add" if given.primitive is ADD else given.attributes[0]
                term = Term(name, tuple(operands(given)), given.shape[1] > 1)
            else:
                term = Term("source", (len(sources),), given.shape[1] > 1)
                sources.append(reading.deferred(graph.rewritten[given], graph))
            numbers[given] = len(terms)
            terms.append(term)
        return numbers[given]

    number(result)
    formula = _Formula(
        tuple(terms), len(sources), tuple(None if isinstance(each, Node) else each for each in constants)
    )
    inputs = *sources, *(each for each in constants if isinstance(each, Node))
    return replace(node, primitive=FORMULA, attributes=formula, inputs=inputs)


MAP.rewrite(_gather)
ACTIVATE.rewrites.insert(0, _gather)
ADD.rewrites.insert(-1, _gather)


@FORMULA.lowering
def _lower(node: Node, graph: Graph, *inputs: Any) -> Buffer:
    terms, count, numbers = node.attributes
    sources = reading.as_sources(inputs[:count])
    draft.note_fused(*(term.name for term in terms if term.name not in ("source", "constant")))
    given = (each[:, :, 0, 0, 0] if each.dim() == 5 else each for each in inputs[count:])
    constants = [next(given) if each is None else strided.number(each) for each in numbers]
    return kernels.evaluate(terms, sources, constants, node.shape)
