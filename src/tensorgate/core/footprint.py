"""How much memory this process holds and could still take, a limit on that, and handing some back."""

import ctypes
import mmap
import os
import platform
import re
import resource
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple
from weakref import WeakSet

if TYPE_CHECKING:
    from subprocess import Popen

KEPT_BYTES = 128 * 2**20
"""The free memory that each of the allocator's arenas may keep for the next request."""
SHARE_OF_FREE_MEMORY = 3 / 4
LEAST_ROOM_BYTES = 256 * 2**20
"""What an `AllocationLimit` leaves a process: that share, and never less than this."""
_MAX_MMAP_THRESHOLD = 32 * 2**20
_LEAST_KEPT = 2**20
"""With less, ordinary calls would grow and shrink the heap each time while a model loads."""
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3

children: "WeakSet[Popen[bytes]]" = WeakSet()
"""The processes that hold models for this one."""


def held() -> int:
    """The resident bytes of this process, and what its children do not share with it. Linux only."""
    pages = _pages("self")[0]
    for child in _living_children():
        with suppress(OSError):  # it has just ended
            resident, shared = _pages(child)
            pages += resident - shared
    return pages * mmap.PAGESIZE


def resident_bytes(process: int | str = "self") -> int:
    """This and `reserved_bytes` are 0 where there is no /proc, or no such process."""
    return _statm(process, 1)


def reserved_bytes() -> int:
    """What `ulimit -d` counts."""
    return _statm("self", 5)


def _statm(process: int | str, column: int) -> int:
    try:
        return int(Path(f"/proc/{process}/statm").read_bytes().split()[column]) * mmap.PAGESIZE
    except OSError:
        return 0


def _living_children() -> list[int]:
    while True:
        with suppress(RuntimeError):  # another thread has just started one
            return [child.pid for child in children if child.returncode is None]


def _pages(process: int | str) -> tuple[int, int]:
    _, resident, shared, *_ = Path(f"/proc/{process}/statm").read_bytes().split()
    return int(resident), int(shared)


def available_bytes() -> int:
    """How much more this process and its children could take before the host or a control group runs out.

    Cached files count as free, and swap does not. Where there is no /proc, this is all of the host's memory.
    """
    return _system().available_bytes()


def total_bytes() -> int:
    """The host's memory, or the limit of a control group if that is less."""
    return _system().total_bytes()


def addressable_bytes() -> int:
    """How much more this process may reserve under `ulimit -v` and `-d`, which count untouched pages too."""
    room = sys.maxsize
    for kind, column in ((resource.RLIMIT_AS, 0), (resource.RLIMIT_DATA, 5)):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            room = min(room, limit - _statm("self", column))
    return max(0, room)


class AllocationLimit:
    """Makes an allocation that the host cannot afford fail at once, before anything is killed for it.

    It counts memory that is reserved and never touched, so it is not for loads, nor for users' code.
    """

    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled and sys.platform == "linux"
        self._inherited = resource.getrlimit(resource.RLIMIT_DATA)
        self._lock = threading.Lock()
        self._loads = 0

    @contextmanager
    def lifted(self) -> Iterator[None]:
        self.renew(+1)
        try:
            yield
        finally:
            self.renew(-1)

    def renew(self, loads: int = 0) -> None:
        with self._lock:
            self._loads += loads
            soft, hard = self._inherited
            if self._enabled and not self._loads:
                room = max(LEAST_ROOM_BYTES, int(available_bytes() * SHARE_OF_FREE_MEMORY))
                wanted = reserved_bytes() + room
                soft = wanted if soft == resource.RLIM_INFINITY else min(soft, wanted)
            if self._enabled:
                resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))


