"""Transforms all of a layer's weights ahead of its convolution, when they will stay in cache."""

from voxboost.core.arithmetic import ceil_div
from voxboost.cpu.convolution import pairs, weights
from voxboost.cpu.convolution.blocking import Blocking
from voxboost.jit import machine
from voxboost.jit.builder import Builder, unravel
from voxboost.jit.values import Pointer
from voxboost.plan import buffers
from voxboost.plan.buffers import Buffer
from voxboost.plan.kernel import Kernel

PIECE = 16  # input channels in a task; where there are several input blocks, each is a multiple of it


@Kernel
def _pack(k: Builder, blocking: Blocking, weight: Pointer, packed: Pointer) -> None:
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
                if blocking.is_direct:
                    weights.load_taps(k, part, block, matrices)
                    continue
                weights.load_taps(k, part, piece, taps)
                rows = weights.Rows.stored(matrices, methods, block)
                for _ in weights.Transform(k, methods, piece, inputs, outputs).to_points(taps, plane, rows):
                    pass


class Packer:
    def __init__(self, blocking: Blocking, groups: int, in_pairs: bool) -> None:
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
        _pack(self.blocking, self.tasks, self.floats, self.scratch, weight=weight, packed=packed)
        if not self.words:
            return packed
        narrow = buffers.empty((self.words,))
        pairs.narrow_weights(self.blocking, self.matrices, self.floats, wide=packed, narrow=narrow)
        return narrow
