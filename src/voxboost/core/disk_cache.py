"""A disposable store of compiled code. Any failure to read or write it is just a miss."""

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path

_DIGEST_BYTES = hashlib.sha256().digest_size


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
    checksum, payload = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
    return payload if checksum == _checksum(key, payload) else None


def write(key: str, payload: bytes) -> None:
    with contextlib.suppress(OSError, RuntimeError):
        path = _path(key)
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor, temporary = tempfile.mkstemp(dir=path.parent, suffix=".partial")
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(_checksum(key, payload) + payload)
            os.replace(temporary, path)  # atomic, so concurrent writers never mix
        finally:
            Path(temporary).unlink(missing_ok=True)


def _path(key: str) -> Path:
    return directory() / f"{hashlib.sha256(key.encode()).hexdigest()[:40]}.kernel"


def _checksum(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(key.encode() + payload).digest()
