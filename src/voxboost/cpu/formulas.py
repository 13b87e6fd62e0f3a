"""Evaluates a formula of element-wise steps and sums over the channels, in one pass over its volumes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from voxboost.core.arithmetic import ceil_div
from voxboost.core.fusion import Source
from voxboost.cpu import functions, layout, strided
from voxboost.cpu.sources import Reader, SourceSpec, addresses
from voxboost.jit.builder import Builder, unravel
from voxboost.jit.values import Index, Pointer, Table, Value
from voxboost.plan import buffers, draft
from voxboost.plan.buffers import Buffer
from voxboost.plan.kernel import Kernel

_TASK_ELEMENTS = 1 << 16
_PREFETCHED_ELEMENTS = 512


class Term(NamedTuple):
    """`name` is "source", "constant", "sum", one of the functions, or an activation, which also takes its slope."""

    name: str
    operands: tuple[int, ...]  # earlier terms; or the number of a source or of a constant
    is_wide: bool  # or else it has one value for each voxel


class _Spec(NamedTuple):
    terms: tuple[Term, ...]  # the last is the result
    sources: tuple[SourceSpec, ...]
    constants: int
    channels: int

    @property
    def task_voxels(self) -> int:
        return max(_TASK_ELEMENTS // self.channels, 1)


class _Voxel:
    """Terms with one value are computed once. Wide ones are computed anew for each sum, from the first cache."""

    def __init__(
        self, k: Builder, spec: _Spec, readers: Sequence[Reader], constants: Pointer, sample: Value, voxel: Value
    ) -> None:
        self._k, self._spec, self._readers, self._sample, self._voxel = k, spec, readers, sample, voxel
        self._constants, self._known = constants + sample * (spec.constants * spec.channels), dict[int, Value]()
        for index, term in enumerate(spec.terms):
            if not term.is_wide:
                self._known[index] = self._sum(term.operands[0]) if term.name == "sum" else self.value(index, 0, 1)

    def _sum(self, index: int) -> Value:
        k = self._k
        total = k.variable(k.vector(0.0))
        for channel, lanes in k.vectors(self._spec.channels):
            total.value += self.value(index, channel, lanes).resize(lanes).resize(k.lanes)
        return k.vector(total.value.total())

    def value(self, index: int, channel: Index, lanes: int) -> Value:
        known = dict(self._known)

        def of(index: int) -> Value:
            if index not in known:
                name, operands, is_wide = self._spec.terms[index]
                if name in ("source", "constant"):
                    known[index] = self._read(name, operands[0], is_wide, channel, lanes)
                else:
                    known[index] = functions.applied(name, *map(of, operands))
            return known[index]

        return of(index)

    def _read(self, kind: str, number: int, is_wide: bool, channel: Index, lanes: int) -> Value:
        if kind == "constant":
            row = self._constants + number * self._spec.channels
            return (row + channel).load(lanes) if is_wide else self._k.vector(row[0])
        reader = self._readers[number]
        if not is_wide:
            x = self._k.vector(reader.volume[self._voxel])
            x = reader.pending(self._sample, 0, 1)(x) if reader.pending else x
            return x.shuffle(x, [0] * self._k.lanes)
        cell = reader.volume + self._voxel * self._spec.channels + channel
        (cell + _PREFETCHED_ELEMENTS).prefetch()
        return reader.pending(self._sample, channel, lanes)(cell.load(lanes)) if reader.pending else cell.load(lanes)


@Kernel
def _evaluate(k: Builder, spec: _Spec, sources: Table, constants: Pointer, y: Pointer, voxels: Value) -> None:
    readers = [Reader(k, source, sources, index) for index, source in enumerate(spec.sources)]
    for task in k.tasks():
        sample, part = unravel(task, (voxels + spec.task_voxels - 1) // spec.task_voxels)
        start, stop = part * spec.task_voxels, ((part + 1) * spec.task_voxels).minimum(voxels)
        for voxel in k.range(sample * voxels + start, sample * voxels + stop):
            own = _Voxel(k, spec, readers, constants, sample, voxel)
            for channel, lanes in k.vectors(spec.channels):
                (y + voxel * spec.channels + channel).store(own.value(len(spec.terms) - 1, channel, lanes), lanes)


def evaluate(
    terms: Sequence[Term], sources: Sequence[Source], constants: Sequence[Buffer], shape: Sequence[int]
) -> Buffer:
    """All is float32. A constant broadcasts to [samples, channels]."""
    sources = [source._replace(volume=layout.dense_as(source.volume, channels_first=False)) for source in sources]
    table = buffers.empty((shape[0], len(constants), shape[1]))
    for index, constant in enumerate(constants):
        strided.copy(table[:, index], constant)
    spec = _Spec(tuple(terms), tuple(map(SourceSpec.of, sources)), len(constants), shape[1])
    y, voxels = buffers.volume(shape, torch.float32), math.prod(shape[2:])
    tasks, words = shape[0] * ceil_div(voxels, spec.task_voxels), addresses(sources)
    with draft.noting(overwritable=(y, [source.volume for source in sources])):
        _evaluate(spec, tasks, y.numel(), sources=words, constants=table, y=y, voxels=voxels)
    return y
