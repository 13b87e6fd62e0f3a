"""What Linux says about the caches, the matrix unit and this container's processors. Elsewhere, nothing is known."""

import contextlib
import ctypes
import functools
import math
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_CACHES = Path("/sys/devices/system/cpu/cpu0/cache")
_ROOT = Path("/")
_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA = 158, 0x1023, 18
# Where the mounts cannot be read. As in `_mounts`: the version, the group that is shown, and where.
_USUAL_MOUNTS = [(2, "/", "/sys/fs/cgroup"), (1, "/", "/sys/fs/cgroup/cpu")]


def cache_bytes(level: int) -> int | None:
    for cache in _CACHES.glob("index*"):
        with contextlib.suppress(OSError, ValueError):
            if int((cache / "level").read_text()) == level:
                return int((cache / "size").read_text().strip().removesuffix("K")) << 10 or None
    return None


def request_matrix_unit() -> bool:
    """Linux on x86 lets a process use AMX once it has asked, as PyTorch's own kernels do. A fork inherits that."""
    arguments = map(ctypes.c_long, (_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA))
    return sys.platform == "linux" and ctypes.CDLL(None).syscall(*arguments) == 0


@functools.cache
def cpu_quota() -> int | None:
    """In whole processors. More threads than that would all be paused together, many times a second."""
    return min(filter(None, map(_quota_in, _limiting_groups())), default=None)


def _limiting_groups() -> Iterator[Path]:
    """The folders of our control group and of those above it, since a job's quota binds its steps too."""
    own = _own_groups()
    for version, shown, place in _mounts() or _USUAL_MOUNTS:
        group = PurePosixPath(own.get(version, shown))
        # A container may be shown only its own group, under another name than ours.
        inner = group.relative_to(shown) if group.is_relative_to(shown) and ".." not in group.parts else PurePosixPath()
        yield from (_ROOT / place.lstrip("/") / each for each in (inner, *inner.parents))


def _own_groups() -> dict[int, str]:
    """By the version of control groups. In version 1, it is the one for processors."""
    entries = [fields for line in _lines("cgroup") if len(fields := line.split(":", 2)) == 3]
    return {
        1 if controllers else 2: path for _, controllers, path in entries if {"", "cpu"} & {*controllers.split(",")}
    }


def _mounts() -> list[tuple[int, str, str]]:
    """Of the hierarchies that can hold a quota: each one's version, the group that it shows, and where."""
    found = []
    for line in _lines("mountinfo"):
        with contextlib.suppress(ValueError):
            places, filesystem = line.split(" - ", 1)
            (shown, place), (kind, _, options) = map(_unescaped, places.split(" ")[3:5]), filesystem.split(" ")
            if kind == "cgroup2" or (kind == "cgroup" and "cpu" in options.split(",")):
                found.append((2 if kind == "cgroup2" else 1, shown, place))
    return found


def _unescaped(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), path)


def _lines(name: str) -> list[str]:
    try:
        return os.fsdecode((_ROOT / "proc" / "self" / name).read_bytes()).splitlines()
    except OSError:
        return []


def _quota_in(folder: Path) -> int | None:
    for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):  # no limit is written "max", or -1
            quota, period = map(int, " ".join((folder / name).read_text() for name in names).split())
            return math.ceil(quota / period) if quota > 0 else None
    return None
