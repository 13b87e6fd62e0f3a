"""Vectors, blocked loops and work distribution for a kernel under construction."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence

from voxboost.jit import frame
from voxboost.jit.flow import Flow
from voxboost.jit.machine import AVX2, Machine
from voxboost.jit.values import Code, Index, Operand, Pointer, Type, Value

Scratch = dict[str, Pointer]

_FLUSH_BITS = 0x8040  # of x86's control register: one for results, and one for operands


class Builder(Flow):
    """Builds `void kernel(int64 *frame)`, which every thread of a launch runs."""

    def __init__(self, target: Machine) -> None:
        self.isa, self.lanes = target.isa, target.isa.lanes
        self._is_x86 = target.triple.startswith("x86")
        super().__init__(Code(self.lanes))
        self._ending: list[str] = []
        self._frame = Pointer(self._code, "%frame", "int64")
        self.thread = self._claim(self._frame + frame.NEXT_THREAD)

    def vector(self, number: Operand, element: str = "float") -> Value:
        return self._code.coerce(number, Type(element, self.lanes))

    def settle(self, vectors: Sequence[Value]) -> list[Value]:
        """For Arm: the same values, which are all in registers here. No load or store moves across this point."""
        if len(vectors) == 1:  # LLVM takes no structure of one, and one sum leaves registers to spare
            return list(vectors)
        results, count = f"{{{', '.join(str(each.type) for each in vectors)}}}", len(vectors)
        constraints = ",".join([*["=w"] * count, *map(str, range(count)), "~{memory}"])
        both = self._code.fresh("%settled")
        self._code.lines.append(
            f'{both} = call {results} asm sideeffect "", "{constraints}"({", ".join(map(str, vectors))})'
        )
        return [self._code.value(each.type, f"extractvalue {results} {both}, {i}") for i, each in enumerate(vectors)]

    def add_pair_products(self, total: Value, left: Value, right: Value) -> Value:
        """Each 32-bit lane of a factor is two 16-bit integers. Adds low × low + high × high to `total`."""
        assert self.isa.pair_multiplier
        if self.isa.pair_multiplier != AVX2.pair_multiplier:
            return total + left.pair_products(right, self.isa.pair_multiplier)
        # Left to itself, LLVM regroups the additions, and their terms then overflow the 16 registers.
        results, text = f"{{{total.type}, {total.type}}}", r"vpmaddwd $3, $2, $1\0Avpaddd $1, $0, $0"
        call = f'call {results} asm sideeffect "{text}", "=x,=&x,x,x,0,~{{memory}}"({left}, {right}, {total})'
        return self._code.value(total.type, f"extractvalue {results} {self._code.assign(call)}, 0")

    def unrolled(self, count: int, limit: int) -> Iterator[Value]:
        """Like `range`, but straight-line code when there are at most `limit` steps."""
        yield from map(self.integer, range(count)) if count <= limit else self.range(count)

    def blocks(self, total: int, size: int) -> Iterator[tuple[Value, int]]:
        """Start and length of each block. A shorter last block gets its own copy of the body."""
        whole = total - total % size
        for start in self.range(0, whole, size):
            yield start, size
        if whole < total:
            yield self.integer(whole), total - whole

    def block_at(self, start: Value, total: int, size: int) -> Iterator[int]:
        """The length of the one block that begins at `start`, as a compile-time number."""
        whole = total - total % size
        if whole in (0, total):
            yield min(size, total)
            return
        with self.when(start < whole):
            yield size
        with self.when(start >= whole):
            yield total - whole

    def pieces(self, total: Value, size: int) -> Iterator[tuple[Value, int]]:
        """Like `blocks` for a run-time total: whole blocks, then what is left in pieces of one."""
        whole = total - total % size
        for start in self.range(0, whole, size):
            yield start, size
        for start in self.range(whole, total):
            yield start, 1

    def vectors(self, count: Index) -> Iterator[tuple[Value, int]]:
        """Start and lane count of each vector that covers `count` elements."""
        return self.blocks(count, self.lanes) if isinstance(count, int) else self.pieces(count, self.lanes)

    def tasks(self) -> Iterator[Value]:
        """Each task of the launch, on exactly one thread.

        A thread works through its own run of neighbouring tasks, then helps with the others' runs.
        Threads thus stay on separate pages, and two of them never clear the same huge page.
        """
        start, count, threads = (self._frame[word] for word in (frame.FIRST_TASK, frame.TASKS, frame.THREADS))
        counters = self._frame + self._frame[frame.COUNTERS]
        for helped in self.range(threads):
            owner = (self.thread + helped) % threads
            first, stop = start + count * owner // threads, start + count * (owner + 1) // threads
            counter = counters + owner * frame.COUNTER_STRIDE
            task = self.variable(first + self._claim(counter))
            for current in self.until(task, stop):
                yield current
                task.value = first + self._claim(counter)

    def flush_denormals(self) -> None:
        """From here to the kernel's end, numbers under 1.2e-38 count as zero, since Intel is slow over them."""
        if not self.isa.slows_on_denormals:
            return
        saved, flushing = self._code.fresh("%control"), self._code.fresh("%control")
        self._variables += [f"{saved} = alloca i32", f"{flushing} = alloca i32"]
        self._code.globals.update(
            dict.fromkeys(f"declare void @llvm.x86.sse.{each}mxcsr(ptr)" for each in ("st", "ld"))
        )
        self._code.lines.append(f"call void @llvm.x86.sse.stmxcsr(ptr {saved})")
        Pointer(self._code, flushing, "int32")[0] = Pointer(self._code, saved, "int32")[0] | _FLUSH_BITS
        self._code.lines.append(f"call void @llvm.x86.sse.ldmxcsr(ptr {flushing})")
        self._ending = [f"call void @llvm.x86.sse.ldmxcsr(ptr {saved})"]

    def assembly(self, instruction: str, *operands: Pointer | Index) -> None:
        """An instruction that may read or write any memory. It names the operands' registers $0, $1 and so on."""
        values = [f"ptr {each.name}" if isinstance(each, Pointer) else str(self.integer(each)) for each in operands]
        constraints = ",".join([*"r" * len(values), "~{memory}"])
        self._code.lines.append(f'call void asm sideeffect "{instruction}", "{constraints}"({", ".join(values)})')

    def relax(self) -> None:
        """Tells the processor that this loop only waits."""
        name, parameters, arguments = ("x86.sse2.pause", "", "") if self._is_x86 else ("aarch64.hint", "i32", "i32 1")
        self._code.globals[f"declare void @llvm.{name}({parameters})"] = None
        self._code.lines.append(f"call void @llvm.{name}({arguments})")

    def scratch(self) -> Pointer:
        """This thread's private memory, aligned to a cache line. It holds rubbish at first."""
        start = self._frame[frame.SCRATCH] + self.thread * self._frame[frame.SCRATCH_BYTES]
        return self.address(start, "float32")

    def scratch_parts(self, floats: Mapping[str, Index]) -> Scratch:
        """Cuts the scratch into named parts of these sizes."""
        first, offsets = self.scratch(), itertools.accumulate(floats.values(), initial=0)
        return {name: first + offset for name, offset in zip(floats, offsets, strict=False)}

    def argument(self, index: int, kind: str) -> Value | Pointer:
        word = self._frame[frame.HEADER + index]
        if kind in ("Pointer", "Table"):
            return self.address(word, "int64" if kind == "Table" else "float32")
        return word.reinterpret("double").to("float") if kind == "Real" else word

    def finish(self, symbol: str) -> str:
        # Without these attributes LLVM turns loops into calls to memset, and halves 512-bit vectors.
        attributes = 'nounwind "no-builtins" "prefer-vector-width"="512" "min-legal-vector-width"="512"'
        header = f"define void @{symbol}(ptr %frame) {attributes} {{"
        return "\n".join(
            [*self._code.globals, header, *self._variables, *self._code.lines, *self._ending, "ret void", "}"]
        )

    def _claim(self, counter: Pointer) -> Value:
        return counter.update("add", 1, "monotonic")


def unravel(index: Value, *inner_sizes: Index) -> list[Value]:
    """Row-major coordinates of `index`, given the size of every axis but the first."""
    coordinates = []
    for size in reversed(inner_sizes):
        coordinates.append(index % size)
        index = index // size
    return [index, *reversed(coordinates)]
