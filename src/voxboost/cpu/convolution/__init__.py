"""Convolution and its gradients. `algorithms` explains the method, and `dense` is the main kernel."""

import math
from collections.abc import Hashable, Sequence

import torch

from voxboost.core.fusion import Epilogue, Source
from voxboost.core.geometry import Convolution, is_dense
from voxboost.cpu import layout
from voxboost.cpu.convolution import (
    blanks,
    costs,
    depthwise,
    filters,
    forward_plan,
    pairs,
    planar,
    pointwise,
    slabs,
    stems,
)
from voxboost.cpu.convolution.algorithms import algorithm
from voxboost.cpu.convolution.gradient_plan import WeightGradient
from voxboost.jit import machine, threads

LEAST_NARROWED_BYTES = 8 << 20  # a smaller result stays in cache, so float16 would only cost accuracy
_LEAST_PAIRED_INPUTS = 16  # with fewer, or one vector of outputs, rounding costs more than multiplying saves
_LONGEST_PAIRED_TILE = 4  # six would double the error


def convolve(
    sources: Sequence[Source | slabs.Unwritten],
    weight: torch.Tensor,
    geometry: Convolution,
    epilogue: Epilogue,
    dtype: torch.dtype,
    winograd: bool,
    spent: bool = False,
    out: torch.Tensor | None = None,
    half: bool = False,
    may_narrow: bool = False,
    may_be_planar: bool = False,
    is_only_normalised: bool = False,
) -> torch.Tensor:
    """Reads the sources as if their channels were side by side. If they are `spent`, it may destroy them.

    An unwritten source needs the others to be spent, and a geometry that `slabs.suits`.
    Several or pending sources, a residual and moments need a convolution with one group.
    Without a residual, `out` may be any part of a channels-last volume.
    With `winograd`, it uses that method where it is faster and spoils no exact zero, sign or count.
    A result that `is_only_normalised` has no zeros to keep.
    With `half`, or under autocast, it multiplies in 16 bits where that is faster.
    With `may_narrow`, a large float32 result comes in float16 if its values fit.
    With `may_be_planar`, the result comes channels-first if that costs no conversion.
    """
    sources = [_with_adjacent_channels(each) if isinstance(each, Source) else each for each in sources]
    weight, first = weight.contiguous(), sources[0]
    if isinstance(first, Source) and geometry.is_depthwise:
        y = layout.empty(geometry.output_shape, dtype) if out is None else out
        depthwise.convolve(first.volume, weight, y, geometry, epilogue)
        return y
    is_one_volume = len(sources) == 1 and isinstance(first, Source) and is_dense(first.volume, channels_first=False)
    if may_be_planar and is_one_volume and dtype == torch.float32 and planar.suits(geometry, epilogue):
        y = layout.empty(geometry.output_shape, dtype, channels_first=True)
        whole = slabs.Whole(sources, y, geometry, epilogue)
        for cut in slabs.consuming(whole, 1) if spent else [slabs.uncut]:
            planar.convolve(cut(whole), weight)
        return y
    if epilogue.residual is not None:
        epilogue = epilogue._replace(residual=layout.dense_as(epilogue.residual, channels_first=False))
    if winograd and (half or costs.has_tiles(geometry)):
        winograd = _may_round(sources, weight, geometry, None if is_only_normalised else epilogue)
    is_plain = out is None and dtype == weight.dtype == torch.float32 and not (spent and slabs.suits(geometry))
    if is_plain and pointwise.suits(sources, geometry, epilogue):
        job = slabs.uncut(slabs.Whole(sources, layout.empty(geometry.output_shape, dtype), geometry, epilogue))
        pointwise.convolve(job.sources, weight, job.y, epilogue, half and winograd)
        return job.y
    isa = machine.host().isa
    if winograd and isinstance(first, Source) and not first.is_pending and out is None and stems.suits(geometry):
        y, small = layout.empty(geometry.output_shape, dtype), stems.folded(geometry)
        choice = costs.choose(small, isa, winograd, dense_only=True)
        run = _Runner(choice, stems.folded_weight(weight, geometry))
        if run(slabs.Job([Source(stems.folded_input(first.volume, geometry))], y, small, epilogue)):
            return y
    choice = costs.choose(geometry, isa, winograd)
    is_autocast = dtype != weight.dtype == torch.float32
    if (half or is_autocast) and winograd:
        choice = _in_pairs_if_faster(geometry, choice)
    is_large = 4 * math.prod(geometry.output_shape) >= LEAST_NARROWED_BYTES and machine.host().converts_float16
    may_narrow = may_narrow and winograd and is_large and dtype == torch.float32
    if may_narrow and not choice.is_narrow and epilogue.residual is None:
        out, epilogue = layout.empty(geometry.output_shape, torch.float16), epilogue._replace(checks_range=True)
    whole = slabs.Whole(sources, layout.empty(geometry.output_shape, dtype) if out is None else out, geometry, epilogue)
    fast = _Runner(choice, weight)
    for cut in slabs.consuming(whole, choice.tiles[0]) if spent else [slabs.uncut]:
        if fast(cut(whole)):
            continue
        if whole.epilogue.checks_range:  # from here on in float32, with the slabs that are done
            y = layout.empty(geometry.output_shape, dtype).copy_(whole.y)
            whole = whole._replace(y=y, epilogue=epilogue._replace(checks_range=False))
            if fast(cut(whole)):
                continue
        _Runner(costs.choose(geometry, isa, winograd=False), weight)(cut(whole))
        fast = _Runner(choice, weight)  # its prepared weights were in the same scratch
    return whole.y


