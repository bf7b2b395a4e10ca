"""Moves a model's weights to huge pages, where Linux has them.

Each token reads all the weights, so with small pages it waits for a translation every 4 KiB.
"""

import ctypes
import mmap
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_MAPS = Path("/proc/self/maps")
_LEAST_BYTES = 2**24
"""More than a thread's stack, most of which is never used."""
_MADV_COLLAPSE = 25
"""Since Linux 6.1. An older kernel refuses it, and moves the pages in the background."""


@contextmanager
def for_new_memory() -> Iterator[None]:
    """For the large allocations that the block makes and keeps. llama.cpp does not tell their addresses."""
    before = _large_regions()
    yield
    for start, end in _large_regions() - before:
        for advice in (mmap.MADV_HUGEPAGE, _MADV_COLLAPSE):
            ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), advice)


def _large_regions() -> set[tuple[int, int]]:
    """Those that are writable, and have no file or name."""
    regions = set()
    for line in _MAPS.read_bytes().splitlines() if _MAPS.exists() else ():
        addresses, access, _offset, _device, _inode, *name = line.split()
        start, end = (int(each, 16) for each in addresses.split(b"-"))
        if access == b"rw-p" and not name and end - start >= _LEAST_BYTES:
            regions.add((start, end))
    return regions
