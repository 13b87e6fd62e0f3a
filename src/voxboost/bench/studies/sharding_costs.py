"""The cost model of sharding: each convolution's halo bytes and arithmetic."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn


class Layer(NamedTuple):
    name: str
    halo_bytes: int  # sent by all ranks together, in one float32 forward pass
    flops: int  # of the direct algorithm, for all ranks together


def layers(model: nn.Module, shape: Sequence[int], parts: Sequence[int]) -> list[Layer]:
    """For shards that divide evenly at every level. It moves the model to the meta device."""
    found = []

    def record(name: str, layer: Any, inputs: tuple[torch.Tensor], y: torch.Tensor) -> None:
        (x,), windows = inputs, zip(layer.kernel_size, layer.stride, layer.dilation, strict=True)
        # The planes that cross each cut, in both directions together.
        crossing = [(kernel - 1) * dilation + 1 - stride for kernel, stride, dilation in windows]
        if layer.transposed:
            crossing = [math.ceil(planes / stride) for planes, stride in zip(crossing, layer.stride, strict=True)]
        read = math.prod(
            size + (count - 1) * max(planes, 0)
            for size, count, planes in zip(x.shape[2:], parts, crossing, strict=True)
        )
        steps = len(x) * (x if layer.transposed else y).shape[2:].numel()
        found.append(Layer(name, 4 * (x.shape[:2].numel() * read - x.numel()), 2 * steps * layer.weight.numel()))

    for name, module in model.named_modules():
        if isinstance(module, (nn.Conv3d, nn.ConvTranspose3d)):
            module.register_forward_hook(lambda *arguments, name=name: record(name, *arguments))
    model.to("meta")(torch.empty(*shape, device="meta"))
    return found
