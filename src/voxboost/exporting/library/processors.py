"""Asks an x86 processor, and its system, which kernels it can run."""

from collections.abc import Sequence

from voxboost.exporting.library.c_functions import WORD, Function, Module
from voxboost.jit.machine import AVX2, AVX512, AVX512_VNNI, SSE, InstructionSet

_REGISTERS = "ax", "bx", "cx", "dx"
_EXTENDED = 0x80000000
_SAVES_STATE = 27  # the bit that says that the system has enabled XGETBV

# For each set, what LLVM may use beyond the one before: the bits of CPUID by leaf and register, and those of XCR0.
_NEEDS: list[tuple[InstructionSet, dict[tuple[int, str], Sequence[int]], int]] = [
    (SSE, {(1, "cx"): (0, 9, 19, 20, 23)}, 0),  # SSE3 to SSE4.2, and POPCNT
    # FMA, MOVBE, AVX and F16C; BMI1, AVX2 and BMI2; LZCNT
    (AVX2, {(1, "cx"): (12, 22, _SAVES_STATE, 28, 29), (7, "bx"): (3, 5, 8), (_EXTENDED + 1, "cx"): (5,)}, 0x06),
    (AVX512, {(7, "bx"): (16, 17, 28, 30, 31)}, 0xE6),  # F, DQ, CD, BW and VL
    (AVX512_VNNI, {(7, "cx"): (11,)}, 0),
]


def level_of(isa: InstructionSet) -> int:
    """Counted from 1. Arm has one, which every processor has."""
    return next((level for level, (own, *_) in enumerate(_NEEDS, 1) if own.name == isa.name), 1)


def define_level(module: Module, name: str, is_x86: bool) -> None:
    """A function that gives the highest level that can run, or 0."""
    with module.function(name, WORD, is_public=False) as f:
        for level, (_, leaves, states) in enumerate(_NEEDS if is_x86 else ()):
            for (leaf, register), bits in leaves.items():
                _require_bits(f, leaf, register, sum(1 << bit for bit in bits), level)
            if states:
                f.give_if(~(f.registers_after("xgetbv", ("ax", "dx"), cx=0)["ax"] & states).equals(states), level)
        f.give(len(_NEEDS) if is_x86 else 1)


def _require_bits(f: Function, leaf: int, register: str, mask: int, otherwise: int) -> None:
    highest = f.registers_after("cpuid", _REGISTERS, ax=leaf & _EXTENDED, cx=0)["ax"] & 0xFFFFFFFF
    f.give_if(highest < leaf, otherwise)
    f.give_if(~(f.registers_after("cpuid", _REGISTERS, ax=leaf, cx=0)[register] & mask).equals(mask), otherwise)
