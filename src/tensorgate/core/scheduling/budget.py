"""How many cores this process may keep busy."""

import math
import os
from contextlib import suppress
from pathlib import Path, PurePosixPath


def core_budget() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quota = cgroup_quota(Path("/sys/fs/cgroup"), Path("/proc/self/cgroup"))
    # Rounded down: threads beyond the quota get the whole process throttled.
    return max(1, math.floor(min(cores, quota)))


def cgroup_quota(mount: Path, membership: Path) -> float:
    """The tightest CPU quota, in cores, on this process's control group or one above it."""
    quotas = [math.inf]
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        relative = PurePosixPath(group.lstrip("/"))
        for level in (relative, *relative.parents):
            folder = mount / controllers / level
            files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            with suppress(OSError):
                quota, period = " ".join((folder / name).read_text() for name in files).split()
                if quota not in ("max", "-1"):
                    quotas.append(int(quota) / int(period))
    return min(quotas)
