"""How a dense convolution is cut up, and the sizes that follow."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

from voxboost.core.arithmetic import ceil_div, round_up
from voxboost.cpu.convolution import weights
from voxboost.cpu.convolution.algorithms import Algorithm, Scheme, algorithm
from voxboost.cpu.microkernel import panel_width
from voxboost.jit.builder import Builder
from voxboost.jit.machine import InstructionSet
from voxboost.jit.values import Index, Pointer, Value


class Blocking(NamedTuple):
    schemes: tuple[Scheme, ...]
    inputs: int  # channels in each group
    outputs: int
    input_block: int
    output_block: int
    weight_dtype: torch.dtype

    @property
    def methods(self) -> list[Algorithm]:
        return [algorithm(scheme) for scheme in self.schemes]

    @property
    def points(self) -> int:
        return math.prod(method.points for method in self.methods)

    @property
    def taps(self) -> int:
        return math.prod(scheme.kernel for scheme in self.schemes)

    @property
    def is_direct(self) -> bool:
        return all(scheme.tile == 1 for scheme in self.schemes)

    @property
    def description(self) -> str:
        return "direct" if self.is_direct else "Winograd " + "×".join(str(scheme.tile) for scheme in self.schemes)

    @property
    def input_blocks(self) -> int:
        return ceil_div(self.inputs, self.input_block)

    @property
    def output_blocks(self) -> int:
        return ceil_div(self.outputs, self.output_block)

    def block(self, isa: InstructionSet) -> weights.Block:
        columns = round_up(self.output_block, isa.lanes)
        return weights.Block(self.input_block, columns, min(columns, panel_width(isa)))

    def block_number(self, group: Value, input: Value, output: Value) -> Value:
        column = group * self.output_blocks + output // self.output_block
        return column * self.input_blocks + input // self.input_block

    def output_share(self, k: Builder, share: Value, shares: Value) -> Iterator[tuple[Value, int]]:
        """First channel and channel count of each output block in one of several even shares."""
        for column in k.range(self.output_blocks * share // shares, self.output_blocks * (share + 1) // shares):
            output = column * self.output_block
            for outputs in k.block_at(output, self.outputs, self.output_block):
                yield output, outputs

    def weight_strides(self, inputs: Index, outputs: Index) -> tuple[Index, Index]:
        """From an input to the next and from an output to the next, in a group of weights with these channels."""
        return (outputs * self.taps, self.taps) if self.schemes[0].transposed else (self.taps, inputs * self.taps)

    def part(
        self, weight: Pointer, group: Value, input: Value, inputs: int, output: Value, outputs: int
    ) -> weights.Part:
        taps, strides = self.taps, self.weight_strides(self.inputs, self.outputs)
        start = group * (self.inputs * self.outputs * taps) + input * strides[0] + output * strides[1]
        return weights.Part(weight.cast(self.weight_dtype) + start, inputs, outputs, taps, *strides)
