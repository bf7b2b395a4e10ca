"""Where calls wait before they reach a model's own queue, within the same limits."""

import asyncio
import threading
from concurrent.futures import Future, wait
from contextlib import suppress
from time import monotonic
from typing import Any

from tensorgate.core.scheduling.queue import Job, JobQueue
from tensorgate.core.scheduling.settings import QueueLimits
from tensorgate.core.servable import Call
from tensorgate.errors import DeadlineExceeded


class WaitingRoom:
    """Safe to use from any thread and any event loop."""

    def __init__(self, name: str, limits: QueueLimits) -> None:
        self._name = name
        self._lock = threading.Lock()
        self._waiting = JobQueue(name, limits)

    async def until(self, future: Future[Any], size: int, call: Call) -> None:
        """Return when the future is done, or raise its error. A caller that leaves does not cancel it."""
        if not future.done():
            job = Job(None, call, size=size)
            with self._lock:
                self._waiting.add(job)
            try:
                if not call.blocking:
                    await _event_for(future).wait()
                elif not wait([future], call.deadline and max(0, call.deadline - monotonic())).done:
                    raise DeadlineExceeded(f"the deadline passed before model {self._name!r} answered")
            finally:
                with self._lock:
                    self._waiting.discard(job)
        future.result()


def _event_for(future: Future[Any]) -> asyncio.Event:
    loop, event = asyncio.get_running_loop(), asyncio.Event()

    def wake(_: object) -> None:
        with suppress(RuntimeError):  # the caller's loop has closed
            loop.call_soon_threadsafe(event.set)

    future.add_done_callback(wake)
    return event
