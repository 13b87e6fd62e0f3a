"""Descriptions of the work that a kernel can do while it writes its output."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

Memory = Any  # a buffer while a plan is being made, and otherwise a tensor; or None
OVER_BATCH, FROZEN = 0, -1  # a norm's groups, where they are not a count of groups in each sample


class Activation(NamedTuple):
    kind: str = "identity"  # or relu, leaky_relu, prelu, elu, silu, gelu, gelu_tanh
    alpha: float = 0.0  # the slope of leaky_relu, or the scale of elu
    slopes: Memory = None  # the weight of prelu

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
# A convolution reads each voxel several times, so only these are cheap enough to leave to it.
DEFERRED_ACTIVATIONS = ("identity", "relu", "leaky_relu", "prelu")


class Epilogue(NamedTuple):
    """activation(x · scale + shift + residual), with a scale and a shift for each channel."""

    scale: Memory = None
    shift: Memory = None
    activation: Activation = IDENTITY
    residual: Memory = None
    moments: Memory = None  # float64 [samples, 2, channels], to which the result's Σx and Σx² are added
    checks_range: bool = False  # the result stands only if float16 holds its values well


class Source(NamedTuple):
    """A volume, and the norm and activation that whoever reads it has still to apply."""

    volume: Memory
    affine: Memory = None  # float32 [samples, 2, channels]: a scale and a shift
    activation: Activation = IDENTITY  # only after an affine map

    @property
    def is_pending(self) -> bool:
        return self.affine is not None
