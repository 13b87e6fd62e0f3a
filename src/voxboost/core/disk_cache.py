"""A disposable store of compiled code. Any failure to read or write it is just a miss."""

import contextlib
import functools
import hashlib
import os
import re
import tempfile
from pathlib import Path

_MOST_BYTES = 200_000_000  # a network's kernels take under a megabyte
_DIGEST_BYTES = hashlib.sha256().digest_size
_NAME = re.compile(r"[0-9a-f]{40}\.kernel")


def directory() -> Path:
    if chosen := os.environ.get("VOXBOOST_CACHE_DIR"):
        return Path(chosen).expanduser()
    import platformdirs

    return platformdirs.user_cache_path("voxboost", appauthor=False)


def read(key: str) -> bytes | None:
    try:
        entry = _path(key).read_bytes()
    except (OSError, RuntimeError):  # RuntimeError: the user has no home
        return None
    with contextlib.suppress(OSError):  # the cache may be another user's
        os.utime(_path(key))
    checksum, payload = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
    return payload if checksum == _checksum(key, payload) else None


def write(key: str, payload: bytes) -> None:
    with contextlib.suppress(OSError, RuntimeError):
        path = _path(key)
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        _make_room(path.parent)
        descriptor, temporary = tempfile.mkstemp(dir=path.parent, suffix=".partial")
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(_checksum(key, payload) + payload)
            os.replace(temporary, path)  # atomic, so concurrent writers never mix
        finally:
            Path(temporary).unlink(missing_ok=True)


@functools.cache
def _make_room(folder: Path) -> None:
    """Once in a process, drops the entries that have gone unused for longest. The folder may hold other files too."""
    entries = []
    for path in folder.glob("*.kernel"):
        with contextlib.suppress(OSError):  # another process has just dropped it
            status = path.stat()
            entries.append((status.st_mtime, status.st_size, path))
    total = 0
    for _, size, path in sorted(entries, reverse=True):
        total += size
        if total > _MOST_BYTES and _NAME.fullmatch(path.name):
            with contextlib.suppress(OSError):
                path.unlink()


def _path(key: str) -> Path:
    return directory() / f"{hashlib.sha256(key.encode()).hexdigest()[:40]}.kernel"


def _checksum(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(key.encode() + payload).digest()
