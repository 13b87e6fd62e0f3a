"""A bilinear layer on CUDA. Its two kinds of contraction are each other's derivatives."""

from typing import Any

import torch

from voxboost import cuda
from voxboost.ops import checks
from voxboost.ops.gpu import trial
from voxboost.ops.gpu.contest import Contest, Run


class _Contract(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, core: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(core, left, right)
        return cuda.kernels("bilinear").contract(core, left, right)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        (core, left, right), wanted = ctx.saved_tensors, ctx.needs_input_grad
        return (
            _Outer.apply(gradient, left, right) if wanted[0] else None,
            _Contract.apply(core.permute(1, 0, 2), gradient, right) if wanted[1] else None,
            _Contract.apply(core.permute(2, 0, 1), gradient, left) if wanted[2] else None,
        )


class _Outer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *factors: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(*factors)
        return cuda.kernels("bilinear").outer(*factors)

    @staticmethod
    def backward(ctx: Any, core: torch.Tensor) -> Any:
        factors, orders = ctx.saved_tensors, ((0, 1, 2), (1, 0, 2), (2, 0, 1))
        return tuple(
            _Contract.apply(core.permute(own, *others), *(factors[other] for other in others)) if wanted else None
            for wanted, (own, *others) in zip(ctx.needs_input_grad, orders, strict=True)
        )


def bilinear(weight: torch.Tensor, left: torch.Tensor, right: torch.Tensor, in_blocks: Run) -> torch.Tensor:
    """It must beat `in_blocks`, the same contraction as matrix products."""
    operands = weight, left, right
    for operand in operands:
        checks.check_tensor(operand, weight)
    checks.require(all(operand.numel() for operand in operands))
    trial.choose(
        "bilinear", weight.shape, operands, None, lambda: Contest(trial.triton(_Contract.apply), in_blocks, operands)
    )
    return _Contract.apply(*operands)
