"""Applies a small constant matrix to vectors in few instructions."""

from collections.abc import Iterable, Sequence
from itertools import combinations

from voxboost.cpu.convolution.algorithms import Rows
from voxboost.jit.builder import Builder
from voxboost.jit.values import Value

_Term = tuple[float, Value]


def apply(k: Builder, rows: Rows, vectors: Sequence[Value]) -> list[Value]:
    """rows @ vectors. Points come in pairs ±p, whose rows or columns differ only in signs and share work."""
    columns, values = [list(column) for column in zip(*rows, strict=True)], list(vectors)
    for i, j in _mirrored_pairs(columns):
        columns[i], columns[j] = _split_by_sign(columns[i], columns[j])
        values[i], values[j] = values[i] + values[j], values[i] - values[j]
    matrix = list(zip(*columns, strict=True))
    results: dict[int, Value] = {}
    for i, j in _mirrored_pairs(matrix):
        even, odd = (_sum(k, zip(part, values, strict=True)) for part in _split_by_sign(matrix[i], matrix[j]))
        results[i], results[j] = _plain(_sum(k, [even, odd])), _plain(_sum(k, [even, (-odd[0], odd[1])]))
    return [
        results[i] if i in results else _plain(_sum(k, zip(row, values, strict=True))) for i, row in enumerate(matrix)
    ]


def _mirrored_pairs(lines: Sequence[Sequence[float]]) -> list[tuple[int, int]]:
    pairs: list[tuple[int, int]] = []
    for i, j in combinations(range(len(lines)), 2):
        mirrored = all(abs(a) == abs(b) for a, b in zip(lines[i], lines[j], strict=True))
        free = all(i not in pair and j not in pair for pair in pairs)
        if mirrored and free and all(any(part) for part in _split_by_sign(lines[i], lines[j])):
            pairs.append((i, j))
    return pairs


def _split_by_sign(first: Sequence[float], second: Sequence[float]) -> tuple[list[float], list[float]]:
    pairs = list(zip(first, second, strict=True))
    return [(a + b) / 2 for a, b in pairs], [(a - b) / 2 for a, b in pairs]


def _sum(k: Builder, terms: Iterable[_Term]) -> _Term:
    """The sum as a factor and a value. Leaving the factor to the caller saves it a multiplication."""
    present = sorted((term for term in terms if term[0]), key=lambda term: (term[0] != 1, term[0] != -1))
    if not present:
        return 1.0, k.vector(0.0)
    factor, total = present[0]
    for coefficient, value in present[1:]:
        total = total + _plain((coefficient / factor, value))
    return factor, total


def _plain(term: _Term) -> Value:
    factor, value = term
    return value if factor == 1 else -value if factor == -1 else value * factor
