"""The threads and the cores that all models of an engine share."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from queue import SimpleQueue

from tensorgate.core.scheduling.watchdog import Watchdog

log = logging.getLogger(__name__)

Task = Callable[[], bool]
"""Does one piece of work, and says whether it has more."""

PATIENCE_S = 0.01
"""How long a run waits for cores before it shares them instead, so that a slow model stalls no other."""
LONG_RUN_S = 1.0
"""A run that has lasted this long loses its claim on cores, or every other run would wait that out."""


class Workers:
    """Threads start when first needed, and tasks with more to do take turns on them."""

    def __init__(self, budget: int) -> None:
        self.budget = budget
        self.watchdog = Watchdog(self._replace_stuck)
        self._max_threads = self._usual_threads = max(64, 4 * budget)
        self._tasks: SimpleQueue[Task | None] = SimpleQueue()
        self._lock = threading.Lock()
        self._threads: list[threading.Thread] = []
        self._unfinished = 0
        self._closing = False
        self._cores_in_use = 0
        self._claims: dict[int, tuple[int, float]] = {}
        """By thread, the cores that it holds and since when."""
        self._cores_freed = threading.Condition(self._lock)
        self._line: deque[object] = deque()

    def submit(self, task: Task) -> None:
        with self._lock:
            self._unfinished += 1
            self._hire()
        self._tasks.put(task)

    @contextmanager
    def cores(self, count: int) -> Iterator[None]:
        """Hold `count` cores of the budget. Runs get them in the order in which they asked."""
        count, thread = min(count, self.budget), threading.get_ident()
        with self._lock:
            if count and (self._line or self._cores_in_use + count > self.budget):
                self._wait_for(count)
            self._cores_in_use += count
            self._claims[thread] = count, time.monotonic()
        try:
            yield
        finally:
            with self._lock:
                if self._claims.pop(thread, None):
                    self._cores_in_use -= count
                if self._line:
                    self._cores_freed.notify_all()

    def close(self, wait_s: float) -> bool:
        """End the threads once all tasks are done. False if a run still holds one after `wait_s`."""
        give_up = time.monotonic() + wait_s
        with self._lock:
            self._closing = True
            self._end_if_done()
        for thread in self._threads:
            thread.join(max(0, give_up - time.monotonic()))
        self.watchdog.close()
        return not any(thread.is_alive() for thread in self._threads)

    def _hire(self) -> None:
        while len(self._threads) < min(self._unfinished, self._max_threads):
            thread = threading.Thread(target=self._work, name="tensorgate-worker", daemon=True)
            thread.start()
            self._threads.append(thread)

    def _replace_stuck(self, count: int) -> None:
        """Stuck runs must not use up the threads that other models need."""
        with self._lock:
            self._max_threads = self._usual_threads + count
            self._hire()

    def _end_if_done(self) -> None:
        if self._closing and not self._unfinished:
            for _ in self._threads:
                self._tasks.put(None)

    def _wait_for(self, count: int) -> None:
        cutoff = time.monotonic() - LONG_RUN_S
        for thread in [thread for thread, (_, since) in self._claims.items() if since < cutoff]:
            self._cores_in_use -= self._claims.pop(thread)[0]
        self._line.append(ticket := object())
        self._cores_freed.wait_for(
            lambda: self._line[0] is ticket and self._cores_in_use + count <= self.budget, PATIENCE_S
        )
        self._line.remove(ticket)
        self._cores_freed.notify_all()

    def _work(self) -> None:
        while task := self._tasks.get():
            try:
                while (more := task()) and self._tasks.empty():
                    pass
            except Exception:
                log.exception("a worker's task failed")
                more = False
            if more:
                self._tasks.put(task)
            else:
                with self._lock:
                    self._unfinished -= 1
                    self._end_if_done()
            del task  # an idle thread must not keep an unloaded model alive
