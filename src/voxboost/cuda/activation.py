"""Activations and their derivatives."""

import triton
import triton.language as tl


@triton.jit
def _gelu_gate(x):
    return tl.sigmoid(x * (1.5957691216 + 0.0713548163 * x * x))


@triton.jit
def _normal_distribution(x):
    return 0.5 + 0.5 * tl.erf(x * 0.7071067812)


@triton.jit
def activate(x, alpha, KIND: tl.constexpr):
    if KIND == "relu":
        x = tl.where(x < 0, 0.0, x)
    elif KIND == "leaky_relu" or KIND == "prelu":
        x = tl.where(x > 0, x, x * alpha)
    elif KIND == "elu":
        x = tl.where(x > 0, x, (tl.exp(x) - 1) * alpha)
    elif KIND == "silu":
        x = x * tl.sigmoid(x)
    elif KIND == "gelu":
        x = x * _normal_distribution(x)
    elif KIND == "gelu_tanh":
        x = x * _gelu_gate(x)
    return x


@triton.jit
def backpropagate(x, alpha, gradient, KIND: tl.constexpr):
    """The gradient at the activation's input `x`, given the one at its output."""
    if KIND == "relu":
        gradient = tl.where(x <= 0, 0.0, gradient)
    elif KIND == "leaky_relu" or KIND == "prelu":
        gradient = tl.where(x > 0, gradient, gradient * alpha)
    elif KIND == "elu":
        gradient = tl.where(x > 0, gradient, gradient * tl.exp(x) * alpha)
    elif KIND == "silu":
        gate = tl.sigmoid(x)
        gradient *= gate * (1 + x * (1 - gate))
    elif KIND == "gelu":
        gradient *= _normal_distribution(x) + x * tl.exp(-0.5 * x * x) * 0.3989422804
    elif KIND == "gelu_tanh":
        gate = _gelu_gate(x)
        gradient *= gate * (1 + x * (1 - gate) * (1.5957691216 + 0.2140644488 * x * x))
    return gradient
