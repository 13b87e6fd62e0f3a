"""What the processes of one `voxboost run` did, kept in a folder that they share. Outside a run it keeps nothing.

A fact is a file that only its first writer can make, so nothing is said twice and a killed process loses nothing.
"""

import atexit
import contextlib
import functools
import hashlib
import json
import os
import sys
import threading
import warnings
from pathlib import Path

from voxboost.core.messages import printable
from voxboost.core.run_variables import FOLDER_VARIABLE, TOTALS_VARIABLE

# The kinds of fact. An excuse is a reason that matters only if nothing at all was accelerated.
ACCELERATED, REASON, EXCUSE, TORCH = "accelerated", "reason", "excuse", "torch"
WANTS_TOTALS = TOTALS_VARIABLE in os.environ

_FOLDER = os.environ.get(FOLDER_VARIABLE)
_RAN_ON_GPU = "A model ran on a GPU"
_known: set[tuple[str, str]] = set()
_totals: dict[tuple[str, str], tuple[int, float]] = {}  # calls and seconds, by operator and who ran it
_counting = threading.Lock()


def note(kind: str, text: str) -> bool:
    """Whether it is news."""
    if not _FOLDER or (kind, text) in _known:
        return False
    _known.add((kind, text))
    content = text.encode(errors="backslashreplace")
    try:
        with open(Path(_FOLDER, f"{hashlib.sha256(content).hexdigest()[:16]}.{kind}"), "xb") as file:
            file.write(content)
    except OSError as error:  # a process that outlives its run has no folder
        return not isinstance(error, FileExistsError)
    return True


def warn(predicate: str) -> None:
    """Says that voxboost does less than was asked: once in a run, and otherwise as a warning."""
    if not _FOLDER:
        warnings.warn(f"voxboost {predicate}", RuntimeWarning, stacklevel=3)
    elif note(REASON, f"It {predicate}"):  # not as a warning, which the tool may have silenced or made an error
        _write(predicate)


def warn_once(predicate: str) -> None:
    """For a cause that stays for as long as the process does."""
    if _FOLDER or (REASON, predicate) not in _known:
        _known.add((REASON, predicate))
        warn(predicate)


@functools.cache
def warn_of_stock(reason: str) -> None:
    """Says once why PyTorch runs what our kernels would have."""
    warn(f"is using PyTorch's own operators: {reason}")


def note_gpu_call() -> None:
    """Of one that is left to PyTorch. The line is no warning, and comes once in a run, or else once in a process."""
    if (EXCUSE, _RAN_ON_GPU) not in _known and (note(EXCUSE, _RAN_ON_GPU) or not _FOLDER):
        _known.add((EXCUSE, _RAN_ON_GPU))
        _write(f"leaves GPU calls to PyTorch; pass {'--gpu' if _FOLDER else 'gpu=True'} to accelerate them too")


def _write(predicate: str) -> None:
    with contextlib.suppress(OSError, ValueError, AttributeError):
        sys.stderr.write(printable(f"voxboost {predicate}") + "\n")


def note_call(model: str, has_used_kernel: bool) -> None:
    if not _FOLDER:
        return
    if model and has_used_kernel:
        note(ACCELERATED, model)
    elif model:
        note(EXCUSE, f"{model} is too small to gain, or has a dtype or device with no kernels")
    _save_totals()


def count(operator: str, runs_on: str, seconds: float) -> None:
    with _counting:
        calls, before = _totals.get((operator, runs_on), (0, 0.0))
        _totals[operator, runs_on] = calls + 1, before + seconds


def _save_totals() -> None:
    if _FOLDER and _totals:
        with _counting, contextlib.suppress(OSError):
            partial = Path(_FOLDER, f"{_process}.partial")
            partial.write_text(json.dumps([[*key, *sums] for key, sums in _totals.items()]), encoding="utf-8")
            partial.replace(partial.with_suffix(".totals"))


def _start_afresh() -> None:
    global _process, _counting
    _process, _counting = os.urandom(8).hex(), threading.Lock()
    _totals.clear()


def facts(folder: Path, kind: str) -> list[str]:
    return sorted(filter(None, (file.read_text("utf-8") for file in folder.glob(f"*.{kind}"))))


def totals(folder: Path) -> list[tuple[str, str, int, float]]:
    """Of all processes: an operator, who ran it, its calls and its seconds. The longest comes first."""
    sums: dict[tuple[str, str], tuple[int, float]] = {}
    for operator, runs_on, calls, seconds in (row for text in facts(folder, "totals") for row in json.loads(text)):
        known_calls, known_seconds = sums.get((operator, runs_on), (0, 0.0))
        sums[operator, runs_on] = known_calls + calls, known_seconds + seconds
    return sorted(((*key, *each) for key, each in sums.items()), key=lambda row: -row[3])


_process = os.urandom(8).hex()
if WANTS_TOTALS:
    atexit.register(_save_totals)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_start_afresh)
