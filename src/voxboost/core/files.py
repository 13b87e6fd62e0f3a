"""Output files that appear whole or not at all."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def check_writable(path: Path) -> None:
    """For use before long work."""
    if path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise ValueError(f"cannot write {path}")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A hidden neighbour to write to, with the same ending, which becomes `path` if all goes well."""
    partial = path.with_name(f".partial-{secrets.token_hex(4)}{''.join(path.suffixes[-2:]).lower()[-20:]}")
    try:
        yield partial
        with open(partial, "rb+") as file:
            os.fsync(file.fileno())  # a full disk may show only now
        partial.replace(path)
    except OSError as error:
        raise OSError(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")
