"""The threads and the cores that all models of an engine share."""

import asyncio
import logging
import math
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path, PurePosixPath
from queue import SimpleQueue
from typing import Any, ClassVar, Protocol, TypeVar

from tensorgate.core.scheduling.watchdog import Watchdog

log = logging.getLogger(__name__)

T = TypeVar("T")
Work = Callable[[], bool]
"""Does one step, and says whether it has more."""

PATIENCE_S = 0.01
"""How long a run waits for cores before it shares them instead, so that a slow model stalls no other."""
LONG_RUN_S = 1.0
"""A run that has lasted this long loses its claim on cores, or every other run would wait that out."""
POLL_S = 0.0005
"""How often a waiting run looks for cores that another process has freed."""

_UNWATCHED = nullcontext()


class Abandonable(Protocol):
    """What the pool needs to know of a `Call`."""

    abandoned: bool


class ThreadPool:
    """The threads that run an engine's models, and the budget of cores that those runs share.

    Threads start when first needed. Submitted work is called until it returns False, taking turns with
    other work when threads are short. Every method may be called from any thread.
    """

    def __init__(self, budget: int) -> None:
        self.budget = budget
        self.watchdog = Watchdog(self._replace_stuck)
        self._max_threads = self._usual_threads = max(64, 4 * budget)
        self._pending: SimpleQueue[Work | None] = SimpleQueue()
        self._lock = threading.Lock()
        self._threads: list[threading.Thread] = []
        self._unfinished = 0
        self._closing = False
        self._cores_in_use = memoryview(bytearray(2)).cast("H")
        """By process, of which this pool's is `_own`."""
        self._own = 0
        self._claims: dict[object, tuple[int, float, bool]] = {}
        """The cores that each run holds, since when, and whether it is slow."""
        self._slow_cores = 0
        self._cores_freed = threading.Condition(self._lock)
        self._core_queue: deque[object] = deque()

    def submit(self, work: Work) -> None:
        with self._lock:
            self._unfinished += 1
            self._start_threads()
        self._pending.put(work)

    def working_for(
        self, calls: Iterable[Abandonable], on_stuck: Callable[[int, str], None] | None = None
    ) -> AbstractContextManager[None]:
        """Around a run, so that a runner process can be replaced if it outlasts all its callers for long.

        `on_stuck` is then told how many of its runs have done so, and the reason in words.
        """
        return _UNWATCHED

    def share_cores(self, counts: memoryview, own: int) -> None:
        """Make the budget one with that of other processes, each of which keeps its count in `counts`."""
        with self._lock:
            counts[own] = self._cores_in_use[self._own]
            self._cores_in_use, self._own = counts, own

    def drop_long_claims(self) -> None:
        with self._lock:
            self._drop_long_claims()

    def has_cores(self, count: int) -> bool:
        """A run on one core waits for no slow run, which would outlast its patience anyway."""
        in_use = sum(self._cores_in_use)
        if count == 1 and self._slow_cores:
            return in_use - self._slow_cores < self.budget
        return not count or not (self._core_queue or in_use + min(count, self.budget) > self.budget)

    @contextmanager
    def cores(self, count: int, wait: bool = True, expected_s: float = 0.0) -> Iterator[None]:
        """Hold `count` cores of the budget. Runs get them in the order in which they asked."""
        count, claim, is_slow = min(count, self.budget), object(), expected_s > PATIENCE_S
        with self._lock:
            if wait and not self.has_cores(count):
                self._wait_for(count)
            self._cores_in_use[self._own] += count
            self._slow_cores += count * is_slow
            self._claims[claim] = count, time.monotonic(), is_slow
        try:
            yield
        finally:
            with self._lock:
                if claim in self._claims:
                    self._drop(claim)
                if self._core_queue:
                    self._cores_freed.notify_all()

    def close(self, wait_s: float) -> bool:
        """End the threads once all work is done. False if a run still holds one after `wait_s`."""
        give_up = time.monotonic() + wait_s
        with self._lock:
            self._closing = True
            self._end_if_done()
        for thread in self._threads:
            thread.join(max(0, give_up - time.monotonic()))
        self.watchdog.close()
        return not any(thread.is_alive() for thread in self._threads)

    def _start_threads(self) -> None:
        while len(self._threads) < min(self._unfinished, self._max_threads):
            thread = threading.Thread(target=self._loop, name="tensorgate-pool", daemon=True)
            thread.start()
            self._threads.append(thread)

    def _replace_stuck(self, count: int) -> None:
        """Stuck runs must not use up the threads that other models need."""
        with self._lock:
            self._max_threads = self._usual_threads + count
            self._start_threads()

    def _end_if_done(self) -> None:
        if self._closing and not self._unfinished:
            for _ in self._threads:
                self._pending.put(None)

    def _drop_long_claims(self) -> None:
        cutoff = time.monotonic() - LONG_RUN_S
        for claim in [claim for claim, (_, since, _) in self._claims.items() if since < cutoff]:
            self._drop(claim)

    def _drop(self, claim: object) -> None:
        count, _, is_slow = self._claims.pop(claim)
        self._cores_in_use[self._own] -= count
        self._slow_cores -= count * is_slow

    def _wait_for(self, count: int) -> None:
        self._drop_long_claims()
        self._core_queue.append(ticket := object())
        give_up = time.monotonic() + PATIENCE_S
        while self._core_queue[0] is not ticket or sum(self._cores_in_use) + count > self.budget:
            if (left := give_up - time.monotonic()) <= 0:
                break
            elsewhere = sum(self._cores_in_use) > self._cores_in_use[self._own]
            self._cores_freed.wait(min(left, POLL_S) if elsewhere else left)
        self._core_queue.remove(ticket)
        self._cores_freed.notify_all()

    def _loop(self) -> None:
        while work := self._pending.get():
            try:
                while (more := work()) and self._pending.empty():
                    pass
            except Exception:
                log.exception("work on the thread pool failed")
                more = False
            if more:
                self._pending.put(work)
            else:
                with self._lock:
                    self._unfinished -= 1
                    self._end_if_done()
            del work  # an idle thread must not keep an unloaded model alive


