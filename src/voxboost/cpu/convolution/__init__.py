"""Convolution and its gradients. `algorithms` explains the method, and `dense` is the main kernel."""

from collections.abc import Sequence

import torch

from voxboost.core.fusion import Epilogue, Source
from voxboost.core.geometry import Convolution
from voxboost.cpu import layout
from voxboost.cpu.convolution import costs, depthwise, forward_plan, slabs
from voxboost.cpu.convolution.gradient_plan import WeightGradient
from voxboost.jit import machine, threads


def convolve(
    sources: Sequence[Source],
    weight: torch.Tensor,
    geometry: Convolution,
    epilogue: Epilogue,
    dtype: torch.dtype,
    winograd: bool,
    spent: bool = False,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Reads the sources as if their channels were side by side. If they are `spent`, it may destroy them.

    Several or pending sources, a residual and moments need a convolution with one group.
    Without a residual, `out` may be any part of a channels-last volume.
    """
    sources = [source._replace(volume=layout.adjacent_channels(source.volume)) for source in sources]
    weight, y = weight.contiguous(), layout.empty(geometry.output_shape, dtype) if out is None else out
    if geometry.is_depthwise:
        depthwise.convolve(sources[0].volume, weight, y, geometry, epilogue)
        return y
    if epilogue.residual is not None:
        epilogue = epilogue._replace(residual=layout.dense_as(epilogue.residual, channels_first=False))
    whole, isa = slabs.Job(sources, y, geometry, epilogue), machine.host().isa
    choice = costs.choose(geometry, isa, winograd)
    for job in slabs.consuming(whole, choice.tiles[0]) if spent else [whole]:
        if not _run(job, choice, weight):
            _run(job, costs.choose(geometry, isa, winograd=False), weight)
    return y


def _run(job: slabs.Job, choice: costs.Choice, weight: torch.Tensor) -> bool:
    strides = *(source.volume.stride() for source in job.sources), job.y.stride()
    plan = forward_plan.forward(job.geometry, choice, strides, weight.dtype, threads.count())
    return plan(job.sources, weight, job.y, job.epilogue)


def weight_gradient(
    sources: Sequence[Source], gradient: torch.Tensor, geometry: Convolution, dtype: torch.dtype, winograd: bool
) -> torch.Tensor:
    """Several or pending sources need a convolution with one group that is not transposed."""
    if geometry.transposed:
        sources, gradient, geometry = [Source(gradient)], sources[0].volume, geometry.adjoint()
    sources = [source._replace(volume=layout.adjacent_channels(source.volume)) for source in sources]
    gradient = layout.adjacent_channels(gradient)
    strides = *(source.volume.stride() for source in sources), gradient.stride()
    if geometry.is_depthwise:
        result = depthwise.weight_gradient(sources[0].volume, gradient, geometry, dtype)
    else:
        result = WeightGradient(geometry, strides, dtype, winograd, threads.count())(sources, gradient)
    if result is None:
        result = WeightGradient(geometry, strides, dtype, False, threads.count())(sources, gradient)
    assert result is not None  # a direct plan always answers
    return result
