"""Notices runs that do not end. A thread cannot be killed, so all we can do is say so and work around it."""

import logging
import sys
import threading
import traceback
from collections.abc import Callable
from threading import get_ident
from time import monotonic

log = logging.getLogger(__name__)

TICK_S = 0.25


class ActiveRuns:
    """The runs of one servable that are in progress, each in a `with` block on a thread of its own.

    A run that lasts over `hang_s` is stuck: the log shows where, and `outage` reports it until it ends.
    """

    def __init__(
        self, name: str, hang_s: float, watchdog: "Watchdog", on_stuck: Callable[[int], None] | None = None
    ) -> None:
        """`on_stuck` is told how many runs are stuck, at every tick for as long as any is."""
        self.name = name
        self.reason = f"a run of {name} has lasted over {hang_s:g} s"
        self.on_stuck = on_stuck
        self.began: dict[int, float] = {}
        """By thread."""
        self.watched = False
        self._hang_s = hang_s
        self._watchdog = watchdog

    def __enter__(self) -> None:
        self.began[get_ident()] = monotonic()
        if not self.watched:
            self._watchdog.watch(self)

    def __exit__(self, *_: object) -> None:
        del self.began[get_ident()]

    def stuck(self) -> list[tuple[int, float]]:
        """The thread and the start of each run that has lasted too long."""
        cutoff = monotonic() - self._hang_s
        return [(thread, began) for thread, began in self.began.copy().items() if began < cutoff]

    def outage(self) -> str | None:
        return self.reason if self.began and self.stuck() else None


class Watchdog:
    """The one thread that looks for stuck runs. It starts with the first run, and sleeps while none is on."""

    def __init__(self, on_count: Callable[[int], None]) -> None:
        """`on_count` is told how many threads are stuck in all, whenever that changes."""
        self._on_count = on_count
        self._changed = threading.Condition()
        self._watched: dict[ActiveRuns, list[tuple[int, float]]] = {}
        """With those that were stuck at the last tick."""
        self._thread: threading.Thread | None = None
        self._closed = False

    def watch(self, runs: ActiveRuns) -> None:
        with self._changed:
            runs.watched = True
            self._watched.setdefault(runs, [])
            if not (self._thread or self._closed):
                self._thread = threading.Thread(target=self._loop, name="tensorgate-watchdog", daemon=True)
                self._thread.start()
            self._changed.notify()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
        if self._thread:
            self._thread.join()

    def _loop(self) -> None:
        count = 0
        while self._next_tick():
            if count != (count := sum(map(self._inspect, list(self._watched)))):
                self._on_count(count)

    def _next_tick(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._watched or self._closed)
            return not self._changed.wait_for(lambda: self._closed, TICK_S)

    def _inspect(self, runs: ActiveRuns) -> int:
        before, stuck = self._watched[runs], runs.stuck()
        for thread, _ in set(stuck).difference(before):
            frame = sys._current_frames().get(thread)
            stack = "".join(traceback.format_stack(frame)) if frame else ""
            log.error("%s, so it is not ready; the run is at:\n%s", runs.reason, stack.rstrip())
        if before and not stuck:
            log.info("no run of %s is stuck any more", runs.name)
        if stuck and runs.on_stuck:
            runs.on_stuck(len(stuck))
        with self._changed:
            self._watched[runs] = stuck
            # First, so that a run which begins just now is either seen or reports itself.
            runs.watched = False
            if runs.began or stuck:
                runs.watched = True
            else:
                del self._watched[runs]
        return len(stuck)