class SystemMemory:
    """The memory of the host and of the control groups around this process, from the files under `root`.

    The groups are found once. Their limits are read each time, since a container can be resized.
    """

    def __init__(self, root: Path = Path("/")) -> None:
        self._meminfo = root / "proc/meminfo"
        self._host = _field(_read(self._meminfo), b"MemTotal:") * 1024
        self._host = self._host or os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
        self._groups = list(_control_groups(root))

    def total_bytes(self) -> int:
        return min([self._host, *(limit for limit, _ in self._limits())])

    def available_bytes(self) -> int:
        room = _field(_read(self._meminfo), b"MemAvailable:", self._host // 1024) * 1024
        for limit, (_, usage, stat, prefix) in self._limits():
            counts = _read(stat)
            cached = _field(counts, prefix + b"active_file") + _field(counts, prefix + b"inactive_file")
            room = min(room, limit - max(0, int(_read(usage) or 0) - cached))
        return max(0, room)

    def _limits(self) -> Iterator[tuple[int, "_Group"]]:
        for group in self._groups:
            if (limit := _read(group.limit).strip()).isdigit() and int(limit) < self._host:
                yield int(limit), group


_system = cache(SystemMemory)


class _Group(NamedTuple):
    """The files of one control group."""

    limit: Path
    usage: Path
    stat: Path
    prefix: bytes
    """Of the counts in `stat` that include the groups within this one."""


def _control_groups(root: Path) -> Iterator[_Group]:
    """The groups, of version 1 or 2, that this process is in, and those above them."""
    memberships = os.fsdecode(_read(root / "proc/self/cgroup"))
    mounts = os.fsdecode(_read(root / "proc/self/mountinfo"))
    for membership, kind, files, prefix in (
        (
            r"\d+:[^:]*\bmemory\b[^:]*",
            r"cgroup .*\bmemory\b",
            ("limit_in_bytes", "usage_in_bytes"),
            b"total_",
        ),
        ("0:", "cgroup2 ", ("max", "current"), b""),
    ):
        own = re.search(rf"^{membership}:(.*)", memberships, re.MULTILINE)
        mount = re.search(rf"^\S+ \S+ \S+ (\S+) /(\S*) .* - {kind}", mounts, re.MULTILINE)
        if own and mount:
            # A container may see only its own group, mounted at the top, and yet be told the host's path.
            inside = Path(own[1]).relative_to(mount[1]) if Path(own[1]).is_relative_to(mount[1]) else Path()
            for folder in (inside, *inside.parents):
                limit, usage, stat = (root / mount[2] / folder / f"memory.{end}" for end in (*files, "stat"))
                if _read(limit):
                    yield _Group(limit, usage, stat, prefix)


def _read(file: Path) -> bytes:
    try:
        with file.open("rb", buffering=0) as opened:
            return opened.readall()
    except OSError:
        return b""


def _field(text: bytes, name: bytes, default: int = 0) -> int:
    found = re.search(rb"^%b +(\d+)" % name, text, re.MULTILINE)
    return int(found[1]) if found else default


@cache
def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


class _Allocator:
    """glibc's malloc, of which a process has one. Its settings are left alone until `keep_buffers`."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._kept: int | None = None
        self._freeing = 0

    def keep_buffers(self, limit: int = KEPT_BYTES) -> None:
        """Keep a large request's buffers for the next, which would fault them in. The least limit holds."""
        with self._lock:
            self._kept = max(_LEAST_KEPT, min(limit, self._kept or KEPT_BYTES))
            self._apply()

    @contextmanager
    def keeping_nothing(self) -> Iterator[None]:
        """For a block that frees much. Only `free` shrinks the end of a thread's arena: `trim` does not."""
        self._count(1)
        try:
            yield
        finally:
            self._count(-1)

    def trim(self) -> None:
        """Hand back the free pages that lie between those in use."""
        if libc := _glibc():
            libc.malloc_trim(ctypes.c_size_t(0))

    def _count(self, change: int) -> None:
        with self._lock:
            self._freeing += change
            self._apply()

    def _apply(self) -> None:
        if self._kept and (libc := _glibc()):
            libc.mallopt(_M_MMAP_THRESHOLD, min(self._kept, _MAX_MMAP_THRESHOLD))
            libc.mallopt(_M_TRIM_THRESHOLD, _LEAST_KEPT if self._freeing else self._kept)


allocator = _Allocator()
_returning = ContextVar("returning", default=False)


@contextmanager
def returned() -> Iterator[None]:
    """What the block frees goes back to the system. Blocks within it leave the trimming to this one."""
    nested, token = _returning.get(), _returning.set(True)
    try:
        with allocator.keeping_nothing():
            yield
    finally:
        _returning.reset(token)
        if not nested:
            allocator.trim()
