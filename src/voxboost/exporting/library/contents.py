"""What a library is to hold, and the tables in its data through which its functions find that."""

import enum
import itertools
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import torch

from voxboost.exporting.library import processors, programs, window_kernels
from voxboost.exporting.library.data import Data
from voxboost.exporting.library.programs import Functions, Program
from voxboost.exporting.library.window_kernels import Labelling, Patch
from voxboost.exporting.networks import Entries, Network
from voxboost.exporting.targets import Target
from voxboost.jit.machine import CACHE_LINE, Machine
from voxboost.jit.routine import Routine
from voxboost.runtime import loop
from voxboost.windows import tiling

# Work is cut into tasks for a number of threads. A context takes the first plan that is for at least its own.
PLANNED_THREADS = 4, 32


class Window(NamedTuple):
    """How whole volumes are labelled."""

    overlap: float
    mirror: Sequence[int]  # among the volume's three axes
    regions: Sequence[int] | None
    gives_probabilities: bool


class Contents(NamedTuple):
    name: str
    target: Target
    precision: str
    input_shape: tuple[int, ...]
    output_shape: tuple[int, ...]
    members: Sequence[Network]  # whose results are averaged
    window: Window | None
    label_names: Mapping[int, str]

    def patch(self, channels: int) -> Patch:
        batch, _, *size = self.input_shape
        depth, height, width = [batch, *size][-3:]
        return Patch(channels, (depth, height, width), is_of_slices=len(size) == 2)

    @property
    def head_features(self) -> int:
        """Of each member, if blending those takes less memory than blending the classes; or else 0."""
        width, *others = {each.head.weight.shape[1] if each.head else 0 for each in self.members}
        return width if self.window and not others and len(self.members) * width < self.output_shape[1] else 0

    @property
    def blended(self) -> Patch:
        """What one member gives for a window."""
        return self.patch(self.head_features or self.output_shape[1])

    @property
    def labelling(self) -> Labelling:
        assert self.window
        classes, threshold = self.output_shape[1], 0.5 if self.window.gives_probabilities else 0.0
        features = len(self.members) * self.head_features or classes
        return Labelling(features, classes, bool(self.head_features), threshold if self.window.regions else None)


class Variant(enum.IntEnum):
    """The words that describe the plans for one instruction set and one count of threads."""

    LEVEL = 0  # that the processor must have
    NAME = enum.auto()  # the offset of the instruction set's
    MOST_THREADS = enum.auto()
    ARENA_BYTES = enum.auto()
    SCRATCH_BYTES = enum.auto()
    REPLAY = enum.auto()  # this and the next five are positions in the table of kernels
    AVERAGE = enum.auto()
    GATHER = enum.auto()
    BLEND = enum.auto()
    LABEL = enum.auto()
    ADVANCE = enum.auto()
    # The offset of a table of starts and stops: by member, then whether it is for a window, then by attempt.
    PROGRAMS = enum.auto()


ATTEMPTS = 2  # the second stores float32, where float16 could not hold a result


class Tables:
    """Plans the networks for each variant. Its attributes are offsets in the data, unless they say otherwise."""

    def __init__(self, contents: Contents) -> None:
        self.data, self.functions, self._contents = Data(), Functions(), contents
        starts, self._offsets = zip(
            *(programs.add_weights(each.constants, self.data) for each in contents.members), strict=True
        )
        self.weight_bytes = self.data.size
        self.weights = self.data.words(starts)  # by member
        self.frame_words = 0  # in the longest frame
        machines = contents.target.machines(contents.precision)
        variants = list(itertools.starmap(self._variant, itertools.product(machines, PLANNED_THREADS)))
        self.variants, self.variant_count = self.data.words(itertools.chain(*variants)), len(variants)
        names = contents.label_names
        self.label_names = self.data.words(word for label in names for word in (label, self.data.text(names[label])))
        if window := contents.window:
            self._add_window(window)

    def _variant(self, machine: Machine, threads: int) -> list[int]:
        contents, planned = self._contents, dict[Hashable, Program]()

        def plan(entries: Entries, offsets: tuple[int, ...], may_narrow: bool) -> Program:
            if (key := (entries, offsets, may_narrow)) not in planned:
                with programs.planning_for(machine, threads):
                    planned[key] = programs.program(*key, self.data, self.functions)
            return planned[key]

        table: list[int] = []
        for member, offsets in zip(contents.members, self._offsets, strict=True):
            for_window = member.head.body if member.head and contents.head_features else member.entries
            for entries in member.entries, for_window:
                first = plan(entries, offsets, may_narrow=True)
                table += *first[:2], *(plan(entries, offsets, may_narrow=False) if first.may_stop else first)[:2]
        self.frame_words = max(self.frame_words, *(each.frame_words for each in planned.values()))
        for_labels = contents.labelling.features * CACHE_LINE if contents.window else 0
        words = {
            Variant.LEVEL: processors.level_of(machine.isa),
            Variant.NAME: self.data.text(machine.isa.name),
            Variant.MOST_THREADS: threads if threads < max(PLANNED_THREADS) else 2**31,
            Variant.ARENA_BYTES: max(each.arena_bytes for each in planned.values()),
            Variant.SCRATCH_BYTES: max(for_labels, *(each.scratch_bytes for each in planned.values())),
            Variant.PROGRAMS: self.data.words(table),
            **{field: self.functions.number(machine, *kernel) for field, kernel in self._own_kernels().items()},
        }
        return [words.get(field, 0) for field in Variant]

    def _own_kernels(self) -> dict[Variant, tuple[Routine, Hashable]]:
        """Those that the library launches by itself."""
        contents = self._contents
        kernels: dict[Variant, tuple[Routine, Hashable]] = {Variant.REPLAY: (loop.replay, None)}
        if len(contents.members) > 1:
            kernels[Variant.AVERAGE] = window_kernels.average, (math.prod(contents.output_shape), len(contents.members))
        if contents.window:
            kernels[Variant.GATHER] = window_kernels.gather, contents.patch(contents.input_shape[1])
            kernels[Variant.BLEND] = window_kernels.blend, contents.blended
            kernels[Variant.LABEL] = window_kernels.label, contents.labelling
            kernels[Variant.ADVANCE] = window_kernels.advance, None
        return kernels

    def _add_window(self, window: Window) -> None:
        contents, patch = self._contents, self._contents.blended
        bells = list(map(tiling.bell, patch.size))
        bells[0] = torch.ones_like(bells[0]) if patch.is_of_slices else bells[0]
        self.bells = self.data.shared(torch.cat(bells).numpy())
        self.numbers = self.data.words(window.regions or range(contents.output_shape[1]))
        reflections = tiling.reflections(window.mirror)
        self.flips = self.data.words(sum(1 << axis for axis in axes) for axes in reflections)
        self.flip_count = len(reflections)
        self.head = 0
        if heads := [each.head for each in contents.members if each.head and contents.head_features]:
            bias = torch.stack([each.bias for each in heads]).mean(0)
            self.head = self.data.shared(torch.cat([bias[:, None], *(each.weight for each in heads)], 1).numpy())
