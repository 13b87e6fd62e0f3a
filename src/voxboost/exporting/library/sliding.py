"""The functions that label a whole volume. They place and blend windows as `windows/` does."""

import functools
import operator
from collections.abc import Sequence

from voxboost.exporting.library import window_kernels as kernels
from voxboost.exporting.library.c_functions import C_INT, WORD, Function, Module
from voxboost.exporting.library.contents import Contents, Tables, Variant
from voxboost.exporting.library.contexts import Context, Status, are_unusable, data_at
from voxboost.jit.machine import CACHE_LINE
from voxboost.jit.values import Index, Pointer, Value

_LONGEST_AXIS, _MOST_VOXELS = 1 << 30, 2.0**40  # so that no size in bytes overflows


def define(module: Module, contents: Contents, tables: Tables) -> None:
    with module.function(f"{contents.name}_workspace_bytes", WORD, WORD, WORD, WORD) as f:
        f.give_if(_is_unfit(f.parameters), 0)
        f.give(_Sweep(f, contents, tables, f.parameters).workspace_bytes)
    with module.function(f"{contents.name}_segment", C_INT, *[WORD] * 8) as f:
        address, volume, *size, workspace, workspace_bytes, labels = f.parameters
        f.give_if(address.equals(0) | _is_unfit(size), Status.INVALID_ARGUMENT)
        sweep, voxels = _Sweep(f, contents, tables, size), _product(size)
        buffers = (volume, 4 * contents.input_shape[1] * voxels, 4), (labels, 2 * voxels, 2)
        is_short = (workspace_bytes >= 0) & (workspace_bytes < sweep.workspace_bytes)  # it is unsigned
        f.give_if(is_short | are_unusable(f, *buffers, (workspace, sweep.workspace_bytes, 1)), Status.INVALID_ARGUMENT)
        context = Context(f, address)
        context.take()
        sweep.run(context, volume, workspace, labels)
        context.release()
        f.give(Status.OK)


def _product(numbers: Sequence[Value]) -> Value:
    return functools.reduce(operator.mul, numbers)


def _is_unfit(size: Sequence[Value]) -> Value:
    is_huge = _product([length.to("double") for length in size]) > _MOST_VOXELS
    return functools.reduce(operator.or_, ((length < 1) | (length > _LONGEST_AXIS) for length in size), is_huge)


def _rounded(number: Value) -> Value:
    """Halves go to the even neighbour, as in Python. Comparisons cannot be fused with the product that they follow."""
    below = number.to(WORD)
    middle = below.to("double") + 0.5
    return below + (number > middle).choose(1, number.equals(middle).choose(below & 1, 0))


