"""Stands in for Intel's matrix unit on any processor, by the pseudocode of Intel's manual.

It reads and writes exactly the bytes that the hardware would: 16 rows of 64 for each load or store.
"""

import math

from voxboost.cpu.microkernel import Matrix
from voxboost.jit.values import Pointer

_REGISTERS, _ROWS, _WORDS = 8, 16, 16
_LEAST_NORMAL = 2.0**-126


def _flushed(x):
    return (abs(x) < _LEAST_NORMAL).choose(0.0, x)


def _halves(words):
    """The even and the odd bfloat16 of each word."""
    bits = words.reinterpret("i32")
    return [_flushed(half.reinterpret("float")) for half in (bits << 16, bits & (-1 << 16))]


class EmulatedMatrixUnit:
    """Registers lie on the stack. They start as NaN, so that a kernel must set whatever it uses."""

    def __init__(self, k):
        assert k.lanes == _WORDS
        self._k, self._memory = k, Pointer(k._code, k._code.fresh("%registers"))
        k._variables.append(f"{self._memory.name} = alloca [{_REGISTERS * _ROWS * _WORDS} x float], align 64")
        self.release()

    def release(self):
        for row in self._k.range(_REGISTERS * _ROWS):
            (self._memory + row * _WORDS).store(math.nan)

    def clear(self, register):
        for row in self._k.range(_ROWS):
            self._register(register).at(row, 0).store(0.0)

    def load(self, register, start, row_stride, is_streamed=False):
        self._copy(Matrix(start.cast("float32"), row_stride), self._register(register))

    def store(self, register, start, row_stride):
        self._copy(self._register(register), Matrix(start.cast("float32"), row_stride))

    def add_product(self, sums, left, right):
        """The even and the odd products are summed apart, and denormal numbers count as zero."""
        assert len({sums, left, right}) == 3, "the instruction faults if two of its registers are the same"
        k, (sums, left, right) = self._k, map(self._register, (sums, left, right))
        for row in k.range(_ROWS):
            totals = [k.variable(k.vector(0.0)) for _ in range(2)]
            for word in k.range(_WORDS):
                factors = _halves(k.vector(left.at(row, word)[0])), _halves(right.at(word, 0).load())
                for total, first, second in zip(totals, *factors, strict=True):
                    total.value = _flushed(total.value + first * second)
            cell = sums.at(row, 0)
            cell.store(_flushed(_flushed(cell.load()) + _flushed(totals[0].value + totals[1].value)))

    def _register(self, number):
        assert 0 <= number < _REGISTERS
        return Matrix(self._memory + number * _ROWS * _WORDS, _WORDS)

    def _copy(self, source, target):
        for row in self._k.range(_ROWS):
            target.at(row, 0).store(source.at(row, 0).load())
