"""Process-wide settings that suit a server. An application that embeds the engine keeps its own."""

import ctypes
import gc
import platform
import sys

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def tune_process() -> None:
    """Call once start-up is over."""
    gc.freeze()  # what start-up made lives on, so collections need not look at it again
    gc.set_threshold(10_000)  # above what the calls in flight hold, which reference counts free anyway
    # The event loop gives up the GIL at every run, and a busy thread would then keep it for the default 5 ms.
    sys.setswitchinterval(0.0005)
    if platform.libc_ver()[0] == "glibc":
        # Keep a large request's buffers for the next one, which would otherwise fault every page in again.
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
        libc.mallopt(_M_TRIM_THRESHOLD, 128 * 2**20)
