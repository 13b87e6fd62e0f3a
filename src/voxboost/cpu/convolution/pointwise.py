"""A 1×1×1 convolution or a linear layer, as one matrix product that reads its weights where they lie.

In 16 bits, each row of either factor is scaled by its length, so no sum of products can leave 32 bits.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from voxboost.core.arithmetic import ceil_div, round_up
from voxboost.core.fusion import Epilogue, Source
from voxboost.core.geometry import Convolution, is_dense
from voxboost.cpu import layout, microkernel
from voxboost.cpu.activation import EpilogueSpec, epilogue_arguments
from voxboost.cpu.convolution import pairs, partitions
from voxboost.cpu.convolution.slabs import Job
from voxboost.cpu.microkernel import LINE_FLOATS, Accumulator, Matrix
from voxboost.cpu.sources import Reader, SourceSpec, addresses
from voxboost.jit import machine
from voxboost.jit.builder import Builder, unravel
from voxboost.jit.machine import InstructionSet
from voxboost.jit.values import Pointer, Real, Table, Value
from voxboost.plan import buffers, draft, threads
from voxboost.plan.buffers import Buffer
from voxboost.plan.kernel import Kernel

_LEAST_CHANNELS, _MOST_INPUTS = 16, 4096
_LEAST_PAIRED_CHANNELS = 64  # with fewer, rounding costs more than multiplying saves
_ROWS_IF_RESIDENT, _MOST_ROWS = 48, 432
_ROUNDING_NOISE = 2 * pairs.LONGEST_ROW**2 / 12  # the variance that it adds to a sum of integer products
_LARGEST_ERROR = 1e-3


class _Spec(NamedTuple):
    sources: tuple[SourceSpec, ...]
    outputs: int
    epilogue: EpilogueSpec
    in_pairs: bool


class _Workspace:
    """The layout of a thread's scratch, in floats."""

    def __init__(self, spec: _Spec, isa: InstructionSet) -> None:
        self.inputs, self.width = sum(source.channels for source in spec.sources), microkernel.panel_width(isa)
        self.depth = round_up(self.inputs, 2 * isa.lanes) // 2 if spec.in_pairs else self.inputs
        self.pitch = microkernel.staggered(self.depth + 1)  # a row ends with its scale
        self.panel = (round_up(self.depth, isa.lanes) + 1) * self.width  # and a panel with a row of them
        self.panels = ceil_div(spec.outputs, self.width)
        self.is_resident = 4 * self.panels * self.panel <= isa.level2_bytes // 2  # then a thread packs only once
        self.weights = self.panel * (self.panels if self.is_resident else 1)
        self.wide_row = microkernel.staggered(self.inputs)
        self.narrowed = isa.lanes * self.pitch

    def floats(self, rows: int) -> int:
        return self.weights + self.wide_row + self.narrowed + rows * self.pitch


def fits(geometry: Convolution) -> bool:
    is_wide = min(geometry.inputs, geometry.outputs) >= _LEAST_CHANNELS
    return geometry.is_pointwise and is_wide and geometry.inputs <= _MOST_INPUTS


def suits(sources: Sequence[object], geometry: Convolution, epilogue: Epilogue) -> bool:
    are_dense = (isinstance(each, Source) and is_dense(each.volume, channels_first=False) for each in sources)
    return fits(geometry) and all(are_dense) and epilogue.moments is None


def _pack(k: Builder, spec: _Spec, space: _Workspace, weights: Matrix, column: Value, panel: Matrix) -> None:
    """Transposes one panel's weights. Columns past the last output repeat it."""
    narrowed = Matrix(k.scratch() + space.weights + space.wide_row, space.pitch)
    for lane in k.range(0, space.width, k.lanes):

        def row(i: Value | int, first: Value = column + lane) -> Pointer:
            return weights.at((first + i).minimum(spec.outputs - 1), 0)

        if spec.in_pairs:
            scales = panel.at(round_up(space.depth, k.lanes), lane)
            for each in k.range(k.lanes):
                scales[each] = pairs.narrow_row(k, row(each), space.inputs, narrowed.at(each, 0))
        rows = [narrowed.at(i, 0) if spec.in_pairs else row(i) for i in range(k.lanes)]
        for step, lanes in k.vectors(space.depth):
            for i, vector in enumerate(layout.transposed(k, [(each + step).load(lanes) for each in rows])[:lanes]):
                panel.at(step + i, lane).store(vector)


