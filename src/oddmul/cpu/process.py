"""What the operating system says of this process. Only Linux has these files; elsewhere they are simply absent."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_PROCESS, _GROUPS = Path("/proc/self"), Path("/sys/fs/cgroup")
_FORKED_WITHOUT_EXEC = 0x40


def cores() -> int:
    """How many it may keep busy: those that it may run on, within the CPU quota of its container or job."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([allowed, *_quotas()])


def _quotas() -> Iterator[int]:
    """Of its control group and of each above it, in either version of control groups."""
    with suppress(OSError):
        for line in (_PROCESS / "cgroup").read_text("utf-8", "surrogateescape").splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers and "cpu" not in controllers.split(","):
                continue
            names, group = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"], Path(path[1:])
            for folder in group, *group.parents:
                with suppress(OSError, ValueError):  # no quota is written as "max", or as -1
                    texts = ((_GROUPS / controllers / folder / name).read_text() for name in names)
                    quota, period = map(int, " ".join(texts).split())
                    yield from [math.ceil(quota / period)] if quota > 0 else []


def is_fork() -> bool:
    """Whether it began as a copy of its parent, perhaps before oddmul was imported."""
    with suppress(OSError):
        flags = (_PROCESS / "stat").read_bytes().rpartition(b")")[2].split()[6]
        return bool(int(flags) & _FORKED_WITHOUT_EXEC)
    return False
