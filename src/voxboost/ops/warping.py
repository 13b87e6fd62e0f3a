"""`grid_sample` of volumes, which registration networks warp with."""

from typing import Any

import torch
import torch.nn.functional as F

from voxboost.core import torch_versions
from voxboost.cpu import warping as kernels
from voxboost.ops import checks, handover
from voxboost.ops.checks import Declined, require
from voxboost.ops.operator import Call, How, always_channels_first, aten, binds, operator

_MODES, _PADDINGS = ("bilinear", "nearest", "bicubic"), ("zeros", "border", "reflection")  # as aten numbers them
_LEAST_POINTS = 8192
_LONGEST_SIDE = 1 << 23  # float32 holds every index up to here


def _stock_is_faster(call: Call, how: How) -> bool:
    return handover.ENABLED and isinstance(call.grid, torch.Tensor) and call.grid.numel() < 3 * _LEAST_POINTS


@operator("grid_sample", F.grid_sample, layout=always_channels_first, cost=_stock_is_faster, is_public=False)
def grid_sample(
    input: torch.Tensor,
    grid: torch.Tensor,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
) -> torch.Tensor:
    return F.grid_sample(input, grid, mode, padding_mode, align_corners)


@binds(torch.grid_sampler, aten.grid_sampler.default, aten.grid_sampler_3d.default)
def _by_numbers(input: Any, grid: Any, mode: Any, padding_mode: Any, align_corners: Any) -> Call | None:
    is_known = mode in range(3) and padding_mode in range(3)
    return grid_sample.bind(input, grid, _MODES[mode], _PADDINGS[padding_mode], align_corners) if is_known else None


@grid_sample.kernel("cpu")
def _sample(call: Call, how: How) -> torch.Tensor:
    x, grid, mode, padding_mode, align_corners = call
    if mode != "bilinear" or padding_mode not in _PADDINGS[:2]:
        raise Declined("only trilinear sampling, with zeros or the border outside")
    require(isinstance(grid, torch.Tensor) and checks.is_plain(grid) and x.dtype == grid.dtype == torch.float32)
    require(grid.dim() == 5 and grid.numel() and (len(grid), grid.shape[4]) == (len(x), 3))
    if type(align_corners) is not bool:
        raise Declined("without align_corners, stock has a warning to give")
    reach = sum((size + 3) * stride for size, stride in zip(x.shape[2:], x.stride()[2:], strict=True))
    if max(reach, x[0, 0].numel()) >= 2**31 or max(x.shape[2:]) > _LONGEST_SIDE:
        raise Declined("the volume is too large for 32-bit offsets")
    return _Sample.apply(x, grid.contiguous(), kernels.Spec(padding_mode == "border", align_corners))


class _Sample(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, grid: torch.Tensor, spec: kernels.Spec) -> torch.Tensor:
        if (y := kernels.sample(x, grid, spec)) is None:
            raise Declined("a coordinate is not finite")
        ctx.spec = spec
        ctx.save_for_backward(x, grid)
        return y

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        (x, grid), spec, wanted = ctx.saved_tensors, ctx.spec, ctx.needs_input_grad[:2]
        if torch.is_grad_enabled() or torch_versions.is_intercepted() or not checks.is_plain(gradient):
            return *aten.grid_sampler_3d_backward(gradient, x, grid, 0, int(spec.clamps), spec[1], wanted), None
        operands = x, grid.contiguous(), gradient.contiguous(), spec
        for_volume = kernels.volume_gradient(*operands) if wanted[0] else None
        return for_volume, kernels.grid_gradient(*operands) if wanted[1] else None, None
