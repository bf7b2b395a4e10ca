"""Process-wide settings that suit a server. An application that embeds the engine keeps its own."""

import gc
import sys

from tensorgate.core.footprint import KEPT_BYTES, allocator, total_bytes


def tune_process() -> None:
    """Call once start-up is over."""
    gc.freeze()  # what start-up made lives on, so collections need not look at it again
    gc.set_threshold(10_000)  # above what the calls in flight hold, which reference counts free anyway
    # The event loop gives up the GIL at every run, and a busy thread would then keep it for the default 5 ms.
    sys.setswitchinterval(0.0005)
    allocator.keep_buffers(min(KEPT_BYTES, total_bytes() // 32))
