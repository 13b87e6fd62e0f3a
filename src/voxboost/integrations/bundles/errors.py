"""Turns whatever a bundle's code raises into one line that names the file at fault."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from voxboost.core.messages import cause
from voxboost.scans.scan import BadScan


class BadBundle(ValueError):
    """Its message already names a file."""


@contextlib.contextmanager
def blaming(path: Path, what: str = "") -> Iterator[None]:
    try:
        yield
    except Exception as outer:
        chain: list[BaseException] = [outer]
        while chain[-1].__cause__ and not isinstance(chain[-1], ValueError):  # MONAI wraps an error at every level
            chain.append(chain[-1].__cause__)
        error = chain[-1]
        if isinstance(error, (BadBundle, BadScan, MemoryError)):
            raise error from None
        text = f"nothing is named {cause(error)}" if isinstance(error, KeyError) else cause(error)
        raise BadBundle(f"{path}: {what}: {text}" if what else f"{path}: {text}") from None
