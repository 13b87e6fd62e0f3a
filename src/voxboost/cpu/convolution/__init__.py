"""Convolution and its gradients. `algorithms` explains the method, and `dense` is the main kernel."""

import math
from collections.abc import Hashable, Sequence

import torch

from voxboost.core.fusion import Epilogue, Memory, Source
from voxboost.core.geometry import Convolution, is_dense
from voxboost.cpu import layout, strided
from voxboost.cpu.convolution import (
    balance,
    blanks,
    costs,
    depthwise,
    filters,
    forward_plan,
    gradient_plan,
    planar,
    pointwise,
    sixteen_bits,
    slabs,
    stems,
)
from voxboost.cpu.convolution.finishing import IN_RANGE, SPOILT
from voxboost.jit import machine
from voxboost.plan import buffers, draft, threads
from voxboost.plan.buffers import Buffer
from voxboost.plan.cache import planned

LEAST_NARROWED_BYTES = 8 << 20  # a smaller result stays in cache, so float16 would only cost accuracy


@planned
def convolve(
    sources: Sequence[Source | slabs.Unwritten],
    weight: Memory,
    geometry: Convolution,
    epilogue: Epilogue,
    dtype: torch.dtype,
    winograd: bool,
    out: Memory = None,
    half: bool = False,
    may_narrow: bool = False,
    may_be_planar: bool = False,
    is_only_normalised: bool = False,
) -> Memory:
    """Reads the sources as if their channels were side by side.

    An unwritten source needs a geometry that `slabs.suits`.
    Several or pending sources, a residual and moments need a convolution with one group.
    Without a residual, `out` may be any part of a channels-last volume.
    With `winograd`, it uses that method where it is faster and spoils no exact zero, sign or count.
    A result that `is_only_normalised` has no zeros to keep.
    With `half`, or under autocast, it multiplies in 16 bits where that is faster.
    With `may_narrow`, a large float32 result comes in float16, and the plan stops if its values do not fit.
    With `may_be_planar`, the result comes channels-first if that costs no conversion.
    """
    sources = [_with_adjacent_channels(each) if isinstance(each, Source) else each for each in sources]
    written, first = [each for each in sources if isinstance(each, Source)], sources[0]
    weight, y = in_shape(weight, geometry), out or buffers.volume(geometry.output_shape, dtype)
    if isinstance(first, Source) and geometry.is_depthwise:
        depthwise.convolve(first.volume, weight, y, geometry, epilogue)
        return y
    is_one_volume = len(sources) == 1 and isinstance(first, Source) and is_dense(first.volume, channels_first=False)
    if may_be_planar and is_one_volume and dtype == torch.float32 and planar.suits(geometry, epilogue):
        y = buffers.volume(geometry.output_shape, dtype, channels_first=True)
        for job in slabs.jobs(sources, y, geometry, epilogue, 1):
            planar.convolve(job, weight)
        return y
    epilogue = epilogue._replace(
        residual=epilogue.residual and layout.dense_as(epilogue.residual, channels_first=False)
    )

    def flags_for_rounding() -> Buffer:
        """Those of `finishing`. SPOILT starts set if errors that follow a tile's largest value would do harm."""
        flags = strided.zeros((2,), torch.int64)
        filters.find_written_down(weight, flags[SPOILT])
        if costs.has_tiles(geometry) and not is_only_normalised:
            blanks.find_zeros(written, geometry, epilogue, flags[SPOILT])
        return flags

    is_plain = out is None and dtype == weight.dtype == torch.float32 and not slabs.are_wanted(sources, geometry)
    if is_plain and pointwise.suits(sources, geometry, epilogue):
        job = slabs.Job(written, y, geometry, epilogue)
        spoilt = flags_for_rounding()[SPOILT] if half and winograd and pointwise.gains_in_pairs(geometry) else None
        if spoilt:
            with draft.unless(spoilt):
                pointwise.convolve(job, weight, spoilt)
        with draft.when(spoilt):
            pointwise.convolve(job, weight)
        return y

    isa = machine.target().isa
    exact = costs.choose(geometry, isa, winograd=False)
    if winograd and isinstance(first, Source) and not first.is_pending and out is None and stems.suits(geometry):
        checks, small = flags_for_rounding(), stems.folded(geometry)
        with draft.unless(checks[SPOILT]):
            run = _Runner(costs.choose(small, isa, winograd, dense_only=True), stems.folded_weight(weight, geometry))
            run(slabs.Job([Source(stems.folded_input(first.volume, geometry))], y, small, epilogue), checks)
        with draft.when(checks[SPOILT]):
            _Runner(exact, weight)(slabs.Job(written, y, geometry, epilogue))
        return y

    choice = costs.choose(geometry, isa, winograd)
    if winograd and (half or dtype != weight.dtype == torch.float32):
        channels = [each.volume.shape[1] for each in written]
        choice = sixteen_bits.choose(geometry, choice, [*channels, geometry.groups * geometry.inputs - sum(channels)])
    is_large = 4 * math.prod(geometry.output_shape) >= LEAST_NARROWED_BYTES and machine.target().converts_float16
    narrows = may_narrow and winograd and is_large and dtype == torch.float32
    if narrows := narrows and not choice.is_narrow and epilogue.residual is None:
        y, epilogue = buffers.volume(geometry.output_shape, torch.float16), epilogue._replace(checks_range=True)
    rounds = narrows or choice.in_pairs or choice.on_matrix_unit or (max(choice.tiles) > 1 and not choice.is_narrow)
    flags: Memory = flags_for_rounding() if rounds else None
    fast = _Runner(choice, weight)
    for job in slabs.jobs(sources, y, geometry, epilogue, choice.tiles[0]):
        with draft.unless(flags and flags[SPOILT]):
            fast(job, flags)
        if flags:
            with draft.when(flags[SPOILT]):
                draft.stop() if narrows else _Runner(exact, weight)(job)
    if narrows:
        with draft.unless(flags[IN_RANGE]):
            draft.stop()
    return y


