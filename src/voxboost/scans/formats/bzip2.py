"""NRRD's bzip2 encoding, which ITK is built without."""

import bz2
import contextlib
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from voxboost.scans.formats import text_headers
from voxboost.scans.formats.text_headers import field
from voxboost.scans.scan import BadScan, check_length

ENCODINGS = ("bzip2", "bz2")
_CHUNK = 1 << 20
_STORAGE = re.compile(rb"(?im)^data ?file: *LIST\s[\s\S]*|^(?:encoding|data ?file|line ?skip|byte ?skip):(?!=).*\n?")


@contextlib.contextmanager
def unpacked(path: Path, needed: int) -> Iterator[Path]:
    """A temporary raw copy. `needed` is the count of bytes in its voxels."""
    header, detached = text_headers.read(path), text_headers.data_files(path)
    share = needed // (len(detached) or 1)
    with tempfile.TemporaryDirectory() as folder:
        with open(copy := Path(folder, "raw.nrrd"), "wb") as target:
            target.write(_STORAGE.sub(b"", header).rstrip(b"\r\n") + b"\nencoding: raw\n\n")
            for each in detached or [path]:
                with open(each, "rb") as file:
                    file.seek(0 if detached else len(header))
                    source = f"{path} ({each.name})" if detached else path
                    check_length(source, share, _unpack(path, header, file, target, share))
        yield copy


def _unpack(path: Path, header: bytes, file: BinaryIO, target: BinaryIO, share: int) -> int:
    """Gives the count of bytes that it wrote. Lines are skipped before unpacking, and bytes after."""
    for _ in range(int(field(header, "line ?skip") or 0)):
        file.readline()
    start, skip, left = file.tell(), int(field(header, "byte ?skip") or 0), share
    if skip < -1:
        raise BadScan(path, f"its byte skip is {skip}")
    if skip == -1:  # the voxels are at the end
        with bz2.BZ2File(file) as stream:
            skip = max(stream.seek(0, 2) - share, 0)
        file.seek(start)
    with bz2.BZ2File(file) as stream:
        stream.seek(skip)
        while chunk := stream.read(_CHUNK):  # to the end, which verifies the checksum
            left -= target.write(chunk[:left])
    return share - left