class _Axis:
    """The windows along one axis, by the rule of `Tiling.even`."""

    def __init__(self, length: Value, side: int, overlap: float, takes_slices: bool) -> None:
        self.length, self.side, self._takes_slices = length, side, takes_slices
        steps = (length - side).maximum(0).to("double") / (side * (1 - overlap))
        self._gaps = steps.to(WORD) + (steps.to(WORD).to("double") < steps).choose(1, 0)
        self.count = (length + side - 1) // side if takes_slices else self._gaps + 1

    def start(self, number: Value) -> Value:
        if self._takes_slices:
            return number * self.side
        spread = (self.length - self.side).to("double") / self._gaps.maximum(1).to("double") * number.to("double")
        return (self._gaps > 0).choose(_rounded(spread), -((self.side - self.length).maximum(0) // 2))


class _Sweep:
    """Moves along the axis that is longest in patches, which keeps the least of the volume open."""

    def __init__(self, f: Function, contents: Contents, tables: Tables, size: Sequence[Value]) -> None:
        assert contents.window
        self._f, self._contents, self._tables = f, contents, tables
        self._x, self._y = contents.patch(contents.input_shape[1]), contents.blended
        self._axes = [
            _Axis(length, side, contents.window.overlap, self._x.is_of_slices and axis == 0)
            for axis, (length, side) in enumerate(zip(size, self._x.size, strict=True))
        ]
        first, second, third = (each.length.to("double") / each.side for each in self._axes)
        self._along = (third > first.maximum(second)).choose(2, (second > first).choose(1, 0))
        self._slab_size = self._replaced(size, self._of_sweep([each.length.minimum(each.side) for each in self._axes]))
        self._channel_values, self._channels = _product(self._slab_size), contents.labelling.features + 1
        self._patch_bytes = [4 * each.values + -4 * each.values % CACHE_LINE for each in (self._x, self._y)]
        self.workspace_bytes = 4 * self._channels * self._channel_values + sum(self._patch_bytes) + CACHE_LINE

    def _of_sweep(self, values: Sequence[Value]) -> Value:
        """Of one value for each axis, that for the axis of the sweep."""
        return self._along.equals(0).choose(values[0], self._along.equals(1).choose(values[1], values[2]))

    def _replaced(self, values: Sequence[Index], own: Value) -> list[Value]:
        """With another value for the axis of the sweep."""
        return [self._along.equals(axis).choose(own, value) for axis, value in enumerate(values)]

    def run(self, context: Context, volume: Value, workspace: Value, labels: Value) -> None:
        f, axes = self._f, self._axes
        self._context, self._place, self._is_bad = context, f.local_words(kernels.PLACE_WORDS), f.local_words(1)
        self._input = (workspace + CACHE_LINE - 1) & -CACHE_LINE
        self._output, self._slab = self._input + self._patch_bytes[0], self._input + sum(self._patch_bytes)
        self._is_bad[0], rows = 0, self._of_sweep([each.count for each in axes])
        self._note(self._place + kernels.SIZE, [each.length for each in axes])
        self._note(self._place + kernels.SLAB_SIZE, self._slab_size)
        self._advance(self._of_sweep(self._slab_size))
        for row in f.range(rows):
            first_plane = self._of_sweep([each.start(row) for each in axes]).maximum(0)
            self._note(self._place + kernels.SLAB_CORNER, self._replaced([0] * 3, first_plane))
            firsts, stops = self._replaced([0] * 3, row), self._replaced([each.count for each in axes], row + 1)
            for depth in f.range(firsts[0], stops[0]):
                for height in f.range(firsts[1], stops[1]):
                    for width in f.range(firsts[2], stops[2]):
                        corner = list(map(_Axis.start, axes, (depth, height, width)))
                        self._note(self._place + kernels.CORNER, corner)
                        self._add_window(volume)
            ends = [(row + 1 < rows).choose(each.start(row + 1), each.length) for each in axes]
            self._finish(self._of_sweep(ends) - first_plane, labels)

    @staticmethod
    def _note(words: Pointer, values: Sequence[Value]) -> None:
        for axis, value in enumerate(values):
            words[axis] = value

    def _stop_if_bad(self) -> None:
        with self._f.when(self._is_bad[0] > 0):
            self._context.release()
            self._f.give(Status.NOT_FINITE)

    def _add_window(self, volume: Value) -> None:
        f, context, tables, planes = self._f, self._context, self._tables, self._x.size[0]
        for reflection in f.range(tables.flip_count):
            shared: dict[str, Index | Pointer] = {
                "place": self._place,
                "flips": f.words(data_at(f, tables.flips))[reflection],
            }
            tasks = self._x.channels * planes
            context.launch(
                Variant.GATHER, kernels.gather, tasks, volume=volume, x=self._input, is_bad=self._is_bad, **shared
            )
            self._stop_if_bad()
            for member in f.range(len(self._contents.members)):
                context.evaluate(member, True, self._input, self._output)
                context.launch(
                    *(Variant.BLEND, kernels.blend, (self._y.channels + 1) * planes),
                    y=self._output,
                    sums=self._slab + 4 * self._channel_values * member * self._contents.head_features,
                    weights=self._slab + 4 * self._channel_values * (self._channels - 1),
                    bells=data_at(f, tables.bells),
                    **shared,
                )

    def _finish(self, planes: Value, labels: Value) -> None:
        """Labels the slab's first planes, to which no later window adds."""
        f, done = self._f, self._f.local_words(3)
        self._note(done, self._replaced(self._slab_size, planes))
        self._context.launch(
            *(Variant.LABEL, kernels.label, done[0] * done[1]),
            slab=self._slab,
            head=data_at(f, self._tables.head),
            numbers=data_at(f, self._tables.numbers),
            labels=labels,
            place=self._place,
            done=done,
            is_bad=self._is_bad,
        )
        self._stop_if_bad()
        self._advance(planes)

    def _advance(self, planes: Value) -> None:
        depth, height, width = self._slab_size
        blocks = self._of_sweep([self._f.integer(1), depth, depth * height])
        plane = self._of_sweep([height * width, width, self._f.integer(1)])
        sizes = {"blocks": blocks, "length": plane * self._of_sweep(self._slab_size), "dropped": plane * planes}
        self._context.launch(Variant.ADVANCE, kernels.advance, self._channels, slab=self._slab, **sizes)
