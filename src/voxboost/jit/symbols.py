"""Lists the symbols that an object file needs from elsewhere. Loading such code would crash."""

import struct
from collections.abc import Iterator

_ELF_SYMBOL_TABLE, _MACH_O_SYMBOL_TABLE, _MACH_O_TYPE_MASK = 2, 2, 0x0E


def unresolved(image: bytes) -> list[str]:
    if image.startswith(b"\x7fELF"):
        offsets = _elf(image)
    elif image.startswith(b"\xcf\xfa\xed\xfe"):
        offsets = _mach_o(image)
    else:
        raise ValueError("not a 64-bit ELF or Mach-O object")
    names = (image[offset : image.index(0, offset)].decode() for offset in offsets)
    return [name for name in names if name]


def _elf(image: bytes) -> Iterator[int]:
    table, entry_size, count = struct.unpack_from("<40xQ10xHH", image)
    sections = [struct.unpack_from("<4xI16xQQI", image, table + i * entry_size) for i in range(count)]
    for kind, start, size, link in sections:
        if kind == _ELF_SYMBOL_TABLE:
            strings = sections[link][1]
            for name, section in struct.iter_unpack("<I2xH16x", image[start : start + size]):
                if section == 0:
                    yield strings + name


def _mach_o(image: bytes) -> Iterator[int]:
    (commands,) = struct.unpack_from("<16xI", image)
    position = 32
    for _ in range(commands):
        kind, size = struct.unpack_from("<II", image, position)
        if kind == _MACH_O_SYMBOL_TABLE:
            start, count, strings = struct.unpack_from("<8xIII", image, position)
            for name, flags in struct.iter_unpack("<IB11x", image[start : start + 16 * count]):
                if flags & _MACH_O_TYPE_MASK == 0:
                    yield strings + name
        position += size