def in_shape(weight: Buffer, geometry: Convolution) -> Buffer:
    """Contiguous, and a volume's, though it may be an image's or a linear layer's."""
    return strided.contiguous(weight).view(*geometry.weight_shape)


@planned
def _is_written_down(weight: Memory) -> Memory:
    filters.find_written_down(strided.contiguous(weight), found := strided.flag())
    return found


def is_learned(weight: torch.Tensor) -> bool:
    return not _is_written_down(weight)


def _with_adjacent_channels(source: Source) -> Source:
    return source._replace(volume=layout.adjacent_channels(source.volume))


class Upsampled:
    """A float32 transposed convolution whose windows do not overlap, as a source that is never written whole."""

    def __init__(self, sources: Sequence[Source], weight: Buffer, bias: Buffer | None, geometry: Convolution) -> None:
        self._sources, self._bias, self._geometry = list(map(_with_adjacent_channels, sources)), bias, geometry
        self._run = _Runner(costs.choose(geometry, machine.target().isa, winograd=False), in_shape(weight, geometry))

    @staticmethod
    def suits(geometry: Convolution) -> bool:
        is_tiled = all((axis.kernel, axis.padding, axis.dilation) == (axis.stride, 0, 1) for axis in geometry.axes)
        depth = geometry.axes[0]
        return geometry.transposed and geometry.groups == 1 and is_tiled and depth.output == depth.input * depth.stride

    def __call__(self, sample: int, planes: range) -> Source:
        axis, *others = self._geometry.axes
        inputs = axis.reads(planes, transposed=True)
        part = axis._replace(input=len(inputs), output=len(inputs) * axis.stride)
        geometry = self._geometry._replace(batch=1, axes=(part, *others))
        sources = [slabs.planes_of(each, sample, inputs) for each in self._sources]
        y = buffers.volume(geometry.output_shape, torch.float32)
        self._run(slabs.Job(sources, y, geometry, Epilogue(shift=self._bias)))
        skipped = planes.start - inputs.start * axis.stride
        return Source(y[:, :, skipped : skipped + len(planes)])


class _Runner:
    """Runs the slabs of one convolution, whose weights it prepares only once."""

    def __init__(self, choice: costs.Choice, weight: Buffer) -> None:
        self._choice, self._weight = choice, weight
        self._prepared: dict[Hashable, Buffer] = {}
        self._balance: balance.Balance | None = None

    def __call__(self, job: slabs.Job, flags: Buffer | None = None) -> None:
        sources, weight = job.sources, self._weight
        if self._choice.in_pairs:
            self._balance = self._balance or balance.Balance(weight, job.geometry)
            sources, weight = list(self._balance.sources(sources)), self._balance.weight
        strides = *(source.volume.strides for source in sources), job.y.strides
        channels = tuple(source.volume.shape[1] for source in sources)
        target = threads.count(), machine.target().isa
        launches = forward_plan.forward(job.geometry, self._choice, channels, strides, weight.dtype, *target)
        if launches.weight_form not in self._prepared:
            self._prepared[launches.weight_form] = launches.prepared(weight)
        launches(sources, self._prepared[launches.weight_form], job.y, job.epilogue, flags)


@planned
def weight_gradient(
    sources: Sequence[Source], gradient: Memory, geometry: Convolution, dtype: torch.dtype, winograd: bool
) -> Memory:
    """Several or pending sources need a convolution with one group that is not transposed.

    `winograd` is only for a layer that `is_learned`.
    """
    if geometry.transposed:
        sources, gradient, geometry = [Source(gradient)], sources[0].volume, geometry.adjoint()
    sources, gradient = list(map(_with_adjacent_channels, sources)), layout.adjacent_channels(gradient)
    result, spoilt = buffers.empty(geometry.weight_shape, dtype), strided.flag()

    def launches(own: Convolution, sources: Sequence[Source], winograd: bool) -> gradient_plan.WeightGradient:
        strides = *(source.volume.strides for source in sources), gradient.strides
        return gradient_plan.weight_gradient(own, strides, dtype, winograd, threads.count())

    if geometry.is_depthwise:
        depthwise.weight_gradient(sources[0].volume, gradient, geometry, result, spoilt)
    elif winograd and not sources[0].is_pending and stems.suits(geometry):
        small, folded = stems.folded(geometry), [Source(stems.folded_input(sources[0].volume, geometry))]
        launches(small, folded, True)(folded, gradient, weight := buffers.empty(small.weight_shape, dtype), spoilt)
        stems.unfold_weight(weight, geometry, result)
    else:
        (chosen := launches(geometry, sources, winograd))(sources, gradient, result, spoilt)
        if chosen.blocking.is_direct:
            return result
    with draft.when(spoilt):  # Winograd's method has spread a NaN or an infinity
        launches(geometry, sources, False)(sources, gradient, result, spoilt)
    return result
