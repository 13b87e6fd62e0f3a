"""Element-wise functions on vectors of float32, by torch's names for them."""

import functools
import math
import operator
from collections.abc import Callable

from voxboost.cpu.activation import activate, exp_of_negative, expm1_of_negative, normal_distribution, sigmoid
from voxboost.jit.values import Value

_LEAST_NORMAL, _SUBNORMAL_BITS = 2.0**-126, 24
_HALF_ROOT_BITS = 0x3F3504F3  # of √½
_FRACTION_BITS = 23
_SMALL_ERF_ARGUMENT = 0.3


def _exp(x: Value) -> Value:
    half = exp_of_negative(abs(x) * -0.5)  # squared only at the end, so that the whole range of float32 is reached
    factor = (x > 0).choose(1 / half, half)
    return factor * factor


def _log(x: Value) -> Value:
    """From x = 2ⁿ · m with m near 1, and the series of log m = 2 artanh((m − 1) / (m + 1))."""
    is_tiny = x < _LEAST_NORMAL
    bits = is_tiny.choose(x * 2.0**_SUBNORMAL_BITS, x).reinterpret("i32")
    exponent = ((bits + ((127 << _FRACTION_BITS) - _HALF_ROOT_BITS)) >> _FRACTION_BITS) - 127
    mantissa = (bits - (exponent << _FRACTION_BITS)).reinterpret("float")
    ratio = (mantissa - 1) / (mantissa + 1)
    square = ratio * ratio
    series = ratio * ((((square * (2 / 9) + 2 / 7) * square + 2 / 5) * square + 2 / 3) * square + 2)
    power = exponent.to("float")
    result = is_tiny.choose(power - _SUBNORMAL_BITS, power) * math.log(2) + series
    special = x.equals(0.0).choose(-math.inf, (x > 0).choose(x, math.nan))
    return ((x > 0) & (x < math.inf)).choose(result, special)


def _log1p(x: Value) -> Value:
    """The factor undoes the rounding of 1 + x."""
    rounded = x + 1
    return (rounded.equals(1.0) | x.equals(math.inf)).choose(x, _log(rounded) * (x / (rounded - 1)))


def _tanh(x: Value) -> Value:
    excess = expm1_of_negative(abs(x) * -2)
    return (x > 0).choose(-excess, excess) / (excess + 2)


def _erf(x: Value) -> Value:
    square = x * x
    near_zero = x * (((square * (-1 / 42) + 1 / 10) * square - 1 / 3) * square + 1) * (2 / math.sqrt(math.pi))
    return (abs(x) < _SMALL_ERF_ARGUMENT).choose(near_zero, normal_distribution(x * math.sqrt(2)) * 2 - 1)


def _compared(compare: Callable[[Value, Value], Value], a: Value, b: Value) -> Value:
    return compare(a, b).choose(a.code.coerce(1.0, a.type), 0.0)


FUNCTIONS: dict[str, Callable[..., Value]] = {
    "add": Value.__add__,
    "sub": Value.__sub__,
    "mul": Value.__mul__,
    "div": Value.__truediv__,
    "maximum": lambda a, b: a.either_nan(b).choose(a + b, a.maximum(b)),
    "minimum": lambda a, b: a.either_nan(b).choose(a + b, a.minimum(b)),
    **{name: functools.partial(_compared, getattr(operator, name)) for name in ("gt", "ge", "lt", "le")},
    "where": lambda mask, a, b: mask.equals(0.0).choose(b, a),
    "neg": Value.__neg__,
    "abs": Value.__abs__,
    "square": lambda x: x * x,
    "sqrt": Value.sqrt,
    "rsqrt": lambda x: 1 / x.sqrt(),
    "sigmoid": lambda x: x.either_nan(x).choose(x, sigmoid(x)),
    "exp": _exp,
    "log": _log,
    "log1p": _log1p,
    "tanh": _tanh,
    "erf": _erf,
}


def applied(name: str, *operands: Value) -> Value:
    """One of `FUNCTIONS`, or an activation, which also takes its slope."""
    return FUNCTIONS[name](*operands) if name in FUNCTIONS else activate(name, *operands)
