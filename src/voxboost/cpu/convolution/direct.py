"""Walks the multiplications of a tile that is computed without any transform."""

from collections.abc import Iterator, Sequence

import torch

from voxboost.cpu.convolution.algorithms import Scheme, direct_products, footprint
from voxboost.jit.builder import Builder
from voxboost.jit.values import Value

OUTPUT, TAP, INPUT = range(3)  # the members of a product


def extents(schemes: Sequence[Scheme]) -> tuple[list[int], list[int]]:
    """A tile's inputs along each axis, and its outputs."""
    return [len(footprint(scheme)[0]) for scheme in schemes], [footprint(scheme)[1] for scheme in schemes]


def matches(k: Builder, scheme: Scheme, member: int, key: Value) -> Iterator[list[Value]]:
    """Those of an axis's products that have `key` as this member."""
    products = sorted(direct_products(scheme), key=lambda product: product[member])
    keys = footprint(scheme)[1] if member == OUTPUT else scheme.kernel
    starts = k.constants([sum(product[member] < i for product in products) for i in range(keys + 1)], torch.int64)
    table = k.constants([number for product in products for number in product], torch.int64)
    for i in k.range(starts[key], starts[key + 1]):
        yield [table[i * 3 + each] for each in (OUTPUT, TAP, INPUT)]
