"""Activations and their derivatives on vectors, and the epilogue that convolutions end with."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from voxboost.core.fusion import Activation, Epilogue
from voxboost.cpu import strided
from voxboost.jit.values import Operand, Pointer, Value
from voxboost.plan.buffers import Buffer

_UNDERFLOW = -87.0  # exp of anything lower is not a normal float32
_ROUNDER = 1.5 * 2**23  # adding this leaves the nearest integer in the low bits
_LN2_HIGH = 0.693359375  # few enough bits that its multiples are exact
_EXPM1_SERIES = [1 / math.factorial(n) for n in range(1, 8)]
# A least-squares fit: Φ(−x) = exp(−x²/2) · t · P(t) for t = 1 / (1 + 0.3 x), to a relative 2e-7.
_NORMAL_TAIL_RATE = 0.3
_NORMAL_TAIL = [
    0.119627023, 0.120794753, 0.0996201965, 0.129660041, -0.0560063838, 0.209139918, -0.158967869, 0.0361323156,
]  # fmt: skip
_GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715 * _GELU_LINEAR


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total = x * coefficients[-1] + coefficients[-2]
    for coefficient in reversed(coefficients[:-2]):
        total = total * x + coefficient
    return total


def _exp_parts(x: Value) -> tuple[Value, Value]:
    """A power of two and a small excess, with exp(x) = power · (1 + excess), for x ≤ 0."""
    x = x.maximum(_UNDERFLOW)
    rounded = x * math.log2(math.e) + _ROUNDER
    exponent = rounded - _ROUNDER
    rest = x - exponent * _LN2_HIGH - exponent * (math.log(2) - _LN2_HIGH)
    power = ((rounded.reinterpret("i32") + 127) << 23).reinterpret("float")
    return power, rest * _polynomial(rest, _EXPM1_SERIES)


def exp_of_negative(x: Value) -> Value:
    power, excess = _exp_parts(x)
    return (x < _UNDERFLOW).choose(0.0, power * excess + power)


def expm1_of_negative(x: Value) -> Value:
    power, excess = _exp_parts(x)
    return power * excess + (power - 1)


def sigmoid(x: Value) -> Value:
    decay = exp_of_negative(-abs(x))
    return (x > 0).choose(1.0, decay) / (decay + 1)


def normal_distribution(x: Value) -> Value:
    t = 1 / (abs(x) * _NORMAL_TAIL_RATE + 1)
    tail = exp_of_negative(x * x * -0.5) * t * _polynomial(t, _NORMAL_TAIL)
    return (x > 0).choose(1 - tail, tail)


def _gelu_gate(x: Value) -> Value:
    return sigmoid(x * (x * x * _GELU_CUBIC + _GELU_LINEAR))


def activate(kind: str, x: Value, alpha: Operand) -> Value:
    if kind == "identity":
        return x
    if kind == "relu":
        return x.maximum(0.0)
    if kind in ("leaky_relu", "prelu"):
        return (x > 0).choose(x, x * alpha)
    if kind == "elu":
        return (x > 0).choose(x, expm1_of_negative(x) * alpha)
    return x * {"silu": sigmoid, "gelu": normal_distribution, "gelu_tanh": _gelu_gate}[kind](x)


def backpropagate(kind: str, x: Value, alpha: Operand, gradient: Value) -> Value:
    """The gradient at the activation's input `x`, given the one at its output."""
    if kind == "identity":
        return gradient
    if kind == "relu":
        return (x <= 0).choose(0.0, gradient)
    if kind in ("leaky_relu", "prelu"):
        return (x > 0).choose(gradient, gradient * alpha)
    if kind == "elu":
        return (x > 0).choose(gradient, gradient * exp_of_negative(x) * alpha)
    if kind == "gelu":
        return gradient * (normal_distribution(x) + x * exp_of_negative(x * x * -0.5) * (2 * math.pi) ** -0.5)
    gate = sigmoid(x) if kind == "silu" else _gelu_gate(x)
    steepness = 1.0 if kind == "silu" else x * x * (3 * _GELU_CUBIC) + _GELU_LINEAR
    return gradient * gate * (x * (1 - gate) * steepness + 1)


def per_channel(values: Buffer | None, channels: int) -> Buffer | None:
    """`values` as kernels read them: dense float32, one for each channel."""
    return values and strided.contiguous(values.expand(channels), torch.float32)


def activation_arguments(activation: Activation, channels: int) -> dict[str, Any]:
    return {"alpha": float(activation.alpha), "slopes": per_channel(activation.slopes, channels)}


def epilogue_arguments(epilogue: Epilogue, channels: int) -> dict[str, Any]:
    return {
        "scale": per_channel(epilogue.scale, channels),
        "shift": per_channel(epilogue.shift, channels),
        **activation_arguments(epilogue.activation, channels),
    }


class EpilogueSpec(NamedTuple):
    scaled: bool
    shifted: bool
    activation: str
    has_residual: bool
    measures: bool
    checks_range: bool = False

    @classmethod
    def of(cls, epilogue: Epilogue) -> "EpilogueSpec":
        scale, shift, activation, residual, moments, checks_range = epilogue
        return cls(
            scale is not None,
            shift is not None,
            activation.kind,
            residual is not None,
            moments is not None,
            checks_range,
        )

    def bind(self, scale: Pointer, shift: Pointer, slopes: Pointer, alpha: Value) -> Callable[..., Value]:
        """A function of a vector, its first channel, its lane count and its residual, if it has one."""

        def finish(x: Value, channel: Value, lanes: int, residual: Pointer | None = None) -> Value:
            if self.scaled:
                x = x * (scale + channel).load(lanes)
            if self.shifted:
                x = x + (shift + channel).load(lanes)
            if residual is not None:
                x = x + residual.load(lanes)
            slope = (slopes + channel).load(lanes) if self.activation == "prelu" else alpha
            return activate(self.activation, x, slope)

        return finish
