"""Typed values and pointers. Python operators on them emit LLVM instructions."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple


class Type(NamedTuple):
    element: str
    lanes: int = 0  # 0 for a scalar

    def __str__(self) -> str:
        return f"<{self.lanes} x {self.element}>" if self.lanes else self.element

    @property
    def is_real(self) -> bool:
        return self.element in ("half", "float", "double")

    @property
    def bits(self) -> int:
        return {"half": 16, "float": 32, "double": 64}.get(self.element) or int(self.element[1:])

    def of(self, element: str) -> Type:
        return Type(element, self.lanes)


INT = Type("i64")
Dtype = Any  # one of torch's, or its name
_STORED_AS = {
    "float32": "float",
    "float64": "double",
    "float16": "half",
    "bfloat16": "i16",
    "int16": "i16",
    "int32": "i32",
    "int64": "i64",
}


class Code:
    """The text of a function under construction."""

    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        self.lines: list[str] = []
        self.globals: dict[str, None] = {}  # an ordered set
        self._names = 0

    def fresh(self, prefix: str) -> str:
        self._names += 1
        return f"{prefix}{self._names}"

    def assign(self, instruction: str) -> str:
        name = self.fresh("%v")
        self.lines.append(f"{name} = {instruction}")
        return name

    def value(self, type: Type, instruction: str) -> Value:
        return Value(self, type, self.assign(instruction))

    def coerce(self, operand: Operand, type: Type) -> Value:
        """`operand` as `type`: a Python number becomes a constant and a scalar fills a vector."""
        if isinstance(operand, Value):
            if operand.type.element != type.element:
                raise TypeError(f"expected {type}, got {operand.type}")
            return operand.splat(type.lanes) if type.lanes and not operand.type.lanes else operand
        if type.is_real:
            exact = operand if type.element == "double" else struct.unpack("f", struct.pack("f", operand))[0]
            text = "0x" + struct.pack(">d", exact).hex()
        else:
            text = str(int(operand))
        if type.lanes:
            text = "<" + ", ".join([f"{type.element} {text}"] * type.lanes) + ">"
        return Value(self, type, text)


class Value:
    """A number or a vector of them. Integers are signed; comparisons with NaN are false."""

    def __init__(self, code: Code, type: Type, name: str) -> None:
        self.code, self.type, self.name = code, type, name

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("a run-time value cannot steer Python: use Builder.when or Value.choose")

    def _pair(self, other: Operand) -> tuple[Value, Value]:
        type = other.type if isinstance(other, Value) and other.type.lanes else self.type
        return self.code.coerce(self, type), self.code.coerce(other, type)

    def _binary(self, integer: str, real: str, other: Operand, swap: bool = False) -> Value:
        left, right = self._pair(other)[:: -1 if swap else 1]
        operation = f"{real} contract" if left.type.is_real else integer
        return self.code.value(left.type, f"{operation} {left}, {right.name}")

    def _compare(self, integer: str, real: str, other: Operand) -> Value:
        left, right = self._pair(other)
        operation = f"fcmp {real}" if left.type.is_real else f"icmp {integer}"
        return self.code.value(left.type.of("i1"), f"{operation} {left}, {right.name}")

    def __add__(self, other: Operand) -> Value:
        return self._binary("add", "fadd", other)

    def __sub__(self, other: Operand) -> Value:
        return self._binary("sub", "fsub", other)

    def __rsub__(self, other: Operand) -> Value:
        return self._binary("sub", "fsub", other, swap=True)

    def __mul__(self, other: Operand) -> Value:
        return self._binary("mul", "fmul", other)

    def __truediv__(self, other: Operand) -> Value:
        return self._binary("", "fdiv", other)

    def __rtruediv__(self, other: Operand) -> Value:
        return self._binary("", "fdiv", other, swap=True)

    def __floordiv__(self, other: Operand) -> Value:
        """Division of non-negative integers."""
        return self._binary("udiv", "", other)

    def __mod__(self, other: Operand) -> Value:
        return self._binary("urem", "", other)

    def __and__(self, other: Operand) -> Value:
        return self._binary("and", "", other)

    def __or__(self, other: Operand) -> Value:
        return self._binary("or", "", other)

    def __invert__(self) -> Value:
        return self._binary("xor", "", -1)

    def __lshift__(self, other: Operand) -> Value:
        return self._binary("shl", "", other)

    def __rshift__(self, other: Operand) -> Value:
        return self._binary("lshr", "", other)

    def __neg__(self) -> Value:
        return self.code.value(self.type, f"fneg {self}") if self.type.is_real else 0 - self

    def __abs__(self) -> Value:
        return (self.reinterpret("i32") & 0x7FFFFFFF).reinterpret("float")

    __radd__, __rmul__ = __add__, __mul__

    def __lt__(self, other: Operand) -> Value:
        return self._compare("slt", "olt", other)

    def __le__(self, other: Operand) -> Value:
        return self._compare("sle", "ole", other)

    def __gt__(self, other: Operand) -> Value:
        return self._compare("sgt", "ogt", other)

    def __ge__(self, other: Operand) -> Value:
        return self._compare("sge", "oge", other)

    def equals(self, other: Operand) -> Value:
        return self._compare("eq", "oeq", other)

    def either_nan(self, other: Operand) -> Value:
        return self._compare("", "uno", other)

    def equals_or_nan(self, other: Operand) -> Value:
        return self._compare("", "ueq", other)

    def choose(self, if_true: Operand, if_false: Operand) -> Value:
        types = [operand.type for operand in (if_true, if_false) if isinstance(operand, Value)] or [INT]
        type = Type(types[0].element, max(each.lanes for each in (self.type, *types)))
        first, second = self.code.coerce(if_true, type), self.code.coerce(if_false, type)
        return self.code.value(type, f"select {self}, {first}, {second}")

    def minimum(self, other: Operand) -> Value:
        """Gives `self` if either is NaN."""
        return (self > other).choose(other, self)

    def maximum(self, other: Operand) -> Value:
        """Gives `self` if either is NaN."""
        return (self < other).choose(other, self)

    def pair_products(self, other: Value, intrinsic: str) -> Value:
        """Each 32-bit lane is two 16-bit integers. Gives low × low + high × high."""
        halves, result = Type("i16", 2 * self.type.lanes), self.type.of("i32")
        left, right = (self.code.value(halves, f"bitcast {each} to {halves}") for each in (self, other))
        self.code.globals[f"declare {result} @llvm.{intrinsic}({halves}, {halves})"] = None
        return self.code.value(result, f"call {result} @llvm.{intrinsic}({left}, {right})")

    def sqrt(self) -> Value:
        vector = f"v{self.type.lanes}" if self.type.lanes else ""
        function = f"{self.type} @llvm.sqrt.{vector}f{self.type.bits}"
        self.code.globals[f"declare {function}({self.type})"] = None
        return self.code.value(self.type, f"call {function}({self})")

    def any(self) -> Value:
        mask = Type(f"i{self.type.lanes}")
        return ~self.code.value(mask, f"bitcast {self} to {mask}").equals(0)

    def total(self, combine: Callable[[Value, Value], Value] = __add__) -> Value:
        """The sum of a vector's lanes, or whatever else `combine` makes of them in pairs."""
        half = self.type.lanes // 2
        if not half:
            return self.code.value(Type(self.type.element), f"extractelement {self}, i32 0")
        return combine(self.shuffle(self, range(half)), self.shuffle(self, range(half, 2 * half))).total(combine)

    def to(self, element: str) -> Value:
        """The same number as another type. A true comparison becomes all ones."""
        source, target = self.type, self.type.of(element)
        if source == target:
            return self
        if source.is_real != target.is_real:
            operation = "fptosi" if source.is_real else "sitofp"
        elif source.is_real:
            operation = "fpext" if target.bits > source.bits else "fptrunc"
        else:
            operation = "sext" if target.bits > source.bits else "trunc"
        return self.code.value(target, f"{operation} {self} to {target}")

    def reinterpret(self, element: str) -> Value:
        return self.code.value(self.type.of(element), f"bitcast {self} to {self.type.of(element)}")

    def splat(self, lanes: int) -> Value:
        single = Type(self.type.element, 1)
        vector = self.code.value(single, f"insertelement {single} poison, {self}, i32 0")
        return vector.shuffle(vector, [0] * lanes)

    def shuffle(self, other: Value, lanes: Sequence[int]) -> Value:
        """Picks lanes from `self` followed by `other`."""
        mask = f"<{len(lanes)} x i32> <{', '.join(f'i32 {lane}' for lane in lanes)}>"
        return self.code.value(Type(self.type.element, len(lanes)), f"shufflevector {self}, {other}, {mask}")

    def resize(self, lanes: int) -> Value:
        """Drops the last lanes, or appends zeros."""
        if lanes == self.type.lanes:
            return self
        zeros = self.code.coerce(0, self.type)
        return self.shuffle(zeros, [min(lane, self.type.lanes) for lane in range(lanes)])


