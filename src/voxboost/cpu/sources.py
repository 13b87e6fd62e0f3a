"""Reads volumes whose norm and activation are still pending, and sums or joins them in one pass."""

import math
from array import array
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from voxboost.core.arithmetic import ceil_div
from voxboost.core.fusion import IDENTITY, Activation, Memory, Source
from voxboost.cpu import layout
from voxboost.cpu.activation import activate, activation_arguments, per_channel
from voxboost.jit.builder import Builder, unravel
from voxboost.jit.values import Index, Pointer, Real, Table, Value
from voxboost.plan import buffers, draft
from voxboost.plan.buffers import Buffer
from voxboost.plan.cache import planned
from voxboost.plan.kernel import Kernel

_TASK_ELEMENTS = 1 << 17
_PREFETCHED_ELEMENTS = 512
_WORDS = 4  # for each source, the addresses of its volume, affine map, slopes and table of offsets


class SourceSpec(NamedTuple):
    channels: int
    dtype: torch.dtype
    has_affine: bool
    activation: str

    @classmethod
    def of(cls, source: Source) -> "SourceSpec":
        return cls(source.volume.shape[1], source.volume.dtype, source.affine is not None, source.activation.kind)


def addresses(sources: Sequence[Source], tables: Sequence[array | None] = ()) -> list[Buffer | array | None]:
    """Several sources as one kernel argument, each with its table of offsets if it has one."""
    pairs = zip(sources, tables or [None] * len(sources), strict=True)
    return [memory for source, table in pairs for memory in (source.volume, source.affine, _slopes(source), table)]


def _slopes(source: Source) -> Buffer | array | None:
    kind, alpha, slopes = source.activation
    if kind in ("leaky_relu", "elu"):
        return array("f", [alpha])
    return per_channel(slopes, source.volume.shape[1])


class Reader:
    """One of the sources of `addresses`, inside a kernel."""

    def __init__(self, k: Builder, spec: SourceSpec, words: Table, index: int, channels: Value | None = None) -> None:
        """Given its `channels`, it ignores those of `spec`."""
        self.spec, self._channels = spec, spec.channels if channels is None else channels
        kinds = (spec.dtype, torch.float32, torch.float32, torch.int64)
        self.volume, self._affine, self._slopes, self.table = (
            k.address(words[index * _WORDS + i], dtype) for i, dtype in enumerate(kinds)
        )
        self._alpha = k.vector(self._slopes[0] if spec.activation in ("leaky_relu", "elu") else 0.0)
        self.pending = self._pending if spec.has_affine else None

    def pending_from(self, first: Index) -> Callable[[Value, Index, int], Callable[[Value], Value]] | None:
        """For a reader that counts channels from this one."""
        return self.pending and (lambda sample, channel, lanes: self._pending(sample, channel + first, lanes))

    def _pending(self, sample: Value, channel: Index, lanes: int) -> Callable[[Value], Value]:
        """What is still to be done to a vector of these channels."""
        spec = self.spec
        alpha = (self._slopes + channel).load(lanes) if spec.activation == "prelu" else self._alpha
        scale, shift = ((self._affine + (sample * 2 + row) * self._channels + channel).load(lanes) for row in (0, 1))
        return lambda x: activate(spec.activation, x * scale + shift, alpha)


class _Spec(NamedTuple):
    sources: tuple[SourceSpec, ...]
    joined: bool  # side by side, or else summed
    activation: str  # of a sum

    @property
    def channels(self) -> int:
        return sum(source.channels for source in self.sources) if self.joined else self.sources[0].channels

    @property
    def task_voxels(self) -> int:
        return max(_TASK_ELEMENTS // self.channels, 1)


@Kernel
def _combine(k: Builder, spec: _Spec, sources: Table, y: Pointer, voxels: Value, slopes: Pointer, alpha: Real) -> None:
    readers = [Reader(k, source, sources, index) for index, source in enumerate(spec.sources)]

    def write_sum(terms: Sequence[Reader], sample: Value, voxel: Value, first_channel: int) -> None:
        for channel, lanes in k.vectors(terms[0].spec.channels):
            vectors = []
            for term in terms:
                cell = term.volume + voxel * term.spec.channels + channel
                (cell + _PREFETCHED_ELEMENTS).prefetch()
                vector = cell.load(lanes)
                vectors.append(term.pending(sample, channel, lanes)(vector) if term.pending else vector)
            slope = (slopes + channel).load(lanes) if spec.activation == "prelu" else alpha
            result = activate(spec.activation, sum(vectors[1:], vectors[0]), slope)
            (y.cast(terms[0].spec.dtype) + voxel * spec.channels + first_channel + channel).store(result, lanes)

    for task in k.tasks():
        sample, part = unravel(task, (voxels + spec.task_voxels - 1) // spec.task_voxels)
        start, stop = part * spec.task_voxels, ((part + 1) * spec.task_voxels).minimum(voxels)
        for voxel in k.range(sample * voxels + start, sample * voxels + stop):
            first_channel = 0
            for terms in [[reader] for reader in readers] if spec.joined else [readers]:
                write_sum(terms, sample, voxel, first_channel)
                first_channel += terms[0].spec.channels


@planned
def combine(sources: Sequence[Source], joined: bool, activation: Activation = IDENTITY) -> Memory:
    """The sum of volumes of one shape, or with `joined`, their channels side by side. All share a dtype."""
    sources = [source._replace(volume=layout.dense_as(source.volume, channels_first=False)) for source in sources]
    spec, first = _Spec(tuple(map(SourceSpec.of, sources)), joined, activation.kind), sources[0].volume
    y, voxels = buffers.volume((len(first), spec.channels, *first.shape[2:]), first.dtype), math.prod(first.shape[2:])
    tasks = len(y) * ceil_div(voxels, spec.task_voxels)
    arguments = {"sources": addresses(sources), **activation_arguments(activation, spec.channels)}
    with draft.noting(overwritable=(y, [source.volume for source in sources])):
        _combine(spec, tasks, y.numel(), y=y, voxels=voxels, **arguments)
    return y
