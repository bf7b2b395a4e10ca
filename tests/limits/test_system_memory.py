"""What memory there is, read from files like those that Linux writes."""

import sys

import pytest

from tensorgate.core import footprint
from tensorgate.core.footprint import SystemMemory

MIB = 2**20
MEMINFO = "MemTotal:        8388608 kB\nMemFree:            1024 kB\nMemAvailable:    4194304 kB\n"
V1 = "40 36 0:36 {} /sys/fs/cgroup/memory rw,relatime shared:9 - cgroup cgroup rw,memory\n"
V2 = "46 36 0:42 / /sys/fs/cgroup rw,relatime - cgroup2 cgroup2 rw,nsdelegate,memory_recursiveprot\n"


def v1(folder, limit, usage, cached=0):
    stat = f"active_file 1\ntotal_inactive_file {cached * MIB}\ntotal_active_file 0\n"
    files = {"limit_in_bytes": limit * MIB, "usage_in_bytes": usage * MIB, "stat": stat}
    return {f"sys/fs/cgroup/memory/{folder}/memory.{name}": text for name, text in files.items()}


def v2(folder, limit, usage, cached=0):
    stat = f"shmem {usage * MIB}\ninactive_file {cached * MIB // 2}\nactive_file {cached * MIB // 2}\n"
    files = {"max": limit * MIB if limit else "max", "current": usage * MIB, "stat": stat}
    return {f"sys/fs/cgroup/{folder}/memory.{name}": text for name, text in files.items()}


CASES = {
    "no groups": ("", "", {}, 8192, 4096),
    "no limit": ("0::/a", V2, v2("a", None, 100), 8192, 4096),
    "a container": ("0::/", V2, v2("", 512, 400, cached=100), 512, 212),
    "a limit on the pod": ("0::/pod/a", V2, v2("pod/a", 900, 100) | v2("pod", 1024, 1000), 900, 24),
    "over the limit": ("0::/", V2, v2("", 512, 513), 512, 0),
    "a host that is fuller than the group": ("0::/", V2, v2("", 8000, 10), 8000, 4096),
    "version 1": ("5:cpu:/b\n4:memory:/a\n0::/", V1.format("/") + V2, v1("a", 512, 400, 100), 512, 212),
    "version 1 with no limit": ("4:memory:/a", V1.format("/"), v1("a", 2**43 - 1, 400), 8192, 4096),
    "version 1 in a container": ("4:memory:/docker/a", V1.format("/docker/a"), v1("", 512, 12), 512, 500),
}


@pytest.mark.parametrize("case", CASES)
def test_the_tightest_limit_counts(tmp_path, case):
    membership, mounts, groups, total, available = CASES[case]
    files = {"proc/meminfo": MEMINFO, "proc/self/cgroup": membership, "proc/self/mountinfo": mounts, **groups}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    memory = SystemMemory(tmp_path)
    assert (memory.total_bytes(), memory.available_bytes()) == (total * MIB, available * MIB)


def test_without_proc_the_whole_host_counts_as_free(tmp_path):
    memory = SystemMemory(tmp_path)
    assert memory.available_bytes() == memory.total_bytes() >= footprint.total_bytes()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells")
def test_this_host_has_less_free_than_it_has():
    assert 0 < footprint.available_bytes() < footprint.total_bytes()
