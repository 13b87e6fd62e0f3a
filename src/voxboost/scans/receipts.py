"""A hidden file beside each result, which says what it was made from and what we wrote. It holds no paths.

Version 3 is JSON with the fields of `Receipt`. Versions 1 and 2 had one digest in place of an origin.
"""

import contextlib
import functools
import hashlib
import json
import os
import sys
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy

from voxboost.core import files
from voxboost.scans import formats, tables
from voxboost.scans.cases import Case
from voxboost.scans.formats import names
from voxboost.scans.origins import EarlierOrigin, Origin, digest

LARGE = "large"  # the role of a result that was written block by block, in place of "labels"
_VERSION = 3
_CHUNK = 1 << 20
_SAMPLED_CHUNKS = 64
_SAMPLED = ("probabilities", "npz")
_VERSION_1_ROLES = ("labels", "volumes", "preview", "probabilities")


class Receipt(NamedTuple):
    scan: str  # which scan the outputs belong to
    outputs: dict[str, list[str]]  # for each output's role, the marks of the files that we put there
    origin: Origin | EarlierOrigin | None = None  # of the last labels that were finished
    is_complete: bool = False  # every output is in place
    edit: str | None = None  # the mark of edited labels, once the other outputs describe those


def scan_of(case: Case) -> str:
    return digest(sorted({Path(os.path.realpath(file)).parent / case.name for file in case.files}))


def mark(role: str, path: Path) -> str:
    """Tells this file from an edited one, even in a copied folder. Probabilities are large, so they are sampled."""
    if path.is_dir():  # hidden files there are a file manager's
        return digest([(each.name, mark(role, each)) for each in sorted(path.glob("[!.]*"))])
    content, length = hashlib.sha256(), path.stat().st_size
    with open(path, "rb") as file:
        for offset in range(0, length, max(_CHUNK, length // _SAMPLED_CHUNKS) if role in _SAMPLED else _CHUNK):
            file.seek(offset)
            content.update(file.read(_CHUNK))
    return f"{length}:{content.hexdigest()}"


def path_of(case: Case) -> Path:
    return names.receipt_of(case.labels)


def read(case: Case) -> Receipt | None:
    """None if there is none that can be understood, after which no file counts as ours."""
    with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
        text = path_of(case).read_text("latin-1")
        if not text.startswith("{"):
            return _from_version_1(case, *text.split())
        fields = json.loads(text)
        scan, outputs = fields["scan"], dict(fields["outputs"])
        if fields["version"] == 2:
            return Receipt(scan, outputs, EarlierOrigin(2, fields["state"]), bool(fields["state"]))
        origin = fields["origin"] and (EarlierOrigin if "state" in fields["origin"] else Origin)(**fields["origin"])
        return Receipt(scan, outputs, origin, fields["is_complete"], fields["edit"])
    return None


def _from_version_1(case: Case, scan: str, state: str) -> Receipt:
    """It had two digests and no marks. But it was written last, so a later file has been edited."""
    written = path_of(case).stat().st_mtime_ns
    times = {
        role: path.stat().st_mtime_ns
        for role, path in case.outputs.items()
        if role in _VERSION_1_ROLES and os.path.isfile(path)
    }
    own = [role for role, time in times.items() if time <= written]
    if "preview" in own and "labels" in own and times["labels"] < times["preview"]:  # an older file was moved here
        own.remove("labels")
    marks = {role: [mark(role, case.outputs[role])] for role in own}
    # Copying a folder resets its times, but the table still says what we wrote.
    if "labels" in own and "volumes" in times:
        counts = _voxel_counts(case.labels, marks["labels"][0])
        table = tables.read_volumes(case.volumes)
        if table is None or counts != {each.label: each.voxels for each in table if each.voxels}:
            del marks["labels"]
    return Receipt(scan, marks, EarlierOrigin(1, state), is_complete=True)


@functools.lru_cache(maxsize=16)
def _voxel_counts(labels: Path, mark: str) -> Counter[float] | None:
    """None if they are no longer labels. The mark is for the cache, since a receipt is read many times."""
    with contextlib.suppress(ValueError):
        voxels = formats.read([labels], sys.maxsize).voxels
        counts: Counter[float] = Counter()
        for plane in voxels.reshape(-1, *voxels.shape[2:]):
            values, numbers = numpy.unique(plane[plane != 0], return_counts=True)
            counts.update(dict(zip(values.tolist(), numbers.tolist(), strict=True)))
        return counts
    return None


def write(case: Case, receipt: Receipt) -> None:
    fields = {"version": _VERSION, **receipt._asdict(), "origin": receipt.origin and receipt.origin._asdict()}
    files.write_text(path_of(case), json.dumps(fields) + "\n")


def are_labels_described(case: Case, receipt: Receipt) -> bool:
    """Whether the labels are still those that the table, the preview and the record were made from."""
    return mark("labels", case.labels) in ([receipt.edit] if receipt.edit else receipt.outputs.get("labels", []))
