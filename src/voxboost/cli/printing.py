"""Lines for the user, which must never end the work that they report."""

import contextlib
import io
import sys
from typing import TextIO

from voxboost.core.messages import printable


def escape_what_cannot_be_encoded() -> None:
    """Redirected output on Windows has few characters."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def say(text: str, stream: TextIO | None = None) -> None:
    with contextlib.suppress(BrokenPipeError):  # its reader has gone, as `head` does
        print(printable(text), file=stream, flush=True)


def note(text: str) -> None:
    """Of something that is wrong, or that the user may not expect."""
    tell(f"voxboost: {text}")


def tell(text: str) -> None:
    """How the work is going. The output is kept for results."""
    if sys.stderr:  # or else it is closed, and `print` would write to the output
        try:
            say(text, sys.stderr)
        except OSError:
            sys.stderr = None  # or Python's last flush would fail too, and change the exit status
