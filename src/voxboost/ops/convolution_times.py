"""Estimates whether stock or our kernel finishes a convolution first. `handover` explains why we ask.

Rates are nanoseconds, from a least-squares fit to the logarithms of 440 random layers' times in `voxboost bench
sweep`. Nine estimates in ten are within a factor of two, so a kernel has to promise a clear win.
"""

import math
from typing import NamedTuple

import torch

from voxboost.core.arithmetic import round_up
from voxboost.core.geometry import Axis, Convolution
from voxboost.cpu.convolution import costs, depthwise, stems
from voxboost.jit import machine
from voxboost.ops import handover
from voxboost.ops.operator import How


class _Rates(NamedTuple):
    call: float
    weight: float
    element: float  # of the input and the output
    converted: float  # more, for an element that is channels-first
    step: float  # a product for stock, and a modelled cycle for us
    gathered: float = 0.0  # an element under a tap


# For a forward pass, and for both passes.
_STOCK = {
    "unfolding": (_Rates(47e3, 0.85, 0.59, 0, 0.021, 1.7), _Rates(220e3, 3.3, 1.8, 0, 0.071, 5.9)),
    "direct": (_Rates(140e3, 2.1, 0.14, 0.9, 0.019, 0.12), _Rates(640e3, 14, 2.8, 3.6, 0.059, 1.3)),
    "transposed": (_Rates(200e3, 1.3, 0.63, 5.4, 0.022, 0.068), _Rates(710e3, 15, 4.1, 5.8, 0.041, 1.1)),
    "depthwise": (_Rates(130e3, 0.96, 0.023, 1.5, 0.047, 0.078), _Rates(690e3, 200, 9.3, 0, 0, 2.0)),
}
_OURS = {
    "dense": (_Rates(200e3, 0.23, 0.14, 0.91, 0.32), _Rates(1200e3, 2.5, 1.2, 3.1, 1.0)),
    "narrow": (_Rates(200e3, 0.23, 0.14, 0.91, 0.19), _Rates(1200e3, 2.5, 1.2, 3.1, 0.6)),
    "depthwise": (_Rates(210e3, 16, 0.49, 0.78, 0.2), _Rates(1400e3, 36, 2.2, 2.8, 0.72)),
}
_DEPTHWISE_UPSAMPLING = 0.9  # more for each gathered element, at least: oneDNN has no tuned channels-last kernel
_STREAMED_ELEMENTS = 1 << 22  # from here on, the passes over memory that fusion saves outweigh any estimate
_FITTED_LANES = 8
_CLEAR_WIN = 1.5, 1.8
_BENEFIT_OF_THE_DOUBT = 0.6
_SMALL_VOLUME_DOUBT = 1.8
_ELEMENTS_FOR_A_LIGHT_LAYER = 25_000  # in a model's first layer on a kernel, from which its passes repay watching
_LEAST_PATCH = 8
_MOST_UNFOLDED = 20480  # of batch × channels × depth × height, before stock turns to oneDNN


