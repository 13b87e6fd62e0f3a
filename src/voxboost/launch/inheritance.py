"""What this process was started with, where Python has changed that since. A command must not inherit the changes."""

import contextlib
import os
import signal
import sys
from pathlib import Path

_PROCESSES = Path("/proc")
_COERCED_LOCALES = ("C.UTF-8", "C.utf8", "UTF-8")
# Many other programs, Python and sshd among them, ignore SIGPIPE themselves but restore it for their children.
_PARENTS_THAT_PASS_ON = {"ash", "bash", "busybox", "dash", "ksh", "ksh93", "mksh", "sh", "systemd", "zsh"}


def environment() -> dict[str, str]:
    """Under the C locale, Python puts an LC_CTYPE of its own into the environment as it starts."""
    variables = dict(os.environ)
    if variables.get("LC_CTYPE") in _COERCED_LOCALES and (given := _given_ctype()) != variables["LC_CTYPE"]:
        del variables["LC_CTYPE"]
        if given is not None:
            variables["LC_CTYPE"] = given
    return variables


def _given_ctype() -> str | None:
    try:
        entries = os.fsdecode((_PROCESSES / "self" / "environ").read_bytes()).split("\0")
    except OSError:  # without that record, the only trace is the UTF-8 mode that the C locale also turns on
        is_asked_for = "utf8" in sys._xoptions or "PYTHONUTF8" in os.environ or sys.version_info >= (3, 15)
        return None if sys.flags.utf8_mode and not is_asked_for else os.environ["LC_CTYPE"]
    return next((each.removeprefix("LC_CTYPE=") for each in entries if each.startswith("LC_CTYPE=")), None)


def ignored_signals() -> set[int]:
    """Of SIGPIPE and SIGXFSZ, those that were ignored before Python ignored both.

    Python keeps no record, so this is known only on Linux, from a parent that passes on what it ignores itself.
    """
    parent = _PROCESSES / str(os.getppid())
    with contextlib.suppress(OSError, KeyError, ValueError):
        facts = dict(line.split(":\t", 1) for line in (parent / "status").read_text().splitlines() if ":\t" in line)
        if _program(parent, facts["Name"]) in _PARENTS_THAT_PASS_ON:
            ignored = int(facts["SigIgn"], 16)
            return {number for number in (signal.SIGPIPE, signal.SIGXFSZ) if ignored >> (number - 1) & 1}
    return set()


def _program(process: Path, name: str) -> str:
    """A script's process has the script's name. Another user's process shows only its name."""
    try:
        return (process / "exe").readlink().name
    except OSError:
        return name