def _stage(k: Builder, readers: Sequence[Reader], sample: Value, voxel: Value, target: Pointer) -> None:
    for reader in readers:
        channels = reader.spec.channels
        for channel, lanes in k.vectors(channels):
            cell = reader.volume + voxel * channels + channel
            (cell + max(4 * channels, 512)).prefetch()
            vector = cell.load(lanes)
            (target + channel).store(reader.pending(sample, channel, lanes)(vector) if reader.pending else vector)
        target += channels


@Kernel
def _multiply(
    k: Builder,
    spec: _Spec,
    sources: Table,
    weight: Pointer,
    y: Pointer,
    voxels: Value,
    block_rows: Value,
    shares: Value,
    residual: Pointer,
    scale: Pointer,
    shift: Pointer,
    slopes: Pointer,
    alpha: Real,
    powers: Pointer,
) -> None:
    """A task takes a block of one sample's voxels and a share of the panels.

    In pairs it gives `powers` two numbers: that of its results, and that of the noise which rounding has added.
    """
    k.flush_denormals()
    space, tall = _Workspace(spec, k.isa), k.isa.tile_rows
    readers = [Reader(k, source, sources, index) for index, source in enumerate(spec.sources)]
    wide_row, weights = k.scratch() + space.weights, Matrix(weight, space.inputs)
    staged = Matrix(wide_row + space.wide_row + space.narrowed, space.pitch)
    finish, packed, staged_block = spec.epilogue.bind(scale, shift, slopes, alpha), k.variable(0), k.variable(-1)
    signal, gain, live_rows = k.variable(k.vector(0.0)), k.variable(k.vector(0.0)), k.variable(k.vector(0.0))

    def stage(sample: Value, first: Value, count: Value) -> None:
        live_rows.value = 0.0
        for row in k.range((count + tall - 1) // tall * tall):
            target = staged.at(row, 0)
            _stage(k, readers, sample, first + row.minimum(count - 1), wide_row if spec.in_pairs else target)
            if spec.in_pairs:
                target[space.depth] = step = pairs.narrow_row(k, wide_row, space.inputs, target)
                live_rows.value += (step > 0).choose(k.vector(1.0), 0.0) + step * 0.0  # NaN unless it is finite

    def multiply(panel: Matrix, column: Value, columns: int, first: Value, count: Value) -> None:
        fetched, scales = k.variable((column + space.width) * space.inputs), panel.at(space.panel // space.width - 1, 0)
        lines = (space.width * space.inputs // LINE_FLOATS * tall + count - 1) // count
        for row in k.range(0, count, tall):
            places = [(first + (row + i).minimum(count - 1)) * spec.outputs + column for i in range(tall)]
            for volume in (y, residual) if spec.epilogue.has_residual else (y,):
                for place in places:
                    for lane in range(0, columns, LINE_FLOATS):
                        (volume + place + (space.width + lane)).prefetch(level=2)
            if not space.is_resident:
                for _ in k.range(lines):
                    (weight + fetched.value).prefetch(level=2)
                    fetched.value += LINE_FLOATS
            sums = Accumulator(k, tall, columns, spec.in_pairs)
            sums.add_product(staged.after(row, 0), panel, space.depth)
            if spec.in_pairs:
                sums.scale(scales)
                signal.value += sum((each.value * each.value for each in sums.sums.values()), k.vector(0.0))
            for (i, lane), total in sums.sums.items():
                place, lanes = places[i] + lane, min(k.lanes, columns - lane)
                vector = total.value * staged.at(row + i, space.depth)[0] if spec.in_pairs else total.value
                addend = residual + place if spec.epilogue.has_residual else None
                (y + place).store(finish(vector, column + lane, lanes, addend), lanes)
        if spec.in_pairs:
            for lane in range(0, columns, k.lanes):
                gain.value += (scales + lane).load() * (scales + lane).load()

    for task in k.tasks():
        block, share = unravel(task, shares)
        sample, part = unravel(block, (voxels + block_rows - 1) // block_rows)
        first, count = sample * voxels + part * block_rows, (voxels - part * block_rows).minimum(block_rows)
        with k.when(~staged_block.value.equals(block)):
            stage(sample, first, count)
        signal.value, gain.value, staged_block.value = 0.0, 0.0, block
        for number in k.range(space.panels * share // shares, space.panels * (share + 1) // shares):
            panel = Matrix(k.scratch() + (number * space.panel if space.is_resident else 0), space.width)
            with k.when(number >= packed.value):
                _pack(k, spec, space, weights, number * space.width, panel)
            for columns in k.block_at(number * space.width, spec.outputs, space.width):
                multiply(panel, number * space.width, columns, first, count)
        packed.value = shares.equals(1).choose(space.panels if space.is_resident else 0, 0)
        if spec.in_pairs:
            powers[2 * task], powers[2 * task + 1] = signal.value.total(), (gain.value * live_rows.value).total()


@Kernel
def _judge(k: Builder, spec: None, powers: Pointer, tasks: Value, spoilt: Table) -> None:
    for _ in k.tasks():
        signal, noise = (k.variable(k.integer(0).to("double")) for _ in range(2))
        for task in k.range(tasks):
            signal.value += powers[2 * task].to("double")
            noise.value += powers[2 * task + 1].to("double")
        allowed = signal.value * _LARGEST_ERROR**2
        with k.when(~((noise.value * _ROUNDING_NOISE <= allowed) & (allowed < math.inf))):
            spoilt[0] = 1


def gains_in_pairs(geometry: Convolution) -> bool:
    return (
        bool(machine.target().isa.pair_multiplier) and min(geometry.inputs, geometry.outputs) >= _LEAST_PAIRED_CHANNELS
    )


def convolve(job: Job, weight: Buffer, spoilt: Buffer | None = None) -> None:
    """Into a dense float32 volume.

    Given a flag, it multiplies in pairs, and sets that if a value is not finite or if products cancel.
    """
    (sources, y, _, epilogue), isa = job, machine.target().isa
    spec = _Spec(tuple(map(SourceSpec.of, sources)), len(weight), EpilogueSpec.of(epilogue), spoilt is not None)
    space, voxels = _Workspace(spec, isa), math.prod(y.shape[2:])
    fitting = min(max(isa.level2_bytes // 2 // (4 * space.pitch), _MOST_ROWS // 4), _MOST_ROWS)
    blocks = ceil_div(voxels, _ROWS_IF_RESIDENT if space.is_resident else fitting)
    block_rows = round_up(ceil_div(voxels, blocks), isa.tile_rows)
    blocks = len(y) * ceil_div(voxels, block_rows)
    shares = min(ceil_div(partitions.TASKS_PER_THREAD * threads.count(), blocks), space.panels)
    powers = spoilt and buffers.empty((blocks * shares, 2))
    with draft.noting(method="direct, 16-bit" if spoilt else "direct"):
        _multiply(
            spec,
            blocks * shares,
            y.numel() * space.inputs // isa.lanes,
            space.floats(block_rows),
            sources=addresses(sources),
            weight=weight,
            y=y,
            voxels=voxels,
            block_rows=block_rows,
            shares=shares,
            residual=epilogue.residual,
            powers=powers,
            **epilogue_arguments(epilogue, spec.outputs),
        )
    if spoilt:
        _judge(None, 1, 0, powers=powers, tasks=blocks * shares, spoilt=spoilt)
