"""The folder beside an unfinished result, which holds all the work so far. Its format is version 1.

`job.json` says what is being made, and names a subfolder. That has the result's arrays, and a small file for each
step that is done, which is written only once the step's own work is on the disk.
"""

import contextlib
import json
import os
import secrets
import shutil
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy

from voxboost.blocks.boxes import Box
from voxboost.core import files
from voxboost.scans.formats import names

_VERSION = 1
_JOB, _LOCK, _RUNNER = "job.json", "lock", "runner"


def step_of(kind: str, box: Box) -> str:
    return "-".join([kind, *(str(part.start) for part in box)])


class Journal(NamedTuple):
    """Workers get a copy."""

    folder: Path
    runner: str  # tells this run from a killed one, whose workers may live on

    @property
    def arrays(self) -> Path:
        return self.folder / "arrays"

    def check_wanted(self) -> None:
        """The runner is a file's name, since a network's file system may go on showing an old content."""
        if not (self.folder / self.runner).exists():
            cause = "was taken over by another run" if self.folder.exists() else "is gone, or a worker cannot see it"
            raise OSError(f"{self.folder.parent} {cause}")

    def _path(self, step: str) -> Path:
        return self.folder / "done" / f"{step}.npz"

    def has(self, step: str) -> bool:
        return self._path(step).exists()

    def save(self, step: str, chunks: Sequence[Path] = (), **facts: Any) -> None:
        """`chunks` are the files that the step has written."""
        written = [each.relative_to(self.arrays).as_posix() for each in chunks]
        with files.replacing(self._path(step)) as partial:
            numpy.savez(partial, chunks=written, chunk_bytes=[each.stat().st_size for each in chunks], **facts)

    def drop_damaged(self) -> int:
        """Forgets the steps whose files are gone or cut short, as when a scratch disk is purged. Gives their count."""
        damaged = [path for path in self._path("").parent.glob("[!.]*.npz") if not self._is_intact(path)]
        for path in damaged:
            path.unlink()
        return len(damaged)

    def _is_intact(self, step: Path) -> bool:
        with contextlib.suppress(FileNotFoundError, EOFError, ValueError, KeyError, zipfile.BadZipFile):
            facts = self.load(step.stem)
            sizes = [(self.arrays / each).stat().st_size for each in facts["chunks"].tolist()]
            return bool(sizes == facts["chunk_bytes"].tolist())
        return False

    def load(self, step: str) -> dict[str, numpy.ndarray]:
        with numpy.load(self._path(step)) as facts:
            return dict(facts)

    def drop(self, pattern: str) -> None:
        for path in list(self._path("").parent.glob(f"{pattern}.npz")):
            path.unlink(missing_ok=True)

    def recall(self, name: str) -> Any:
        """None if nothing of that name is kept."""
        path = self.folder / f"{name}.json"
        return json.loads(path.read_bytes()) if path.exists() else None

    def keep(self, name: str, value: Any) -> None:
        files.write_text(self.folder / f"{name}.json", json.dumps(value))


def folder_of(result: Path) -> Path:
    return result.with_name(result.name + names.UNFINISHED)


@contextlib.contextmanager
def opened(result: Path, job: Mapping[str, Any], is_same: Callable[[Any], bool], overwrite: bool) -> Iterator[Journal]:
    """It goes on with work for which `is_same` holds. The folder is removed unless there is something to go on with."""
    root = folder_of(result)
    if os.path.lexists(root) and not (root.is_dir() and ((root / _LOCK).exists() or not os.listdir(root))):
        raise ValueError(f"{root} is in the way, and was not written by voxboost: move it")
    root.mkdir(parents=True, exist_ok=True)
    with open(root / _LOCK, "ab") as lock:
        if files.is_held_elsewhere(lock):
            raise ValueError(f"another run is writing {result}")
        journal = Journal(_subfolder(root, job, is_same, overwrite), f"{_RUNNER}-{secrets.token_hex(8)}")
        try:
            (journal.folder / "done").mkdir(parents=True, exist_ok=True)
            for earlier in journal.folder.glob(f"{_RUNNER}-*"):
                earlier.unlink()
            (journal.folder / journal.runner).touch()
            yield journal
        except BaseException:
            if not any((journal.folder / "done").glob("[!.]*.npz")):
                _remove(root)
            raise
        _remove(root)


def _subfolder(root: Path, job: Mapping[str, Any], is_same: Callable[[Any], bool], overwrite: bool) -> Path:
    if (root / _JOB).exists():
        with contextlib.suppress(ValueError, TypeError, KeyError):
            earlier = json.loads((root / _JOB).read_bytes())
            found = Journal(root / Path(earlier["folder"]).name, "")
            if found.recall("plan") and not found.arrays.exists():  # they have become the result
                overwrite = True
            elif earlier["format"] == _VERSION and is_same(earlier["job"]):
                return found.folder
        if not overwrite:
            raise ValueError(
                f"{root} holds unfinished work from another scan, model or options: run its own command to finish it, "
                "or pass --overwrite to start again"
            )
        (root / _JOB).unlink()
    _remove_work(root)
    name = secrets.token_hex(4)
    files.write_text(root / _JOB, json.dumps({"format": _VERSION, "folder": name, "job": job}))
    return root / name


def _remove_work(root: Path) -> None:
    for each in filter(Path.is_dir, root.iterdir()):
        shutil.rmtree(each, ignore_errors=True)


def _remove(root: Path) -> None:
    """In an order that leaves it plainly ours, and plainly of no use, wherever this stops."""
    (root / _JOB).unlink(missing_ok=True)
    _remove_work(root)
    files.clear_partial(root)
    shutil.rmtree(root, ignore_errors=True)


def clear_leftover(result: Path, is_same: Callable[[Any], bool]) -> None:
    """For a finished result, whose run may have been killed before it had cleared up."""
    root = folder_of(result)
    with contextlib.suppress(OSError):
        root.rmdir()  # if it is empty
    with contextlib.suppress(OSError, ValueError, TypeError, KeyError), open(root / _LOCK, "rb+") as lock:
        is_spent = not (root / _JOB).exists() or is_same(json.loads((root / _JOB).read_bytes())["job"])
        if is_spent and not files.is_held_elsewhere(lock):
            _remove(root)
