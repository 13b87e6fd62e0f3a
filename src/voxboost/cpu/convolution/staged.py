"""A dense convolution in three launches, for a deep layer whose few tiles would leave many threads idle.

All threads share the spectra and the products, so the multiplication divides by points as well as by output channels.
The arithmetic is that of `dense`, in the same order, and so are the bits.
"""

from voxboost.cpu.convolution import dense, transforms
from voxboost.cpu.convolution.finishing import Finisher, Results
from voxboost.cpu.convolution.tiling import Grid
from voxboost.cpu.microkernel import Matrix
from voxboost.cpu.sources import Reader
from voxboost.jit.builder import Builder, unravel
from voxboost.jit.values import Pointer, Real, Table, Value
from voxboost.plan.kernel import Kernel

GATHER, MULTIPLY, SCATTER = range(3)


def shared_floats(space: dense.Workspace, rows: int) -> int:
    return rows * (space.spectra.tile_stride + space.blocking.output_blocks * space.products.tile_stride)


@Kernel
def convolve(
    k: Builder,
    spec: dense.Spec,
    stage: Value,
    shared: Pointer,
    sources: Table,
    weight: Pointer,
    y: Pointer,
    writes: Table,
    tiles: Value,
    run_tiles: Value,
    run_rows: Value,
    scale: Pointer,
    shift: Pointer,
    slopes: Pointer,
    alpha: Real,
    residual: Pointer,
    moments: Pointer,
    flags: Table,
) -> None:
    """A task gathers a tile. Or, for a block of outputs, it multiplies a run at one depth or scatters a tile.

    Each run has `run_rows` rows, since a multiplication may write past its last tile.
    """
    k.flush_denormals()
    blocking, methods = spec.blocking, spec.blocking.methods
    space = dense.Workspace(blocking, False, k.isa)
    zeros, written = transforms.margins(k, blocking.inputs)
    readers = [Reader(k, source, sources, index) for index, source in enumerate(spec.sources)]
    inputs = [Grid(k, reader.table, [method.inputs for method in methods], zeros) for reader in readers]
    outputs = Grid(k, writes, [method.outputs for method in methods], zeros)
    multiply = dense.Multiplier(k, space, weight, k.scratch() + space.margins, k.integer(0))
    finisher = Finisher(
        k,
        spec.epilogue,
        spec.epilogue.bind(scale, shift, slopes, alpha),
        blocking.outputs,
        residual,
        moments,
        k.integer(0),
        False,
    )
    rows = (tiles + run_tiles - 1) // run_tiles * run_rows
    spectra = Matrix(shared, space.spectra.tile_stride)

    def products(column: Value) -> Matrix:
        return Matrix(spectra.at(rows, 0), space.products.tile_stride).after(column * rows, 0)

    def row_of(tile: Value) -> Value:
        return tile // run_tiles * run_rows + tile % run_tiles

    for task in k.tasks():
        with k.when(stage.equals(GATHER)):
            parts = [grid.tile(reader.volume, task) for grid, reader in zip(inputs, readers, strict=True)]
            to_points = [method.to_points for method in methods]
            dense.gather(k, readers, parts, to_points, 0, blocking.inputs, space.spectra, spectra.at(row_of(task), 0))
        with k.when(stage.equals(MULTIPLY)):
            column, run, depth = unravel(task, rows // run_rows, methods[0].points)
            multiply.spectra, multiply.products = (
                each.after(run * run_rows, 0) for each in (spectra, products(column))
            )
            output, count = column * blocking.output_block, (tiles - run * run_tiles).minimum(run_tiles)
            for channels in k.block_at(output, blocking.outputs, blocking.output_block):
                multiply(count, k.integer(0), output, channels, [], depth)
        with k.when(stage.equals(SCATTER)):
            number, column = unravel(task, blocking.output_blocks)
            output = column * blocking.output_block
            tile, points = outputs.tile(y, number), products(column).at(row_of(number), 0)
            for channels in k.block_at(output, blocking.outputs, blocking.output_block):
                results = Results(finisher, y.cast(spec.output_dtype), output, channels, written)
                with results.row(number + tile.sample):
                    transforms.scatter(k, tile, [m.to_outputs for m in methods], space.products, points, results)
    finisher.report(flags)
