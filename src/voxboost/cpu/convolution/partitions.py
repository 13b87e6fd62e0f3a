"""Choices that the plans of a convolution and of its weight gradient share."""

import math

import torch

from voxboost.core.arithmetic import even_block, round_up
from voxboost.core.geometry import Convolution
from voxboost.cpu import microkernel
from voxboost.cpu.convolution import packing, pairs
from voxboost.cpu.convolution.algorithms import Scheme
from voxboost.cpu.convolution.blocking import Blocking
from voxboost.jit import machine

TASKS_PER_THREAD = 4
PACKED_CHANNELS = 256, 128  # the most inputs and outputs in a block of weights that were transformed ahead

Strides = tuple[int, ...]


def _block_size(total: int, limit: int, multiple: int) -> int:
    """Prefers a size that leaves no remainder, since a shorter last block doubles the code to compile."""
    if total <= limit:
        return total
    exact = [size for size in range(round_up(limit // 2, multiple), limit + 1, multiple) if total % size == 0]
    return max(exact, default=min(even_block(total, limit, multiple), total))


def blocking_of(
    geometry: Convolution,
    schemes: tuple[Scheme, ...],
    inputs: int,
    outputs: int,
    dtype: torch.dtype,
    in_pairs: bool = False,
) -> Blocking:
    """Cuts the channels into blocks of about these sizes at most."""
    isa = machine.target().isa
    panel = microkernel.panel_width(isa)
    inputs = min(inputs, pairs.MOST_INPUTS) if in_pairs else inputs
    input_block = _block_size(geometry.inputs, inputs, max(packing.PIECE, 2 * isa.lanes if in_pairs else 0))
    output_block = _block_size(geometry.outputs, outputs, panel)
    return Blocking(schemes, geometry.inputs, geometry.outputs, input_block, output_block, dtype)


def even_shares(tasks: int, threads: int, most: int) -> int:
    """Into how many parts to cut each task, so that few tasks still divide among the threads."""
    if tasks >= TASKS_PER_THREAD * threads:
        return 1
    return min(threads // math.gcd(tasks, threads), most)
