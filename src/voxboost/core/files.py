"""Output files that appear whole or not at all."""

import contextlib
import os
import re
import secrets
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

_PARTIAL = re.compile(r"\.partial-[0-9a-f]{8}(\..*)?")
_HOLDER = ".folder"


class _WriteError(OSError):
    """It names its file, so others that were being written with that one pass it on."""


def check_writable(path: Path) -> None:
    """For use before long work."""
    if path.is_dir():
        raise ValueError(f"cannot write {path}: it is a folder")
    if not path.parent.is_dir():
        raise ValueError(f"cannot write {path}: there is no folder {path.parent}")
    if not os.access(path.parent, os.W_OK):
        raise ValueError(f"cannot write {path}: no permission to write in {path.parent}")


def _partial(neighbour: Path, ending: str = "") -> Path:
    return neighbour.with_name(f".partial-{secrets.token_hex(4)}{ending}")


@contextlib.contextmanager
def scratch_beside(path: Path) -> Iterator[Path]:
    """A hidden file for the meantime. It may be too large for the temporary folder, which is often in memory."""
    partial = _partial(path)
    try:
        with open(partial, "wb") as file:
            _lock(file)
            yield partial
    finally:
        partial.unlink(missing_ok=True)


@contextlib.contextmanager
def replacing_folder(path: Path) -> Iterator[Path]:
    """Like `replacing`. The lock is on a file beside it."""
    with scratch_beside(path) as lock:
        holder = lock.with_name(lock.name + _HOLDER)
        try:
            (holder / "new").mkdir(parents=True)
            yield holder / "new"
            if path.exists():
                path.rename(holder / "old")
            (holder / "new").rename(path)
        except OSError as error:
            raise OSError(f"cannot write {path}: {error.strerror or error}") from error
        finally:
            shutil.rmtree(holder, ignore_errors=True)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A hidden neighbour to write to, with the same ending, which becomes `path` if all goes well."""
    ending = re.search(r"(\.nii)?(\.\w{1,8})?$", path.name.lower(), re.ASCII)
    partial = _partial(path, ending[0] if ending else "")
    try:
        with open(partial, "wb") as file:
            _lock(file)
            yield partial
            os.fsync(file.fileno())  # a full disk may show only now
        partial.replace(path)
    except _WriteError:
        raise
    except OSError as error:
        raise _WriteError(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        partial.unlink(missing_ok=True)


def clear_partial(folder: Path) -> None:
    """Removes what killed runs were writing. A run that is alive holds a lock on its own."""
    for path in folder.glob(".partial-*"):
        with contextlib.suppress(OSError):
            with open(path, "rb+") as file:
                is_abandoned = _PARTIAL.fullmatch(path.name) and _lock(file)
            if is_abandoned:
                shutil.rmtree(path.with_name(path.name + _HOLDER), ignore_errors=True)
                path.unlink()


def is_held_elsewhere(file: BinaryIO) -> bool:
    """Locks it until it is closed, unless another has. Many clusters' file systems cannot tell."""
    return _lock(file) is False


def _lock(file: BinaryIO) -> bool | None:
    """False if another holds it, and None if the file system cannot tell."""
    if sys.platform == "win32":  # which refuses to delete an open file anyway
        return True
    import fcntl

    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        return None
    return True


@contextlib.contextmanager
def working_in(folder: str) -> Iterator[None]:
    """So that another process's relative paths hold here. Where there is no such folder, they will be found missing."""
    before = os.getcwd()
    with contextlib.suppress(OSError):
        os.chdir(folder)
    try:
        yield
    finally:
        os.chdir(before)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")