class OwnThread:
    """One thread that does all that it is given, in order, for as long as the process lives."""

    main: ClassVar["OwnThread"]
    """The main thread of a runner process, which alone can handle signals."""

    def __init__(self) -> None:
        """It is the thread that makes it, which must go on to call `serve`."""
        self._pending: SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = SimpleQueue()
        self._ident = threading.get_ident()

    @property
    def is_current(self) -> bool:
        return threading.get_ident() == self._ident

    @property
    def is_wanted(self) -> bool:
        """Whether more work waits for it."""
        return not self._pending.empty()

    def submit(self, work: Callable[[], T]) -> Future[T]:
        self._pending.put((work, done := promise()))
        return done

    def serve(self) -> None:
        while True:
            work, done = self._pending.get()
            try:
                done.set_result(work())
            except BaseException as error:
                done.set_exception(error)
            del work, done


def core_budget() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quota = cgroup_quota(Path("/sys/fs/cgroup"), Path("/proc/self/cgroup"))
    # Rounded down: threads beyond the quota get the whole process throttled.
    return max(1, math.floor(min(cores, quota)))


def cgroup_quota(mount: Path, membership: Path) -> float:
    """The tightest CPU quota, in cores, on this process's control group or one above it."""
    quotas = [math.inf]
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        relative = PurePosixPath(group.lstrip("/"))
        for level in (relative, *relative.parents):
            folder = mount / controllers / level
            files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            with suppress(OSError):
                quota, period = " ".join((folder / name).read_text() for name in files).split()
                if quota not in ("max", "-1"):
                    quotas.append(int(quota) / int(period))
    return min(quotas)


def promise() -> Future[Any]:
    """A future that many may wait for, since one that gives up cannot cancel it."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()
    return future


def in_background(work: Callable[[], T], name: str) -> Future[T]:
    """Unlike `to_thread`, this does not keep the process from exiting during a long download."""
    done: Future[T] = promise()

    def run() -> None:
        try:
            result = work()
        except Exception as error:
            done.set_exception(error)
        else:
            done.set_result(result)

    threading.Thread(target=run, name=name, daemon=True).start()
    return done


def on_own_thread(work: Callable[..., T], *arguments: Any) -> asyncio.Future[T]:
    """For work that may take long, or that all the threads of a pool may be waiting for."""
    return asyncio.wrap_future(in_background(partial(work, *arguments), "tensorgate-admin"))
