"""Transforms all of a layer's weights ahead of its convolution, when they will stay in cache."""

from voxboost.core.arithmetic import ceil_div
from voxboost.cpu.convolution import pairs, tile_products, weights
from voxboost.cpu.convolution.blocking import Blocking
from voxboost.jit import machine
from voxboost.jit.builder import Builder, unravel
from voxboost.jit.values import Pointer
from voxboost.plan import buffers
from voxboost.plan.buffers import Buffer
from voxboost.plan.kernel import Kernel

PIECE = 16  # input channels in a task; where there are several input blocks, each is a multiple of it


@Kernel
def _pack(k: Builder, spec: tuple[Blocking, bool], weight: Pointer, packed: Pointer) -> None:
    blocking, is_encoded = spec
    block, methods = blocking.block(k.isa), blocking.methods
    piece = block._replace(inputs=PIECE)
    taps = k.scratch()
    plane = taps + blocking.taps * piece.size
    for task in k.tasks():
        group, column, row = unravel(task, blocking.output_blocks, ceil_div(blocking.inputs, PIECE))
        input, output = row * PIECE, column * blocking.output_block
        matrices = packed + blocking.block_number(group, input, output) * (blocking.points * block.size)
        matrices += block.offset(input % blocking.input_block, 0)
        for outputs in k.block_at(output, blocking.outputs, blocking.output_block):
            for inputs in k.block_at(input, blocking.inputs, PIECE):
                part = blocking.part(weight, group, input, inputs, output, outputs)
                if blocking.is_direct and not is_encoded:
                    weights.load_taps(k, part, block, matrices)
                    continue
                weights.load_taps(k, part, piece, taps)
                rows = weights.Rows.stored(matrices, methods, block)
                for d, h in weights.Transform(k, methods, piece, inputs, outputs).to_points(taps, plane, rows):
                    for w in k.range(methods[2].points if is_encoded else 0):
                        _encode(k, block, rows.at(d, h) + w * block.size, inputs, outputs)


def _encode(k: Builder, block: weights.Block, matrix: Pointer, inputs: int, outputs: int) -> None:
    """For the matrix unit, which reads a whole piece. The rows after the last input are therefore zero."""
    for input, output in weights.elements(k, block, PIECE, outputs):
        cell = matrix + block.offset(input, output)
        cell.store(tile_products.encoded_weight((input < inputs).choose(cell.load(), 0.0)))


class Packer:
    def __init__(self, blocking: Blocking, groups: int, in_pairs: bool = False, is_encoded: bool = False) -> None:
        """`is_encoded` is for the matrix unit."""
        self.form = blocking, in_pairs, is_encoded
        self._spec = blocking, is_encoded
        block = blocking.block(machine.host().isa)
        piece = block._replace(inputs=PIECE)
        self.blocking = blocking
        self.tasks = groups * blocking.output_blocks * ceil_div(blocking.inputs, PIECE)
        self.floats = groups * blocking.output_blocks * blocking.input_blocks * blocking.points * block.size
        self.scratch = blocking.taps * piece.size + weights.Transform.plane_floats(blocking.methods, piece)
        self.matrices = self.floats // block.size
        self.words = self.matrices * pairs.block_of(blocking, machine.host().isa).size if in_pairs else 0

    def __call__(self, weight: Buffer) -> Buffer:
        packed = buffers.empty((self.floats,))
        _pack(self._spec, self.tasks, self.floats, self.scratch, weight=weight, packed=packed)
        if not self.words:
            return packed
        narrow = buffers.empty((self.words,))
        pairs.narrow_weights(self.blocking, self.matrices, self.floats, wide=packed, narrow=narrow)
        return narrow
