"""Writes a static library in the format of `ar`, with the index of symbols that linkers need."""

import itertools
import struct
from collections.abc import Sequence
from typing import BinaryIO

from voxboost.exporting.library.objects import Member

_MAGIC, _HEADER_BYTES = b"!<arch>\n", 60
_FIRST_NAME = "voxboost0.o/"


def _header(name: str, size: int) -> bytes:
    """With no date and no owner, so that one model always gives the same bytes."""
    return f"{name:<16}{0:<12}{0:<6}{0:<6}{644:<8}{size:<10}`\n".encode()


def write(file: BinaryIO, members: Sequence[Member]) -> None:
    symbols = [symbol for member in members for symbol in member.symbols]
    names = b"".join(symbol.encode() + b"\0" for symbol in symbols)
    names += bytes(len(names) % 2)
    index_bytes = 4 * (1 + len(symbols)) + len(names)
    sizes = (_HEADER_BYTES + len(each.content) + len(each.content) % 2 for each in members)
    starts = itertools.accumulate(sizes, initial=len(_MAGIC) + _HEADER_BYTES + index_bytes)
    offsets = [start for member, start in zip(members, starts, strict=False) for _ in member.symbols]
    file.write(
        _MAGIC + _header("/", index_bytes) + struct.pack(f">{1 + len(symbols)}I", len(symbols), *offsets) + names
    )
    for number, member in enumerate(members):
        file.write(_header(_FIRST_NAME.replace("0", str(number)), len(member.content)))
        file.write(member.content)
        file.write(b"\n" * (len(member.content) % 2))


def is_ours(file: BinaryIO) -> bool:
    """Whether `write` made it."""
    start = file.read(len(_MAGIC) + _HEADER_BYTES)
    if not (start.startswith(_MAGIC + _header("/", 0)[:48]) and (size := start[-12:-2].strip()).isdigit()):
        return False
    file.seek(int(size), 1)
    return file.read(len(_FIRST_NAME)) == _FIRST_NAME.encode()
