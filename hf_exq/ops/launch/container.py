"""The cores and the memory that Linux's control groups leave this process. torch and psutil see the whole host's."""

import contextlib
import functools
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

GROUPS, OWN_GROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def _folders(controller: str) -> Iterator[Path]:
    """Yields the folders of this process's group and of those above it, in both versions of control groups."""
    with contextlib.suppress(OSError):
        for _, controllers, group in (line.split(":", 2) for line in OWN_GROUPS.read_text().splitlines()):
            if not controllers or controller in controllers.split(","):
                own = Path(group.lstrip("/"))
                yield from (GROUPS / controllers / each for each in (own, *own.parents))


def _numbers(controller: str, *names: str) -> Iterator[tuple[Path, list[int]]]:
    """Yields the numbers in these files, for each group that has them. A group without a limit says "max"."""
    for folder in _folders(controller):
        with contextlib.suppress(OSError, ValueError):
            yield folder, [int(word) for name in names for word in (folder / name).read_text().split()]


@functools.cache
def core_quota() -> int:
    """Returns how many threads may run all the time. More would all be stopped for a part of each period."""
    quotas = [*_numbers("cpu", "cpu.max"), *_numbers("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")]
    return min((max(1, round(quota / period)) for _, (quota, period) in quotas if quota > 0), default=sys.maxsize)


def free_bytes() -> int:
    free = psutil.virtual_memory().available
    for names in (("memory.max", "memory.current"), ("memory.limit_in_bytes", "memory.usage_in_bytes")):
        for folder, (limit, used) in _numbers("memory", *names):
            counts = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
            files = sum(int(counts.get(name, 0)) for name in ("active_file", "inactive_file"))  # Linux gives them up.
            free = min(free, max(0, limit - used + files))
    return free
