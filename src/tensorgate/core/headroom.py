"""Admission by the memory that there is: ask before a large allocation, and be refused if it would not fit.

Catching `MemoryError` is not enough. A control group's limit kills the process instead, and orjson, simdjson,
msgspec and protobuf crash when an allocation fails.
"""

import logging
import mmap
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic

from tensorgate.core import footprint
from tensorgate.errors import Error, Overloaded, TooLarge

log = logging.getLogger(__name__)

MIB = 2**20
SLOT_BYTES = 8
_FRESH_S = 0.05
_SPARE_ADDRESSES = 32 * MIB
"""For small things, and the stacks of a few more threads."""
_QUIET_S = 5.0


class Headroom:
    """What this process may still take. Any thread may ask.

    Memory that has been written to shows in the system's own counts, so only work in progress is recorded,
    as claims. Reading those counts takes as long as several small calls, so each reading also yields an
    allowance, a small share of what is free, that is handed out without looking.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._claims: dict[int, tuple[int, int]] = {}
        """By thread: the bytes that its work will write to, and those that it will reserve."""
        self._slots, self._own = memoryview(bytearray(SLOT_BYTES)).cast("q"), 0
        """The sum of each process's claims."""
        self._share = self._allowance = 0
        self._stale_at = self._trim_at = self._warn_at = 0.0

    def share(self, descriptor: int, slot: int) -> None:
        """Count the claims of other processes too. Each writes only its own `SLOT_BYTES` of the file."""
        self._slots, self._own = memoryview(mmap.mmap(descriptor, 0)).cast("q"), slot
        self._publish()

    def is_ample(self, size: int) -> bool:
        """Whether so little is asked that a closer estimate is not worth making."""
        if size <= MIB:
            return True
        self.take(0)  # which renews a stale reading
        return size <= self._share

    def take(self, size: int, reserved: int = 0) -> None:
        """Raise unless `size` more bytes fit, with `reserved` more that are allocated and never written to.

        Within a `claim`, others are kept from that memory until the block ends.
        """
        before = self._claims.get(thread := threading.get_ident())
        if before is not None and (size > before[0] or reserved > before[1]):
            with self._lock:  # before looking, so that of two processes that ask at once, one sees the other
                self._claims[thread] = (max(size, before[0]), max(reserved, before[1]))
                self._publish()
        self._allowance -= size + reserved
        if self._allowance < 0 or monotonic() > self._stale_at:
            self._check(thread, size, size + reserved)

    def fill(self, size: int) -> None:
        """`take`, for writing to memory that has been allocated already."""
        self._allowance -= size
        if self._allowance < 0 or monotonic() > self._stale_at:
            self._check(threading.get_ident(), size, 0)

    @contextmanager
    def claim(self, size: int = 0, reserved: int = 0) -> Iterator[None]:
        """`take`, for work that lasts long enough for another thread or process to ask. It must not await."""
        thread = threading.get_ident()
        with self._lock:
            is_outermost = thread not in self._claims
            self._claims.setdefault(thread, (0, 0))
        try:
            if size:
                self.take(size, reserved)
            yield
        finally:
            if is_outermost:
                with self._lock:
                    del self._claims[thread]
                    self._publish()

    def _publish(self) -> None:
        self._slots[self._own] = sum(size for size, _ in self._claims.values())

    def _check(self, thread: int, written: int, allocated: int) -> None:
        need, now = written + written // 8, monotonic()
        free, addresses = self._measure(thread)
        if (need > free or allocated > addresses) and now > self._trim_at:
            self._trim_at = now + 1
            footprint.allocator.trim()
            free, addresses = self._measure(thread)
        room = min(free - need, addresses - allocated)
        self._share = min(room // (8 * len(self._slots)), 1024 * MIB)
        self._allowance = self._share // 4
        self._stale_at = now + _FRESH_S
        if room < 0:
            raise self._refusal(*((need, free) if need > free else (allocated, addresses)))

    def _measure(self, thread: int) -> tuple[int, int]:
        """The memory and the addresses that are left, beside others' claims and a margin for small things."""
        with self._lock:
            claimed = sum(self._slots) - self._claims.get(thread, (0, 0))[0]
            reserved = sum(sum(claim) for other, claim in self._claims.items() if other != thread)
        margin = min(max(footprint.total_bytes() // 64, 8 * MIB), 64 * MIB)
        return (
            max(0, footprint.available_bytes() - claimed - margin),
            max(0, footprint.addressable_bytes() - reserved - _SPARE_ADDRESSES),
        )

    def _refusal(self, need: int, free: int) -> Error:
        amounts = f"a step needs about {need // MIB + 1} MiB, and {free // MIB} are free"
        if (now := monotonic()) > self._warn_at:
            self._warn_at = now + _QUIET_S
            log.warning("refusing calls for lack of memory: %s", amounts)
        text = f"the server has too little free memory for this call: {amounts}; make it smaller"
        return TooLarge(text) if need > footprint.total_bytes() else Overloaded(f"{text}, or retry later")


headroom = Headroom()