def is_learned(weight: torch.Tensor) -> bool:
    return not filters.are_written_down(weight.contiguous())


def _may_round(
    sources: Sequence[Source | slabs.Unwritten], weight: torch.Tensor, geometry: Convolution, epilogue: Epilogue | None
) -> bool:
    """Whether errors that follow a tile's largest value are harmless. Without an epilogue, zeros do not matter."""
    if not is_learned(weight):
        return False
    written = [each for each in sources if isinstance(each, Source)]
    return epilogue is None or not (costs.has_tiles(geometry) and blanks.may_give_zeros(written, geometry, epilogue))


def _with_adjacent_channels(source: Source) -> Source:
    return source._replace(volume=layout.adjacent_channels(source.volume))


class Upsampled:
    """A float32 transposed convolution whose windows do not overlap, as a source that is never written whole."""

    def __init__(
        self, sources: Sequence[Source], weight: torch.Tensor, bias: torch.Tensor | None, geometry: Convolution
    ) -> None:
        self._sources, self._bias, self._geometry = list(map(_with_adjacent_channels, sources)), bias, geometry
        choice = costs.choose(geometry, machine.host().isa, winograd=False)
        self._run, self._slab = _Runner(choice, weight.contiguous(), "upsampling weights"), torch.empty(0)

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
        if self._slab.numel() < math.prod(geometry.output_shape):
            self._slab = layout.empty(geometry.output_shape, torch.float32)
        sources, y = [slabs.planes_of(each, sample, inputs) for each in self._sources], self._slab[:, :, : part.output]
        self._run(slabs.Job(sources, y, geometry, Epilogue(shift=self._bias)))  # which is direct, and so stands
        skipped = planes.start - inputs.start * axis.stride
        return Source(y[:, :, skipped : skipped + len(planes)])


def _in_pairs_if_faster(geometry: Convolution, choice: costs.Choice) -> costs.Choice:
    isa = machine.host().isa
    is_wide = geometry.inputs >= _LEAST_PAIRED_INPUTS and geometry.outputs > isa.lanes
    has_tiles = any(algorithm(scheme).outputs > 1 for scheme in choice.schemes(geometry))
    if not (isa.pair_multiplier and is_wide and has_tiles and geometry.groups == 1 and not choice.is_narrow):
        return choice
    paired = choice._replace(tiles=tuple(min(tile, _LONGEST_PAIRED_TILE) for tile in choice.tiles), in_pairs=True)
    # A stride multiplies the points, and so the weights to narrow, but not the tiles that repay that.
    is_strided = any(axis.stride > 1 for axis in geometry.axes)
    return paired if forward_plan.is_packed(geometry, choice if is_strided else paired) else choice


class _Runner:
    """Runs the slabs of one convolution, whose weights it prepares only once."""

    def __init__(self, choice: costs.Choice, weight: torch.Tensor, scratch: str = "weights") -> None:
        """Runners that take turns need different `scratch`."""
        self._choice, self._weight, self._scratch = choice, weight, scratch
        self._form: Hashable = None
        self._balance: pairs.Balance | None = None

    def __call__(self, job: slabs.Job) -> bool:
        sources, weight = job.sources, self._weight
        if self._choice.in_pairs:
            self._balance = self._balance or pairs.Balance(weight, job.geometry.transposed)
            sources, weight = self._balance.sources(sources), self._balance.weight
        strides = *(source.volume.stride() for source in sources), job.y.stride()
        plan = forward_plan.forward(job.geometry, self._choice, strides, weight.dtype, threads.count())
        if plan.weight_form != self._form:
            self._form, self._prepared = plan.weight_form, plan.prepared(weight, self._scratch)
        return plan(sources, self._prepared, job.y, job.epilogue)


def weight_gradient(
    sources: Sequence[Source], gradient: torch.Tensor, geometry: Convolution, dtype: torch.dtype, winograd: bool
) -> torch.Tensor:
    """Several or pending sources need a convolution with one group that is not transposed.

    `winograd` is only for a layer that `is_learned`.
    """
    if geometry.transposed:
        sources, gradient, geometry = [Source(gradient)], sources[0].volume, geometry.adjoint()
    sources = list(map(_with_adjacent_channels, sources))
    gradient = layout.adjacent_channels(gradient)
    strides = *(source.volume.stride() for source in sources), gradient.stride()
    if geometry.is_depthwise:
        result = depthwise.weight_gradient(sources[0].volume, gradient, geometry, dtype)
    elif winograd and not sources[0].is_pending and stems.suits(geometry):
        x = stems.folded_input(sources[0].volume, geometry)
        plan = WeightGradient(stems.folded(geometry), (x.stride(), gradient.stride()), dtype, True, threads.count())
        result = None if (small := plan([Source(x)], gradient)) is None else stems.unfolded_weight(small, geometry)
    else:
        result = WeightGradient(geometry, strides, dtype, winograd, threads.count())(sources, gradient)
    if result is None:
        result = WeightGradient(geometry, strides, dtype, False, threads.count())(sources, gradient)
    assert result is not None  # a direct plan always answers
    return result
