"""Shared memory with no name. The kernel frees it with its last user, so no crash can leak it."""

import ctypes
import mmap
import os
import tempfile
import weakref
from collections.abc import Sequence
from itertools import accumulate

ALIGNMENT = 64

# Python's mmap keeps a file descriptor open for each mapping, and a full queue would use them all up.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)


def share(parts: Sequence[memoryview]) -> int:
    """A file descriptor for a copy of the parts. The caller closes it."""
    descriptor = _nameless_file()
    try:
        with open(descriptor, "wb", closefd=False) as file:
            for part, start in zip(parts, _starts([part.nbytes for part in parts]), strict=False):
                file.seek(start)
                file.write(part)
    except BaseException:
        os.close(descriptor)
        raise
    return descriptor


def attach(descriptor: int, sizes: Sequence[int]) -> list[memoryview]:
    """Views of what `share` wrote, which keep it mapped for as long as they live. Closes the descriptor."""
    starts = _starts(sizes)
    length = starts[-2] + sizes[-1]
    flags = mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0)
    address = _libc.mmap(None, length, mmap.PROT_READ | mmap.PROT_WRITE, flags, descriptor, 0)
    os.close(descriptor)
    if address == -1:
        raise OSError(ctypes.get_errno(), "cannot map shared memory")
    # ctypes keeps every array type that it makes, so lengths are rounded to a few.
    block = (ctypes.c_char * (1 << length.bit_length())).from_address(address)
    weakref.finalize(block, _libc.munmap, address, length).atexit = False
    whole = memoryview(block).cast("B")
    return [whole[start : start + size] for start, size in zip(starts, sizes, strict=False)]


def _starts(sizes: Sequence[int]) -> list[int]:
    return list(accumulate((size + -size % ALIGNMENT for size in sizes), initial=0))


def _nameless_file() -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create("tensorgate")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())
