"""Measures compressed voxels without holding them. Reading to the end verifies the checksum too."""

import gzip
import zlib
from typing import BinaryIO

_CHUNK = 1 << 20


def gzip_length(file: BinaryIO) -> int:
    """Of what is left of the file, once unpacked."""
    with gzip.GzipFile(fileobj=file) as stream:
        return sum(map(len, iter(lambda: stream.read(_CHUNK), b"")))


def zlib_length(file: BinaryIO, stated_size: int = 0) -> int:
    """ITK reads no more of the stream than its stated size, if there is one."""
    start = file.tell()
    stream, length = zlib.decompressobj(zlib.MAX_WBITS | 32), 0  # with zlib's header or gzip's, as MetaImage allows
    while not stream.eof:
        packed = stream.unconsumed_tail or file.read(_CHUNK)
        unpacked = stream.decompress(packed, _CHUNK)
        if not (packed or unpacked or stream.eof):
            raise EOFError("the compressed voxels end early")
        length += len(unpacked)
    if 0 < stated_size < (size := file.tell() - len(stream.unused_data) - start):
        raise EOFError(f"its CompressedDataSize is {stated_size:,}, but the compressed voxels take {size:,} bytes")
    return length
