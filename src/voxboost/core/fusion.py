"""Descriptions of the work that a kernel can do while it writes its output."""

from typing import NamedTuple

import torch
import torch.nn.functional as F


class Activation(NamedTuple):
    kind: str = "identity"  # or relu, leaky_relu, prelu, elu, silu, gelu, gelu_tanh
    alpha: float = 0.0  # the slope of leaky_relu, or the scale of elu
    slopes: torch.Tensor | None = None  # the weight of prelu

    def stock(self, x: torch.Tensor) -> torch.Tensor:
        """The definition that kernels must match. It never writes to `x`."""
        if self.slopes is not None:
            return F.prelu(x, self.slopes)
        if self.kind in ("leaky_relu", "elu"):
            return getattr(F, self.kind)(x, self.alpha)
        if self.kind == "gelu_tanh":
            return F.gelu(x, approximate="tanh")
        return x if self.kind == "identity" else getattr(F, self.kind)(x)


IDENTITY = Activation()


class FixedNorm(NamedTuple):
    """A batch norm in evaluation mode."""

    mean: torch.Tensor
    variance: torch.Tensor
    weight: torch.Tensor | None
    bias: torch.Tensor | None
    eps: float


class Fused(NamedTuple):
    """The layers after a convolution that it takes on."""

    norm: FixedNorm | None = None
    activation: Activation = IDENTITY


class Epilogue(NamedTuple):
    """activation(x · scale + shift), with a scale and a shift for each channel."""

    scale: torch.Tensor | None = None
    shift: torch.Tensor | None = None
    activation: Activation = IDENTITY
