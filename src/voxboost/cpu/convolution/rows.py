"""Takes one plane of a box along the height, to a *row* for each point there and each run of tiles, and back."""

from collections.abc import Iterator

from voxboost.cpu.convolution import linear_maps
from voxboost.cpu.convolution.algorithms import Rows
from voxboost.cpu.convolution.patches import Box
from voxboost.cpu.convolution.planes import Planes
from voxboost.cpu.microkernel import LINE_FLOATS, Matrix, staggered
from voxboost.jit.builder import Builder
from voxboost.jit.values import Index, Pointer, Value


def transform(k: Builder, rows: Rows, source: Matrix, target: Matrix, length: Index) -> None:
    """target = rows @ source, over `length` columns. A length that is only known at run time is rounded up."""
    lanes = min(length, k.lanes) if isinstance(length, int) else k.lanes
    for column in k.range(0, length, k.lanes):
        values = [source.at(i, column).load(lanes) for i in range(len(rows[0]))]
        for i, value in enumerate(linear_maps.apply(k, rows, values)):
            target.at(i, column).store(value, lanes)


class TileRows:
    """One side of a box. Without a transform along the height, as in an image, a plane is its own row."""

    def __init__(self, planes: Planes, box: Box, along_height: Rows | None, points: Matrix, places: Pointer) -> None:
        """Lists the box's tiles in `places`."""
        self._planes, self._box, self._along_height, self._points = planes, box, along_height or (), points
        self._is_flat, self._places = along_height is None, places.cast("int64")
        k, patches, count = planes.k, planes.patches, planes.k.variable(0)
        for i, patch in patches.of(box):
            for h in k.range(patch.height.tiles):
                for w in k.range(patch.width.tiles):
                    self._places[count.value] = self._start(i, h) + w * patches.width.step * planes.pitch
                    count.value += 1
        self.tiles = count.value

    def from_plane(self, d: Value) -> None:
        for voxels, points, length in self._runs(d):
            transform(self._planes.k, self._along_height, voxels, points, length)

    def to_plane(self, d: Value) -> None:
        for voxels, points, length in self._runs(d):
            transform(self._planes.k, self._along_height, points, voxels, length)

    def line(self, d: Value, h: Value, tile: Value) -> Matrix:
        """A tile's voxels along the width by channels, at these points."""
        place = self._places[tile]
        return Matrix(
            self._planes.points.at(d, place) if self._is_flat else self._points.at(h, place), self._planes.pitch
        )

    def _start(self, i: Value, h: Value) -> Value:
        return (i * self._planes.patches.height.most_tiles + h) * self._planes.row

    def _runs(self, d: Value) -> Iterator[tuple[Matrix, Matrix, Value]]:
        """For each run of tiles: its rows of voxels in a plane, its row at each point, and the floats in a row."""
        planes = self._planes
        for i, patch in () if self._is_flat else planes.patches.of(self._box):
            for h in planes.k.range(patch.height.tiles):
                voxels = Matrix(planes.points.at(d, planes.place(i, h * planes.patches.height.step)), planes.row)
                yield voxels, self._points.after(0, self._start(i, h)), patch.width.voxels * planes.pitch


class Spectra:
    """The layout of a group of tiles at each point along the width."""

    def __init__(self, points: int, tiles: int, columns: int) -> None:
        # Rows that are a multiple of four cache lines apart would crowd into a few sets.
        self._pitch = columns + LINE_FLOATS * (columns % (4 * LINE_FLOATS) == 0)
        self._matrix = staggered(tiles * self._pitch)
        self.floats = points * self._matrix

    def at_point(self, start: Pointer, point: Index) -> Matrix:
        """Tiles by columns."""
        return Matrix(start + point * self._matrix, self._pitch)

    def of_tile(self, start: Pointer, tile: Index) -> Matrix:
        """Points by columns."""
        return Matrix(start + tile * self._pitch, self._matrix)
