"""Multiplies a plane on a matrix unit, directly along the height and the width.

There a product costs less than moving a transformed value, so only the depth takes Winograd's method.

The unit multiplies pairs of bfloat16 and adds each pair. One such pair for each factor gives about 13 bits. Let x be
h + l, where h is x in bfloat16. The pair for x is (h, h + 32 l), and likewise for a weight, whose parts are scaled by
31/32 and 1/32. Their product is hh′ + hl′ + lh′ + 32 ll′, and the second parts' rounding is divided by 32.
"""

import math

from voxboost.core.arithmetic import ceil_div, round_up
from voxboost.cpu.convolution import boxes, direct
from voxboost.cpu.convolution.blocking import Blocking
from voxboost.cpu.convolution.patches import Box
from voxboost.cpu.convolution.planes import Planes
from voxboost.cpu.microkernel import LINE_FLOATS
from voxboost.jit.builder import Scratch
from voxboost.jit.machine import InstructionSet
from voxboost.jit.matrix_unit import ROWS, MatrixUnit
from voxboost.jit.values import Index, Pointer, Value

_GAIN = 32.0  # balances the error of 32 ll′ with that of rounding
_HIGH_BITS, _HALF_A_STEP = -1 << 16, 1 << 15
_PREFETCHED_LINES = 4  # at each step, of the weights that come next. A box's segments share them out.
_LEFT, _RIGHT = 4, 6  # the first of two registers for each factor. Those before them hold two by two sums.


def _in_bfloat16(x: Value) -> Value:
    """Rounding alone would carry a NaN with a full fraction, such as CUDA's, over into zero."""
    rounded = ((x.reinterpret("i32") + _HALF_A_STEP) & _HIGH_BITS).reinterpret("float")
    return x.either_nan(x).choose(math.nan, rounded)


def _pair(first: Value, second: Value) -> Value:
    return (first.reinterpret("i32") | ((second.reinterpret("i32") + _HALF_A_STEP) >> 16)).reinterpret("float")


def encoded_value(x: Value) -> Value:
    high = _in_bfloat16(x)
    return _pair(high, (x - high) * _GAIN + high)


def encoded_weight(weight: Value) -> Value:
    first = _in_bfloat16(weight * (1 - 1 / _GAIN))
    return _pair(first, weight - first)


class TileProducts:
    """A *segment* is 16 neighbouring outputs. Two of them by two vectors of channels are summed at a time."""

    encoding = staticmethod(encoded_value)
    is_in_place = False
    width_unit = ROWS
    remark = ", 16-bit, matrix unit"

    def __init__(self, blocking: Blocking, isa: InstructionSet) -> None:
        self._blocking, self._block = blocking, blocking.block(isa)

    def sizes(self, layout: boxes.Layout) -> dict[str, Index]:
        return {"read places": layout.places + LINE_FLOATS, "written places": layout.places + LINE_FLOATS}

    def __call__(
        self, inputs: Planes, outputs: Planes, box: Box, weights: Pointer, layout: boxes.Layout, scratch: Scratch
    ) -> None:
        k, blocking, block = inputs.k, self._blocking, self._block
        (depth, height, width), (_, along_height, along_width) = blocking.methods, blocking.schemes
        places = [scratch[name].cast("int64") for name in ("read places", "written places")]
        segments, unit = _list_segments(inputs, outputs, box, places), MatrixUnit(k)
        read_step, written_step = (side.patches.width.step * side.pitch for side in (inputs, outputs))

        def multiply(d: Value, output: Value, vectors: int, segment: Value, h: Value, w: Value) -> None:
            sums = [(i, j) for i in range(2) for j in range(vectors)]
            for i, j in sums:
                unit.clear(2 * i + j)
            starts = [inputs.points.at(d, places[0][segment + i]) for i in range(2)]
            for _, tap_h, row in direct.matches(k, along_height, direct.OUTPUT, h):
                for input, channels in k.blocks(blocking.inputs, blocking.input_block):
                    number = blocking.block_number(k.integer(0), input, output) * blocking.points
                    panel = block.offset(0, output % blocking.output_block)
                    is_last = output + 2 * ROWS >= blocking.outputs
                    following = is_last.choose(
                        height.points * width.points * block.size - panel, block.inputs * block.panel
                    )
                    following += segment // 2 * _PREFETCHED_LINES % (2 * ROWS) * LINE_FLOATS
                    for channel in k.range(0, channels, ROWS):
                        for _, tap_w, voxel in direct.matches(k, along_width, direct.OUTPUT, w):
                            point = number + (d * height.points + tap_h) * width.points + tap_w
                            right = weights + point * block.size + panel + channel * block.panel
                            for line in range(_PREFETCHED_LINES):
                                (right + following + line * LINE_FLOATS).prefetch(level=2)
                            left = row * inputs.row + voxel * inputs.pitch + input + channel
                            for i, j in sums:
                                if j == 0:
                                    unit.load(_LEFT + i, starts[i] + left, read_step)
                                if i == 0:
                                    unit.load(_RIGHT + j, right + j * ROWS, block.panel, is_streamed=True)
                                unit.add_product(2 * i + j, _LEFT + i, _RIGHT + j)
            for i, j in sums:
                place = places[1][segment + i] + h * outputs.row + w * outputs.pitch + output + j * ROWS
                unit.store(2 * i + j, outputs.points.at(d, place), written_step)

        for d in k.range(depth.points):
            for output, channels in k.blocks(round_up(blocking.outputs, ROWS), 2 * ROWS):
                for segment in k.range(0, segments, 2):
                    for h in k.range(height.outputs):
                        for w in k.range(width.outputs):
                            multiply(d, output, ceil_div(channels, ROWS), segment, h, w)
        unit.release()


def _list_segments(inputs: Planes, outputs: Planes, box: Box, places: list[Pointer]) -> Value:
    """Notes where each starts on both sides, and gives their count. The last is noted twice, to make whole pairs."""
    k, count = inputs.k, inputs.k.variable(0)
    for i, patch in inputs.patches.of(box):
        for h in k.range(patch.height.tiles):
            for w in k.range(0, patch.width.tiles, ROWS):
                for side, own in zip((inputs, outputs), places, strict=True):
                    place = side.place(i, h * side.patches.height.step, w * side.patches.width.step)
                    own[count.value] = own[count.value + 1] = place
                count.value += 1
    return count.value
