"""What the server remembers between calls for its clients, such as the responses that a chat builds on."""

import threading
from collections import OrderedDict
from collections.abc import Callable
from time import monotonic
from typing import Protocol

from tensorgate.core import footprint

MAX_ENTRIES = 10_000
MAX_BYTES = 256 * 2**20
MAX_AGE_S = 24 * 3600.0


class Store(Protocol):
    """Bytes by key, in one place for all the processes that answer requests. It may forget any of them."""

    async def put(self, key: str, value: bytes) -> bool:
        """False if the value is too large to keep."""

    async def get(self, key: str) -> bytes | None: ...

    async def delete(self, key: str) -> bool:
        """Whether it was there."""


class ExpiringStore(Store):
    """A store in this process's memory. Beyond its limits on count, bytes and age, the oldest entries go."""

    def __init__(
        self, entries: int = MAX_ENTRIES, size: int | None = None, clock: Callable[[], float] = monotonic
    ) -> None:
        self._max_entries, self._max_bytes, self._clock = entries, size, clock
        self._lock = threading.Lock()
        self._entries: OrderedDict[str, tuple[float, bytes]] = OrderedDict()
        self._bytes = 0

    async def put(self, key: str, value: bytes) -> bool:
        limit = self._max_bytes or min(MAX_BYTES, footprint.total_bytes() // 16)
        if len(value) > limit // 2:
            return False
        with self._lock:
            self._remove(key)
            self._expire()
            while len(self._entries) >= self._max_entries or self._bytes + len(value) > limit:
                self._remove(next(iter(self._entries)))
            self._entries[key] = self._clock(), value
            self._bytes += len(value)
        return True

    async def get(self, key: str) -> bytes | None:
        with self._lock:
            self._expire()
            return self._entries[key][1] if key in self._entries else None

    async def delete(self, key: str) -> bool:
        with self._lock:
            self._expire()
            return self._remove(key)

    def _expire(self) -> None:
        before = self._clock() - MAX_AGE_S
        while self._entries and self._entries[oldest := next(iter(self._entries))][0] <= before:
            self._remove(oldest)

    def _remove(self, key: str) -> bool:
        if entry := self._entries.pop(key, None):
            self._bytes -= len(entry[1])
        return entry is not None
