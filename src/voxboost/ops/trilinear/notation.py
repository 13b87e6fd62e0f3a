"""Turns either spelling of a contraction into a letter for each dimension, and checks it."""

import string
from collections.abc import Sequence
from typing import NoReturn

LETTERS = string.ascii_letters
Shapes = Sequence[Sequence[int]]


def _refuse(problem: str, shapes: Shapes, kind: type[Exception] = RuntimeError) -> NoReturn:
    raise kind(f"trilinear: {problem}; the operands' shapes are {', '.join(str(list(shape)) for shape in shapes)}")


def from_dimensions(
    shapes: Shapes, expansions: Sequence[Sequence[int]], sumdim: Sequence[int], unroll_dim: int | None
) -> list[str]:
    named = {"expand1": expansions[0], "expand2": expansions[1], "expand3": expansions[2], "sumdim": sumdim}
    named["unroll_dim"] = [] if unroll_dim is None else [unroll_dim]
    for name, dimensions in named.items():
        if not isinstance(dimensions, (list, tuple, range)) or not all(isinstance(each, int) for each in dimensions):
            _refuse(f"{name} must hold integers, but is {dimensions!r}", shapes, TypeError)
    ranks = [len(shape) + len(dimensions) for shape, dimensions in zip(shapes, expansions, strict=True)]
    rank = ranks[0]
    if len(set(ranks)) > 1 or rank > len(LETTERS):
        _refuse(f"expanding gives {ranks} dimensions, which must be equal and at most {len(LETTERS)}", shapes)
    labels = []
    for name, dimensions in named.items():
        if not all(-rank <= each < rank for each in dimensions):
            _refuse(f"{name} {list(dimensions)} is out of range for {rank} dimensions", shapes, IndexError)
        absent = {each % rank for each in dimensions}
        if len(absent) < len(dimensions):
            _refuse(f"{name} {list(dimensions)} repeats a dimension", shapes)
        labels.append("".join(LETTERS[i] for i in range(rank) if i not in absent))
    return labels[:4]


def from_equation(shapes: Shapes, equation: str) -> list[str]:
    left, arrow, output = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    if not arrow or len(terms) != 3:
        _refuse(f"{equation!r} must have three operands and an output, like 'bi,oij,bj->bo'", shapes)
    spare = "".join(letter for letter in LETTERS if letter not in equation)
    hidden = [len(shape) - len(term) + 3 if "..." in term else 0 for shape, term in zip(shapes, terms, strict=True)]
    counts = [*hidden, max(hidden)]
    labels = [
        term.replace("...", spare[: max(count, 0)][::-1], 1)
        for term, count in zip([*terms, output], counts, strict=True)
    ]
    for term, own in zip([*terms, output], labels, strict=True):
        if not set(own) <= set(LETTERS) or len(set(own)) < len(own):
            _refuse(f"{term!r} in {equation!r} must be letters, none repeated", shapes)
    for term, own, shape in zip(terms, labels, shapes, strict=False):
        if len(own) != len(shape):
            _refuse(f"{term!r} in {equation!r} does not fit an operand of {len(shape)} dimensions", shapes)
    if not set(labels[3]) <= set("".join(labels[:3])):
        _refuse(f"the output of {equation!r} has a letter that no operand has", shapes)
    return labels


def broadcast_sizes(labels: Sequence[str], shapes: Shapes) -> dict[str, int]:
    sizes = dict.fromkeys("".join(labels), 1)
    for operand, (own, shape) in enumerate(zip(labels, shapes, strict=False)):
        for dimension, (label, size) in enumerate(zip(own, shape, strict=True)):
            if sizes[label] == 1:
                sizes[label] = size
            elif size != 1 and size != sizes[label]:
                _refuse(f"dimension {dimension} of operand {operand + 1} has size {size}, not {sizes[label]}", shapes)
    return sizes
