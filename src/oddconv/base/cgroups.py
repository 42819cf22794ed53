"""The limits that Linux's control groups, version 1 or 2, put on this process."""

import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_ROOT = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


def _folders(controller: str) -> Iterator[Path]:
    """The folders of this process's control groups and their ancestors. A container sees its own as the root."""
    yield from (_ROOT, _ROOT / controller)
    with suppress(OSError):
        for line in _MEMBERSHIP.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                group = Path(path.lstrip("/"))
                yield from (_ROOT / controllers / part for part in (group, *group.parents))


def _numbers(controller: str, *files: str) -> Iterator[list[int]]:
    """What these files hold, in each group that has them and sets a limit: "max" and -1 set none."""
    for folder in _folders(controller):
        with suppress(OSError, ValueError):
            numbers = [int(word) for name in files for word in (folder / name).read_text().split()]
            if min(numbers) > 0:
                yield numbers


def memory_limits() -> list[int]:
    """Every control group's limit on this process's memory, in bytes."""
    return [size for (size,) in (*_numbers("memory", "memory.max"), *_numbers("memory", "memory.limit_in_bytes"))]


def processor_limits() -> list[int]:
    """Each quota of processor time, in whole processors."""
    quotas = (*_numbers("cpu", "cpu.max"), *_numbers("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us"))
    return [math.ceil(quota / period) for quota, period in quotas]
