"""The threads that run asynchronous calls and then their callbacks."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from tensorgate.capi.status import NOT_RUNNING, Refusal, Status

THREADS = 32
"""Started as they are needed. Each waits for one call, so this is also the most that a batch can join."""
MAX_PENDING = 1024
"""A caller that would exceed this waits, as it does for a free slot in OVMS."""


class Callbacks:
    def __init__(self) -> None:
        self._inside = threading.local()
        self._pool = ThreadPoolExecutor(THREADS, "tensorgate-callback", setattr, (self._inside, "yes", True))
        self._changed = threading.Condition()
        self._pending = 0
        self._closed = False

    @property
    def is_caller(self) -> bool:
        """Whether this thread is one of ours, which must never wait for its own work to end."""
        return hasattr(self._inside, "yes")

    def submit(self, work: Callable[[], None]) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._pending < MAX_PENDING or self._closed or self.is_caller)
            if self._closed:
                raise Refusal(Status.SERVER_NOT_READY, NOT_RUNNING)
            self._pool.submit(self._run, work)
            self._pending += 1

    def close(self) -> None:
        """Refuse new work, and finish what was accepted."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        self._pool.shutdown(wait=not self.is_caller)

    def _run(self, work: Callable[[], None]) -> None:
        try:
            work()
        finally:
            with self._changed:
                self._pending -= 1
                self._changed.notify()
