"""Variables and control flow for a function under construction.

A `for` over one of these loops runs its Python body once, and emits a run-time loop.
A `for` over a Python range unrolls.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from voxboost.jit.values import INT, Code, Dtype, Index, Operand, Pointer, Type, Value


class Variable:
    """A value that changes as loops run. LLVM keeps it in a register."""

    def __init__(self, code: Code, slot: str, type: Type) -> None:
        self._code, self._slot, self._type = code, slot, type

    @property
    def value(self) -> Value:
        return self._code.value(self._type, f"load {self._type}, ptr {self._slot}")

    @value.setter
    def value(self, new: Operand) -> None:
        self._code.lines.append(f"store {self._code.coerce(new, self._type)}, ptr {self._slot}")


class Flow:
    def __init__(self, code: Code) -> None:
        self._code = code
        self._variables: list[str] = []

    def integer(self, number: Index) -> Value:
        return self._code.coerce(number, INT)

    def variable(self, initial: Index) -> Variable:
        initial = initial if isinstance(initial, Value) else self.integer(initial)
        slot = self._code.fresh("%slot")
        self._variables.append(f"{slot} = alloca {initial.type}")
        variable = Variable(self._code, slot, initial.type)
        variable.value = initial
        return variable

    def constants(self, numbers: Sequence[float], dtype: Dtype) -> Pointer:
        """A read-only array, for constants that a run-time index selects."""
        table = Pointer(self._code, self._code.fresh("@table"), dtype)
        type = Type(table.element)
        items = ", ".join(str(self._code.coerce(number, type)) for number in numbers)
        self._code.globals[f"{table.name} = private constant [{len(numbers)} x {type}] [{items}]"] = None
        return table

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        body, done = self._code.fresh("then"), self._code.fresh("done")
        self._code.lines += [f"br {condition}, label %{body}, label %{done}", f"{body}:"]
        yield
        self._code.lines += [f"br label %{done}", f"{done}:"]

    def until(self, position: Variable, stop: Index) -> Iterator[Value]:
        """Loops while `position` is below `stop`. The body advances it."""
        head = self._code.fresh("loop")
        self._code.lines += [f"br label %{head}", f"{head}:"]
        current = position.value
        with self.when(current < stop):
            yield current
            self._code.lines += [f"br label %{head}", f"{self._code.fresh('unreached')}:"]

    def range(self, start: Index, stop: Index | None = None, step: Index = 1) -> Iterator[Value]:
        if stop is None:
            start, stop = 0, start
        if isinstance(start, int) and isinstance(stop, int) and isinstance(step, int) and stop <= start + step:
            yield from map(self.integer, range(start, stop, step))
            return
        position = self.variable(start)
        for current in self.until(position, stop):
            yield current
            position.value = current + step

    def call(self, function: Value, *arguments: Index) -> None:
        """Calls the C function at an address. Its arguments are integers or addresses, and its result is dropped."""
        words = ", ".join(str(self.integer(each)) for each in arguments)
        self._code.lines.append(f"call void {self.address(function, 'int64').name}({words})")

    def address(self, word: Value, dtype: Dtype) -> Pointer:
        """The memory at an address that was passed as a number."""
        return Pointer(self._code, self._code.assign(f"inttoptr {word} to ptr"), dtype)
