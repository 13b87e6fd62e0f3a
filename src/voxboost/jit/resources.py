"""What Linux says about the caches and about this container's share of the processors. Elsewhere, nothing is known."""

import contextlib
import functools
import math
from pathlib import Path

_CACHES = Path("/sys/devices/system/cpu/cpu0/cache")
_CONTROL_GROUPS, _OWN_GROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def cache_bytes(level: int) -> int | None:
    for cache in _CACHES.glob("index*"):
        with contextlib.suppress(OSError, ValueError):
            if int((cache / "level").read_text()) == level:
                return int((cache / "size").read_text().strip().removesuffix("K")) << 10 or None
    return None


@functools.cache
def cpu_quota() -> int | None:
    """In whole processors. More threads than that would all be paused together, many times a second."""
    folders = [_CONTROL_GROUPS, _CONTROL_GROUPS / "cpu"]  # a container's own, in version 2 and in version 1
    with contextlib.suppress(OSError):
        for line in _OWN_GROUPS.read_text().splitlines():
            if line.startswith("0::/"):
                own = Path(line.removeprefix("0::/"))
                folders += [_CONTROL_GROUPS / each for each in (own, *own.parents)]
    return min(filter(None, map(_quota_in, folders)), default=None)


def _quota_in(folder: Path) -> int | None:
    for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):  # no limit is written "max", or -1
            quota, period = map(int, " ".join((folder / name).read_text() for name in names).split())
            return math.ceil(quota / period) if quota > 0 else None
    return None
