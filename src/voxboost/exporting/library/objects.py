"""Compiles a library's object files."""

import hashlib
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from voxboost.exporting.library import contexts, sliding
from voxboost.exporting.library.c_functions import Module
from voxboost.exporting.library.contents import Contents, Tables
from voxboost.exporting.library.data import Data
from voxboost.jit import compiler, routine
from voxboost.jit.machine import CACHE_LINE, Machine
from voxboost.plan import threads

# Code reaches data through 32-bit offsets, and the rest of the program needs some room too.
_MOST_DATA_BYTES = 1_900_000_000
# Kernels are compiled, and cached, under this symbol. Each then gets its own, which is as long.
_STAND_IN = "voxboost_kernel_with_no_name_as_yet"


class Member(NamedTuple):
    """An object file."""

    symbols: Sequence[str]  # that it defines
    content: bytes | bytearray


def compile_all(contents: Contents, tables: Tables) -> list[Member]:
    module, data_symbol = Module(), f"voxboost_data_of_{contents.name}"
    contexts.Contexts(module, contents, tables)
    if contents.window:
        sliding.define(module, contents, tables)
    if tables.data.size > _MOST_DATA_BYTES:
        raise ValueError(
            f"the weights take {tables.weight_bytes / 1e9:.1f} GB, and a program can link under "
            f"{_MOST_DATA_BYTES / 1e9} GB: export fewer folds"
        )
    kernels, machine = dict(_kernels(contents.name, tables)), contents.target.plainest_machine
    in_order = [kernels[number] for number in sorted(kernels)]
    module.table_of_addresses(contexts.ADDRESSES, [data_symbol, None, *(each.symbols[0] for each in in_order)])
    with compiler.lock:
        functions = Member(module.public, compiler.compile_object(module.ir(), machine))
        return [functions, *in_order, _data(data_symbol, tables.data, machine)]


def _kernels(name: str, tables: Tables) -> Iterator[tuple[int, Member]]:
    numbers = tables.functions.numbers
    for machine in dict.fromkeys(machine for machine, _, _ in numbers):
        wanted = [(kernel, spec) for own, kernel, spec in numbers if own == machine]
        for (kernel, spec), image in routine.object_files(wanted, machine, _STAND_IN, threads.count()).items():
            number = numbers[machine, kernel, spec]
            symbol = f"voxboost_{hashlib.sha256(f'{name} {number}'.encode()).hexdigest()}"[: len(_STAND_IN)]
            yield number, Member([symbol], image.replace(_STAND_IN.encode(), symbol.encode()))


def _data(symbol: str, data: Data, machine: Machine) -> Member:
    """LLVM writes an array of zeros after a mark, which is far quicker than parsing the values as text."""
    mark = "the library's data will begin here"
    rest = data.size - len(mark)
    kind, value = (
        f"{{[{len(mark)} x i8], [{rest} x i8]}}",
        f'{{[{len(mark)} x i8] c"{mark}", [{rest} x i8] zeroinitializer}}',
    )
    image = bytearray(compiler.compile_object(f"@{symbol} = constant {kind} {value}, align {CACHE_LINE}", machine))
    starts = itertools.accumulate(map(len, data.parts), initial=image.index(mark.encode()))
    for part, start in zip(data.parts, starts, strict=False):
        image[start : start + len(part)] = part
    return Member([symbol], image)