Operand = Value | int | float
Index = Value | int
Size = Any  # an int while a plan is made, and a Value in the kernel that it is passed to


class Pointer:
    """Memory holding one dtype. Half-precision values are float32 from load to store."""

    def __init__(self, code: Code, name: str, dtype: Dtype = "float32") -> None:
        self.code, self.name, self.dtype = code, name, str(dtype).removeprefix("torch.")
        self.element = _STORED_AS[self.dtype]
        self.itemsize = Type(self.element).bits // 8

    def cast(self, dtype: Dtype) -> Pointer:
        return Pointer(self.code, self.name, dtype)

    def __add__(self, offset: Index) -> Pointer:
        if isinstance(offset, int) and offset == 0:
            return self
        index = self.code.coerce(offset, INT)
        name = self.code.assign(f"getelementptr {self.element}, ptr {self.name}, {index}")
        return Pointer(self.code, name, self.dtype)

    def where(self, condition: Value, otherwise: Pointer) -> Pointer:
        name = self.code.assign(f"select {condition}, ptr {self.name}, ptr {otherwise.name}")
        return Pointer(self.code, name, self.dtype)

    def __getitem__(self, offset: Index) -> Value:
        return (self + offset)._read(0)

    def __setitem__(self, offset: Index, scalar: Operand) -> None:
        (self + offset)._write(self._computed(scalar, 0))

    def load(self, lanes: int | None = None) -> Value:
        """A whole vector. Only `lanes` elements are read; the rest are zero."""
        return self._read(lanes or self.code.lanes).resize(self.code.lanes)

    def store(self, vector: Operand, lanes: int | None = None) -> None:
        self._write(self._computed(vector, self.code.lanes).resize(lanes or self.code.lanes))

    def stream(self, vector: Value) -> None:
        """Stores a whole vector past the caches. It must be aligned to its size."""
        raw = self._stored(vector)
        self.code.globals["!0 = !{i32 1}"] = None
        self.code.lines.append(f"store {raw}, ptr {self.name}, align {self.itemsize * raw.type.lanes}, !nontemporal !0")

    def address(self) -> Value:
        return self.code.value(INT, f"ptrtoint ptr {self.name} to i64")

    def gather(self, offsets: Value, mask: Value) -> Value:
        """Of float32. Lanes outside the mask are zero, and are not read."""
        zeros = self.code.coerce(0.0, offsets.type.of("float"))
        return self.code.value(zeros.type, self._masked("gather", offsets, mask, zeros))

    def scatter(self, vector: Value, offsets: Value, mask: Value) -> None:
        self.code.lines.append(self._masked("scatter", offsets, mask, vector))

    def _masked(self, operation: str, offsets: Value, mask: Value, vector: Value) -> str:
        lanes, kind = offsets.type.lanes, offsets.type.of("ptr")
        cells = self.code.value(kind, f"getelementptr float, ptr {self.name}, {offsets}")
        shared = [cells, self.code.coerce(4, Type("i32")), mask]  # the number is their alignment
        result, operands = (vector.type, [*shared, vector]) if operation == "gather" else ("void", [vector, *shared])
        function = f"{result} @llvm.masked.{operation}.v{lanes}f32.v{lanes}p0"
        self.code.globals[f"declare {function}({', '.join(str(each.type) for each in operands)})"] = None
        return f"call {function}({', '.join(map(str, operands))})"

    def acquire(self) -> Value:
        """The int64 here, after which this thread sees all that its writer had written."""
        return self.code.value(INT, f"load atomic i64, ptr {self.name} acquire, align 8")

    def update(self, operation: str, operand: Index, ordering: str = "acq_rel") -> Value:
        """Atomically applies "add" or "xchg" to the int64 here, and gives what it was."""
        number = self.code.coerce(operand, INT)
        return self.code.value(INT, f"atomicrmw {operation} ptr {self.name}, {number} {ordering}")

    def prefetch(self, level: int = 1) -> None:
        """Asks for this cache line, in the cache of this level. Any address is safe."""
        self.code.globals["declare void @llvm.prefetch.p0(ptr, i32, i32, i32)"] = None
        self.code.lines.append(f"call void @llvm.prefetch.p0(ptr {self.name}, i32 0, i32 {4 - level}, i32 1)")

    def _computed(self, operand: Operand, lanes: int) -> Value:
        is_half = self.dtype in ("float16", "bfloat16")
        return self.code.coerce(operand, Type("float" if is_half else self.element, lanes))

    def _read(self, lanes: int) -> Value:
        type = Type(self.element, lanes)
        raw = self.code.value(type, f"load {type}, ptr {self.name}, align {self.itemsize}")
        if self.dtype == "bfloat16":
            return (raw.to("i32") << 16).reinterpret("float")
        return raw.to("float") if self.dtype == "float16" else raw

    def _write(self, value: Value) -> None:
        self.code.lines.append(f"store {self._stored(value)}, ptr {self.name}, align {self.itemsize}")

    def _stored(self, value: Value) -> Value:
        return _round_to_bfloat16(value) if self.dtype == "bfloat16" else value.to(self.element)


class Table(Pointer):
    """Marks a kernel parameter that points to int64 values."""


class Real(Value):
    """Marks a kernel parameter that is a float32 number; a plain Value is an int64."""


def _round_to_bfloat16(value: Value) -> Value:
    # In integers, because LLVM's own conversion calls a helper that the JIT does not have.
    bits = value.reinterpret("i32")
    nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return value.either_nan(value).choose(0x7FC0, nearest_even).to("i16")
