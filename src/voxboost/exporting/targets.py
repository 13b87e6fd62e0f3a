"""The systems that a library can be made for, and the instruction sets that it holds for each."""

import platform
import sys
from typing import NamedTuple

from voxboost.jit.machine import AVX2, AVX512, AVX512_VNNI, NEON, SSE, Machine


class Target(NamedTuple):
    name: str
    triple: str
    cpu: str  # that every processor of its kind can stand in for

    @property
    def is_windows(self) -> bool:
        return "windows" in self.triple

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_here(self) -> bool:
        return self.name == own_name()

    def machines(self, precision: str) -> list[Machine]:
        """The widest first. AMX is left out, since a library may not ask for it on the whole process's behalf."""
        sets = (AVX512_VNNI if precision == "half" else AVX512, AVX2, SSE) if self.is_x86 else (NEON,)
        return [Machine(isa, self.triple, isa.baseline_cpu, for_linker=True) for isa in sets]

    @property
    def plainest_machine(self) -> Machine:
        """For the code that runs before the processor is known."""
        return Machine(SSE if self.is_x86 else NEON, self.triple, self.cpu, for_linker=True)


TARGETS = {
    each.name: each
    for each in (
        Target("linux-x86_64", "x86_64-unknown-linux-gnu", "x86-64"),
        Target("linux-arm64", "aarch64-unknown-linux-gnu", "generic"),
        Target("windows-x86_64", "x86_64-w64-windows-gnu", "x86-64"),
    )
}
_SYNONYMS = {"amd64": "x86_64", "aarch64": "arm64", "win32": "windows"}


def _standard(name: str) -> str:
    return "-".join(_SYNONYMS.get(part, part) for part in name.lower().split("-"))


def own_name() -> str:
    """Of this machine, which may be no target."""
    return _standard(f"{sys.platform}-{platform.machine()}")


def named(name: str | None) -> Target:
    """None stands for this machine."""
    if name is None and own_name() not in TARGETS:
        raise ValueError(f"there is no library for this system, {own_name()}: name a target of {', '.join(TARGETS)}")
    if (target := TARGETS.get(own_name() if name is None else _standard(str(name)))) is None:
        raise ValueError(f"the target must be one of {', '.join(TARGETS)}, not {name!r}")
    if target.is_x86 and not own_name().endswith("x86_64"):  # llvmlite has an assembler only for its own processor
        raise ValueError(f"a library for {target.name} can be made only on an x86-64 machine")
    return target
