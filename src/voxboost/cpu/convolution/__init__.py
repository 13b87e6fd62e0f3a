"""Convolution and its gradients. `algorithms` explains the method, and `dense` is the main kernel."""

from collections.abc import Sequence

import torch

from voxboost.core.fusion import Epilogue, Source
from voxboost.core.geometry import Convolution
from voxboost.cpu import layout
from voxboost.cpu.convolution import depthwise, plans, slabs
from voxboost.cpu.convolution.gradient_plan import WeightGradient
from voxboost.jit import threads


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
    whole = slabs.Job(sources, y, geometry, epilogue)
    for job in slabs.consuming(whole) if spent else [whole]:
        if not _run(job, weight, winograd):
            _run(job, weight, winograd=False)
    return y


def _run(job: slabs.Job, weight: torch.Tensor, winograd: bool) -> bool:
    strides = *(source.volume.stride() for source in job.sources), job.y.stride()
    plan = plans.forward(job.geometry, strides, weight.dtype, winograd, threads.count())
    return plan(job.sources, weight, job.y, job.epilogue)


def weight_gradient(
    x: torch.Tensor, gradient: torch.Tensor, geometry: Convolution, dtype: torch.dtype, winograd: bool
) -> torch.Tensor:
    if geometry.transposed:
        x, gradient, geometry = gradient, x, geometry.adjoint()
    x, gradient = layout.adjacent_channels(x), layout.adjacent_channels(gradient)
    strides = x.stride(), gradient.stride()
    if geometry.is_depthwise:
        result = depthwise.weight_gradient(x, gradient, geometry, dtype)
    else:
        result = WeightGradient(geometry, strides, dtype, winograd, threads.count())(x, gradient)
    if result is None:
        result = WeightGradient(geometry, strides, dtype, False, threads.count())(x, gradient)
    assert result is not None  # a direct plan always answers
    return result
