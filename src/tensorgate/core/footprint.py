"""How much memory this process holds, and getting the allocator to hand back what has been freed."""

import ctypes
import mmap
import platform
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING
from weakref import WeakSet

if TYPE_CHECKING:
    from subprocess import Popen

KEPT_BYTES = 128 * 2**20
"""The free memory that each of the allocator's arenas may keep for the next request."""
_MAX_MMAP_THRESHOLD, _LEAST_KEPT = 32 * 2**20, 128 * 1024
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


def _living_children() -> list[int]:
    while True:
        with suppress(RuntimeError):  # another thread has just started one
            return [child.pid for child in children if child.returncode is None]


def _pages(process: int | str) -> tuple[int, int]:
    _, resident, shared, *_ = Path(f"/proc/{process}/statm").read_bytes().split()
    return int(resident), int(shared)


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
