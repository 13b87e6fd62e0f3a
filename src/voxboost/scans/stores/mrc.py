"""MRC files, as microscopes, IMOD and the EMDB write them."""

import functools
import math
import warnings
from pathlib import Path
from typing import Any

import mrcfile
import numpy
from mrcfile import dtypes, utils

from voxboost.blocks.raw_files import RawFile
from voxboost.scans.scan import BadScan, check_length
from voxboost.scans.stores.description import Description, Length, Selection

_IMOD = 1146047817  # its stamp, among the header's spare bytes
_IMOD_STAMP_AT = 40  # in `extra2`; its flags follow


def _header(path: Path) -> Any:
    if (length := path.stat().st_size) < dtypes.HEADER_DTYPE.itemsize:
        raise BadScan(path, "it is not an MRC file, or it is cut short")
    extended = numpy.fromfile(path, dtypes.HEADER_DTYPE, 1)["nsymbt"]  # mrcfile would take memory for all it claims
    if not any(0 <= each[0] <= length for each in (extended, extended.byteswap())):
        raise BadScan(path, "it is not an MRC file, or it is cut short")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # old files lack the marks that it looks for, and the length is checked instead
        with mrcfile.mrcfile.MrcFile(path, permissive=True, header_only=True) as file:
            return file.header.copy()


def _has_unsigned_bytes(header: Any) -> bool:
    stamp, flags = numpy.frombuffer(header.extra2.tobytes(), header.mode.dtype, 2, _IMOD_STAMP_AT)
    return bool(header.mode == 0 and stamp == _IMOD and not flags & 1)


def describe(path: Path, selection: Selection) -> Description:
    header = _header(path)
    try:
        dtype = utils.data_dtype_from_header(header)
    except ValueError:
        is_mrc = header.map == b"MAP "
        cause = f"its voxels are of mode {header.mode}, which mrcfile does not read"
        raise BadScan(path, cause if is_mrc else "it is not an MRC file") from None
    stated, notes = utils.data_shape_from_header(header), []
    shape = stated if len(stated) > 2 else (1, *stated)
    offset, length = header.nbytes + int(header.nsymbt), path.stat().st_size
    needed = offset + math.prod(shape) * dtype.itemsize
    if header.map != b"MAP " and needed != length:
        raise BadScan(path, "it is not an MRC file, or it is cut short")
    check_length(path, needed - offset, length - offset)
    if _has_unsigned_bytes(header):
        dtype = numpy.dtype(numpy.uint8)
        notes.append("its bytes are read as unsigned, as IMOD's flag in its header says")
    order = [int(header.maps), int(header.mapr), int(header.mapc)]
    axes = "".join("xyz"[each - 1] for each in order) if sorted(order) == [1, 2, 3] else "zyx"
    starts = header.nzstart, header.nystart, header.nxstart
    return Description(
        functools.partial(RawFile, path, offset, shape, dtype),
        shape,
        dtype,
        "t" * (len(shape) - 3) + axes,
        [path],
        [_length(header, axis, int(start)) for axis, start in zip(axes, starts, strict=True)],
        notes=notes,
        mrc_header=header,
    )


def _length(header: Any, axis: str, start: int) -> Length:
    cell, samples, origin = float(header.cella[axis]), int(header[f"m{axis}"]), float(header.origin[axis])
    if not (0 < cell < math.inf and samples > 0):
        return Length()
    size = float(f"{cell / samples:.7g}")
    return Length(size, "angstrom", origin if origin and math.isfinite(origin) else start * size)
