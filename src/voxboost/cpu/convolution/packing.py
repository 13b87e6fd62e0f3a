"""Transforms all of a layer's weights ahead of its convolution, when they will stay in cache."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from voxboost.core.arithmetic import ceil_div
from voxboost.cpu.convolution import pairs, tile_products, weights
from voxboost.cpu.convolution.algorithms import Scheme
from voxboost.cpu.convolution.blocking import Blocking
from voxboost.jit import machine
from voxboost.jit.builder import Builder, unravel
from voxboost.jit.values import Pointer, Value
from voxboost.plan import buffers
from voxboost.plan.buffers import Buffer
from voxboost.plan.kernel import Kernel

PIECE = 16  # input channels in a task; where there are several input blocks, each is a multiple of it


class _Spec(NamedTuple):
    """Channel counts are left out, so that a network's layers share the kernel."""

    schemes: tuple[Scheme, ...]
    dtype: torch.dtype
    panel: int
    input_lengths: tuple[int, ...]  # that a task may have
    output_lengths: tuple[int, ...]
    is_encoded: bool

    @property
    def piece(self) -> Blocking:
        return Blocking(self.schemes, PIECE, self.panel, PIECE, self.panel, self.dtype)


def _lengths(total: int, size: int) -> tuple[int, ...]:
    return tuple(dict.fromkeys((min(total, size), total % size or size)))


def _one_of(k: Builder, lengths: tuple[int, ...], remaining: Value) -> Iterator[int]:
    for length in lengths:
        with k.when(remaining.minimum(lengths[0]).equals(length)):
            yield length


@Kernel
def _pack(
    k: Builder,
    spec: _Spec,
    weight: Pointer,
    packed: Pointer,
    inputs: Value,
    outputs: Value,
    input_block: Value,
    output_block: Value,
    matrix_floats: Value,
) -> None:
    """A task takes a piece of the inputs and a panel of the outputs."""
    piece, methods, count = spec.piece.block(k.isa), spec.piece.methods, spec.piece.taps
    target, taps = piece._replace(spacing=matrix_floats), k.scratch()
    strides = spec.piece.weight_strides(inputs, outputs)
    input_blocks, output_blocks = (
        (inputs + input_block - 1) // input_block,
        (outputs + output_block - 1) // output_block,
    )
    for task in k.tasks():
        group, column, row = unravel(task, (outputs + spec.panel - 1) // spec.panel, (inputs + PIECE - 1) // PIECE)
        input, output = row * PIECE, column * spec.panel
        block = (group * output_blocks + output // output_block) * input_blocks + input // input_block
        matrices = packed + block * spec.piece.points * matrix_floats
        matrices += output % output_block * input_block + input % input_block * spec.panel
        start = weight.cast(spec.dtype) + group * inputs * outputs * count + input * strides[0] + output * strides[1]
        for columns in _one_of(k, spec.output_lengths, outputs - output):
            for rows in _one_of(k, spec.input_lengths, inputs - input):
                part = weights.Part(start, rows, columns, count, *strides)
                if spec.piece.is_direct and not spec.is_encoded:
                    weights.load_taps(k, part, target, matrices)
                    continue
                weights.load_taps(k, part, piece, taps)
                stored, plane = weights.Rows.stored(matrices, methods, target), taps + count * piece.size
                for d, h in weights.Transform(k, methods, piece, rows, columns).to_points(taps, plane, stored):
                    for w in k.range(methods[2].points if spec.is_encoded else 0):
                        _encode(k, piece, stored.at(d, h) + w * matrix_floats, rows, columns)


def _encode(k: Builder, block: weights.Block, matrix: Pointer, inputs: int, outputs: int) -> None:
    """For the matrix unit, which reads a whole piece. The rows after the last input are therefore zero."""
    for input, output in weights.elements(k, block, PIECE, outputs):
        cell = matrix + block.offset(input, output)
        cell.store(tile_products.encoded_weight((input < inputs).choose(cell.load(), 0.0)))


class Packer:
    def __init__(self, blocking: Blocking, groups: int, pair_axis: int | None = None, is_encoded: bool = False) -> None:
        """In pairs, values share a scale along `pair_axis`. `is_encoded` is for the matrix unit."""
        self.blocking, self._groups, self._pair_axis = blocking, groups, pair_axis
        self.form = blocking, pair_axis, is_encoded
        panel = blocking.block(machine.target().isa).panel
        lengths = _lengths(blocking.inputs, PIECE), _lengths(blocking.outputs, panel)
        self._spec = _Spec(blocking.schemes, blocking.weight_dtype, panel, *lengths, is_encoded)

    def __call__(self, weight: Buffer) -> Buffer:
        blocking, isa = self.blocking, machine.target().isa
        block, piece = blocking.block(isa), self._spec.piece.block(isa)
        matrices = self._groups * blocking.output_blocks * blocking.input_blocks * blocking.points
        packed = buffers.empty((matrices * block.size,))
        _pack(
            self._spec,
            self._groups * ceil_div(blocking.outputs, block.panel) * ceil_div(blocking.inputs, PIECE),
            packed.numel(),
            blocking.taps * piece.size + weights.Transform.plane_floats(blocking.methods, piece),
            weight=weight,
            packed=packed,
            inputs=blocking.inputs,
            outputs=blocking.outputs,
            input_block=blocking.input_block,
            output_block=blocking.output_block,
            matrix_floats=block.size,
        )
        if self._pair_axis is None:
            return packed
        narrow = buffers.empty((matrices * pairs.block_of(blocking, isa).size,))
        pairs.narrow_weights((blocking, self._pair_axis), matrices, packed.numel(), wide=packed, narrow=narrow)
        return narrow
