"""A hidden file beside each result, which says what it was made from. It holds only digests, and is disposable."""

import hashlib
from collections.abc import Iterable, Sequence
from pathlib import Path

from voxboost.core import files
from voxboost.scans.cases import Case
from voxboost.scans.scan import detached_voxels


def describe(paths: Iterable[Path]) -> list[tuple[str, int, int]]:
    """Enough to notice that one of these files has changed."""
    return [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in paths if path.is_file()]


def _digest(facts: object) -> str:
    return hashlib.sha256(ascii(facts).encode()).hexdigest()


def _path(case: Case) -> Path:
    return case.labels.with_name(f".{_digest(case.labels.name)[:16]}.receipt")


def _read(case: Case) -> list[str]:
    return _path(case).read_text("latin-1").split() if _path(case).is_file() else []


def _scan(case: Case) -> str:
    return _digest(sorted({file.resolve().parent / case.name for file in case.files}))


def _receipt(case: Case, settings: object) -> list[str]:
    """Which scan the outputs belong to, and what state it and the settings were in."""
    inputs = [*case.files, *filter(None, map(detached_voxels, case.files))]
    return [_scan(case), _digest((describe(inputs), settings))]


def write(case: Case, settings: object) -> None:
    files.write_text(_path(case), " ".join(_receipt(case, settings)) + "\n")


def claim(case: Case) -> None:
    """Calls the outputs ours, but unfinished. It must come before any of them is replaced."""
    write(case, None)


def is_finished(case: Case, settings: object, with_probabilities: bool) -> bool:
    is_there = case.labels.is_file() and (case.probabilities.is_file() or not with_probabilities)
    return is_there and _read(case) == _receipt(case, settings)


def check_unclaimed(cases: Sequence[Case], with_probabilities: bool, named_by_user: bool) -> None:
    """A file that we did not make from this scan may be somebody's ground truth."""
    for case in cases:
        owner = _read(case)[:1]
        if owner == [_scan(case)] or (named_by_user and owner):
            continue
        outputs = (
            [case.labels] * (not named_by_user)
            + [case.preview, case.volumes]
            + [case.probabilities] * with_probabilities
        )
        if taken := next((path for path in outputs if path.exists()), None):
            raise ValueError(f"{taken} exists, and was not made from {case.sources[0]}: move it, or pass --overwrite")
