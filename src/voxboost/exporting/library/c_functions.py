"""Builds a module of functions that C can call, and that call the C library.

Addresses and sizes are all int64, which every target passes as it does a pointer.
"""

import contextlib
from collections.abc import Iterator, Sequence

from voxboost.jit.flow import Flow
from voxboost.jit.values import INT, Code, Index, Pointer, Type, Value

C_INT, WORD, VOID = "i32", "i64", "void"


class Module:
    def __init__(self) -> None:
        self.code = Code(lanes=1)
        self.public: list[str] = []
        self._definitions: dict[str, str] = {}
        self.declarations: dict[str, str] = {}

    @contextlib.contextmanager
    def function(self, name: str, result: str, *parameters: str, is_public: bool = True) -> Iterator["Function"]:
        """Its body must end by giving a result. Functions are built one at a time."""
        self.code.lines = []
        function = Function(self, result, parameters)
        yield function
        listed = ", ".join(f"{kind} %parameter{number}" for number, kind in enumerate(parameters))
        header = f'define {"" if is_public else "private "}{result} @{name}({listed}) nounwind "no-builtins" {{'
        self._definitions[name] = "\n".join([header, *function.body(), "unreachable", "}"])
        self.public += [name] * is_public

    def table_of_addresses(self, name: str, symbols: Sequence[str | None]) -> None:
        """Of what other object files define."""
        self.declarations |= {symbol: f"@{symbol} = external constant i8" for symbol in symbols if symbol}
        items = ", ".join(f"ptr @{symbol}" if symbol else "ptr null" for symbol in symbols)
        self._definitions[name] = f"@{name} = private constant [{len(symbols)} x ptr] [{items}]"

    def ir(self) -> str:
        foreign = (text for name, text in self.declarations.items() if name not in self._definitions)
        return "\n".join([*self.code.globals, *foreign, *self._definitions.values()])


class Function(Flow):
    def __init__(self, module: Module, result: str, parameters: Sequence[str]) -> None:
        super().__init__(module.code)
        self._module, self._result = module, result
        self.parameters = [
            Value(module.code, Type(kind), f"%parameter{number}").to(WORD) for number, kind in enumerate(parameters)
        ]

    def body(self) -> list[str]:
        return [*self._variables, *self._code.lines]

    def give(self, result: Index | None = None) -> None:
        """Returns from the function."""
        operand = VOID if result is None else self.integer(result).to(self._result)
        self._code.lines += [f"ret {operand}", f"{self._code.fresh('unreached')}:"]

    def give_if(self, condition: Value, result: Index | None = None) -> None:
        with self.when(condition):
            self.give(result)

    def words(self, address: Value) -> Pointer:
        return self.address(address, "int64")

    def local_words(self, count: int) -> Pointer:
        """On the stack."""
        name = self._code.fresh("%local")
        self._variables.append(f"{name} = alloca [{count} x i64]")
        return Pointer(self._code, name, "int64")

    def address_of(self, symbol: str) -> Value:
        """Of something in this module, or of a function elsewhere that takes one number."""
        self._module.declarations.setdefault(symbol, f"declare i32 @{symbol}(i64) nounwind")
        return self._code.value(INT, f"ptrtoint ptr @{symbol} to i64")

    def call_named(self, symbol: str, *arguments: Index, result: str = C_INT) -> Value:
        """Gives its result as an int64, or 0 if it has none."""
        self._module.declarations[symbol] = f"declare {result} @{symbol}({', '.join([WORD] * len(arguments))}) nounwind"
        call = f"call {result} @{symbol}({', '.join(str(self.integer(each)) for each in arguments)})"
        if result == VOID:
            self._code.lines.append(call)
            return self.integer(0)
        return self._code.value(Type(result), call).to(WORD)

    def registers_after(self, instruction: str, outputs: Sequence[str], **inputs: int) -> dict[str, Value]:
        """The 32-bit registers that an x86 instruction writes, given the numbers in those that it reads."""
        results = f"{{{', '.join([C_INT] * len(outputs))}}}"
        constraints = ",".join([*(f"={{{name}}}" for name in outputs), *(f"{{{name}}}" for name in inputs)])
        operands = ", ".join(f"{C_INT} {number - (number >> 31 << 32)}" for number in inputs.values())
        both = self._code.assign(f'call {results} asm sideeffect "{instruction}", "{constraints}"({operands})')
        return {
            name: self._code.value(Type(C_INT), f"extractvalue {results} {both}, {number}").to(WORD)
            for number, name in enumerate(outputs)
        }