def stock_is_faster(geometry: Convolution, how: How, trains: bool, channels_first: bool, is_held: bool) -> bool:
    """A result that `leaves` our operators must take the input's layout. Any other is best channels-last."""
    winograd, leaves = how.winograd, how.leaves
    if geometry.is_pointwise and channels_first and handover.stock_multiplies_faster():
        return True  # for channels-last input, stock would convert the volume there and back
    isa, groups, axes = machine.host().isa, geometry.groups, geometry.axes
    voxels = [geometry.batch * math.prod(sizes) for sizes in zip(*(axis[:2] for axis in axes), strict=True)]
    read, written = voxels[0] * groups * geometry.inputs, voxels[1] * groups * geometry.outputs
    if not (trains or is_held) and _embeds_patches(geometry):
        return True
    if read + written < how.light_layers * _ELEMENTS_FOR_A_LIGHT_LAYER:
        return True
    is_in_model = not (leaves or channels_first) and (groups == 1 or (geometry.is_depthwise and groups >= isa.lanes))
    if is_in_model and read + written >= _STREAMED_ELEMENTS and costs.is_ordinary(geometry):
        return False
    if is_in_model and is_held and max(axis.kernel for axis in axes) <= 3:  # stock would cut the plan in two
        return False
    converted_input = read * (channels_first and read > voxels[0])
    converted_output = written * (channels_first and written > voxels[1])

    def variable_time(rates: _Rates, converted: int, steps: float, gathered: float = 0) -> float:
        counts = math.prod(geometry.weight_shape), read + written, converted, steps, gathered
        return sum(rate * count for rate, count in zip(rates[1:], counts, strict=True)) / handover.thread_gain()

    method = _stock_method(geometry)
    stock, unfolds = _STOCK[method][trains], method == "unfolding"
    taps = math.prod(axis.kernel if unfolds else _taps_inside(axis, geometry.transposed) for axis in axes)
    windows = voxels[not geometry.transposed] * taps
    if method == "depthwise":
        products = round_up(groups, isa.lanes)
    else:
        products = groups * geometry.inputs * round_up(geometry.outputs, 1 if unfolds else isa.lanes)
    gathered = windows * groups * (geometry.outputs if geometry.transposed else geometry.inputs)
    narrowing = _FITTED_LANES / isa.lanes
    counts = windows * products * narrowing, gathered * (narrowing if method == "depthwise" else 1)
    stock_time = stock.call + variable_time(stock, converted_input + converted_output, *counts)
    if method == "depthwise" and geometry.transposed and not channels_first:
        stock_time += gathered * _DEPTHWISE_UPSAMPLING / handover.thread_gain()

    if geometry.is_depthwise:
        ours, cycles = _OURS["depthwise"][trains], float(depthwise.cycles(geometry, isa))
    else:
        computed = stems.folded(geometry) if winograd and stems.suits(geometry) else geometry
        choice = costs.choose(computed, isa, winograd)
        ours = _OURS["narrow" if choice.is_narrow else "dense"][trains]
        cycles = groups * costs.cycles(computed, choice, isa)
    if (unfolds or channels_first) and not (leaves and channels_first):
        stock_time += (
            written * ours.converted / handover.thread_gain()
        )  # its result is channels-first, and the next layer's is not
    our_time = variable_time(ours, converted_input + converted_output * leaves, cycles)
    return stock_time < ours.call * _CLEAR_WIN[trains] + our_time * _caution(geometry, trains, channels_first, leaves)


def _embeds_patches(geometry: Convolution) -> bool:
    """As a transformer's first layer does. It is one matrix product, and what follows wants stock's layout."""
    tiles_input = all(axis.kernel == axis.stride for axis in geometry.axes) and not geometry.transposed
    return tiles_input and max(axis.kernel for axis in geometry.axes) >= _LEAST_PATCH


def _caution(geometry: Convolution, trains: bool, channels_first: bool, leaves: bool) -> float:
    """The fit is pessimistic about full vectors on whole tiles, and knows nothing of what fusion saves in a model.

    It is least sure of small and thin volumes, unless the layer is like the deep ones of a U-Net.
    """
    lanes = machine.host().isa.lanes
    if geometry.is_depthwise and geometry.groups >= 2 * lanes and not (channels_first or leaves):
        return _BENEFIT_OF_THE_DOUBT
    if costs.is_ordinary(geometry):
        fills_vectors = geometry.outputs >= lanes and not channels_first
        return _BENEFIT_OF_THE_DOUBT if fills_vectors or not leaves else _CLEAR_WIN[trains]
    is_wide = min(geometry.inputs, geometry.outputs) >= 2 * lanes and not channels_first
    if is_wide and all(axis.kernel <= 3 for axis in geometry.axes):
        return _CLEAR_WIN[trains] if leaves else _BENEFIT_OF_THE_DOUBT
    return _CLEAR_WIN[trains] * (_SMALL_VOLUME_DOUBT if leaves else 1)


def _stock_method(geometry: Convolution) -> str:
    depth, height, width = geometry.axes
    is_image = height.input == height.kernel == 1  # whose last two axes count
    rows = depth.input * (width if is_image else height).input
    is_large = geometry.batch > 1 or geometry.inputs * rows > _MOST_UNFOLDED
    height = depth if is_image else height
    uses_onednn = is_large or geometry.groups > 1 or min(height.kernel, width.kernel) > 3
    if not (uses_onednn and torch.backends.mkldnn.is_available()):
        return "unfolding"
    return "depthwise" if geometry.is_depthwise else "transposed" if geometry.transposed else "direct"


def _taps_inside(axis: Axis, transposed: bool) -> float:
    """In an average window, since oneDNN skips the padding."""
    if not axis.padding:
        return axis.kernel
    size = axis.output if transposed else axis.input
    return sum(max(1 - abs(tap * axis.dilation - axis.padding) / size, 0) for tap in range(axis.kernel))
