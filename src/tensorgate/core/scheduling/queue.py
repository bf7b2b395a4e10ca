"""The bounded queues in which requests wait for a model."""

import asyncio
import math
import threading
from bisect import bisect_left, bisect_right, insort
from collections.abc import Callable, Hashable
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass
from time import monotonic
from typing import Any

from tensorgate.core.scheduling.settings import Priorities, QueueLimits
from tensorgate.core.servable import Call
from tensorgate.errors import Code, DeadlineExceeded, Overloaded

MAX_BATCH_BYTES = 64 * 2**20
MAX_LIST_BYTES = 2**20
LOOKAHEAD = 1024
"""How far down the queue to look for requests to join, which bounds the cost of one batch."""
_LAST = 2**64

Outcome = Any
"""A result, or the exception that takes its place."""


@dataclass(slots=True, eq=False)
class Job:
    """A request that waits for a model, or the part of one that a batch policy has taken for a run."""

    inputs: Any
    """The request, in the form that the model's batch policy gave it."""
    call: Call
    arrived: float = 0.0
    size: int = 0
    """In bytes."""
    rows: int = 1
    key: Hashable | None = None
    """Jobs with equal keys can share a run. None runs alone."""
    finish: Callable[[Outcome], None] = lambda outcome: None
    admitted: bool = False
    """Whether a model has taken it on, so that it may be running."""
    level: int = 0
    """Set by the queue: its priority there."""
    expires: float | None = None
    """Set by the queue: when it will have waited too long."""
    delayed: bool = False


class JobQueue:
    """A model's waiting jobs, ordered by priority and then by arrival.

    `add` raises `Overloaded` beyond the limits, and is the one place where any model refuses a call for lack
    of room. The queue has no lock and no clock: its owner brings both.
    """

    def __init__(self, name: str, limits: QueueLimits, unit: str = "requests") -> None:
        self._name = name
        self._limits = limits
        self._unit = unit
        self._jobs: list[Job] = []
        self._bytes = 0
        self.next_expiry = math.inf

    def __len__(self) -> int:
        return len(self._jobs)

    def add(self, job: Job) -> None:
        if len(self._jobs) >= self._limits.requests:
            raise self._full(f"{self._limits.requests} {self._unit}")
        if self._jobs and self._bytes + job.size > self._limits.bytes:
            raise self._full(f"{self._limits.bytes} bytes")
        job.level = job.call.priority
        if self._limits.priorities:
            self._apply_policy(job, self._limits.priorities)
        insort(self._jobs, job, key=rank)
        self._bytes += job.size

    def expire(self, now: float) -> list[Job]:
        """Delay those that have waited too long, or remove them. It returns the latter, to be refused."""
        if now < self.next_expiry or not (priorities := self._limits.priorities):
            return []
        refused = []
        for job in self._jobs:
            if job.expires is not None and job.expires <= now:
                job.expires = None
                job.delayed = priorities.policies.get(job.level, priorities.policy).delays
                refused += [] if job.delayed else [job]
        self.remove(refused)
        self._jobs.sort(key=rank)
        self.next_expiry = min((job.expires for job in self._jobs if job.expires), default=math.inf)
        return refused

    def discard(self, job: Job) -> None:
        if job in self._jobs:
            self.remove([job])

    def remove(self, jobs: list[Job]) -> None:
        for job in jobs:
            self._jobs.remove(job)
            self._bytes -= job.size

    def move_to_back(self, job: Job) -> None:
        """Put it behind the others of its priority."""
        self._jobs.remove(job)
        insort(self._jobs, job, key=rank)

    def after(self, start: int) -> list[Job]:
        """The job at `start`, and those behind it that may share its batch."""
        return self._jobs[start : start + LOOKAHEAD]

    def clear(self) -> list[Job]:
        jobs, self._jobs, self._bytes = self._jobs, [], 0
        return jobs

    def first_in_time(self, ends: float) -> int:
        """Where to start when deadlines are being missed, given that a run would end at `ends`.

        Under overload the oldest job is always about to expire, so serving in order would answer nobody.
        This is the oldest that would be answered in the first half of its time, or else the newest.
        """
        for place, job in enumerate(self._jobs):
            if job.level != self._jobs[0].level:
                return place - 1
            if job.call.deadline is None or ends <= (job.arrived + job.call.deadline) / 2:
                return place
        return len(self._jobs) - 1

    def would_be_late(self, job: Job, run_s: float, jobs_per_run: int) -> bool:
        """Whether a newcomer would only be passed over, because of the jobs that are in time ahead of it."""
        job.level = self._level(job.call)
        if job.call.deadline is None or not self._jobs or rank(job) < rank(self._jobs[-1]):
            return False
        runs_ahead = (len(self._jobs) - self.first_in_time(job.arrived + run_s)) // jobs_per_run
        # With less than two runs waiting, refusing could leave the model idle.
        return runs_ahead > 1 and (runs_ahead + 1) * run_s > (job.call.deadline - job.arrived) / 2

    def next_batch(self, max_rows: int, start: int = 0) -> tuple[list[Job], bool]:
        """The job at `start` with later ones that can join it, and whether that batch has room for more."""
        if not self._jobs:
            return [], False
        first = self._jobs[start]
        batch, rows, size = [first], first.rows, first.size
        if first.key is None:
            return batch, False
        preferred, has_room = self._limits.preferred_rows, True
        enough = int(rows in preferred)
        for job in self._jobs[start + 1 : start + LOOKAHEAD]:
            if job.key == first.key:
                if rows + job.rows > max_rows or size + job.size > MAX_BATCH_BYTES:
                    has_room = False
                    break
                batch.append(job)
                rows += job.rows
                size += job.size
                if rows in preferred:
                    enough = len(batch)
        if enough and rows < max_rows:
            return batch[:enough], False
        return batch, has_room and rows < max_rows

    def next_list(self, count: int, start: int = 0) -> list[Job]:
        """The job at `start` and those right behind it that may follow it on one slot, unmerged."""
        jobs: list[Job] = []
        size = 0
        for job in self._jobs[start : start + count]:
            size += job.size
            if jobs and (
                size > MAX_LIST_BYTES or job.call.suspect or job.call.process != jobs[0].call.process
            ):
                break
            jobs.append(job)
            if job.call.suspect:
                break
        return jobs

    def _level(self, call: Call) -> int:
        priorities = self._limits.priorities
        return (
            priorities.default if priorities and not 0 < call.priority <= priorities.levels else call.priority
        )

    def _apply_policy(self, job: Job, priorities: Priorities) -> None:
        job.level = self._level(job.call)
        policy, first = priorities.policies.get(job.level, priorities.policy), rank(job)
        waiting = bisect_right(self._jobs, first + 1, key=rank) - bisect_left(self._jobs, first, key=rank)
        if 0 < policy.requests <= waiting:
            full = self._full(f"{policy.requests} {self._unit}")
            full.code = Code.UNAVAILABLE  # as Triton, whose policy this is, answers
            raise full
        if policy.timeout_s:
            own = job.call.timeout.seconds if job.call.timeout and policy.overridable else math.inf
            job.expires = job.arrived + min(policy.timeout_s, own)
            self.next_expiry = min(self.next_expiry, job.expires)

    def _full(self, limit: str) -> Overloaded:
        return Overloaded(f"the queue of model {self._name!r} is at its limit of {limit}; retry later")


def rank(job: Job) -> int:
    """Lower ranks are served first."""
    return 2 * (job.level or _LAST) + job.delayed


class WaitQueue:
    """Holds calls that wait for something before they reach a model's queue, such as a load.

    It has the limits of that queue, and may be used from any thread and any event loop.
    """

    def __init__(self, name: str, limits: QueueLimits) -> None:
        self._name = name
        self._lock = threading.Lock()
        self._waiting = JobQueue(name, limits)

    async def until(self, future: Future[Any], size: int, call: Call, give_up: float | None = None) -> None:
        """Return when the future is done, or raise its error. A caller that leaves does not cancel it.

        `give_up` is a deadline for this wait alone.
        """
        if not future.done():
            job = Job(None, call, size=size)
            with self._lock:
                self._waiting.add(job)
            try:
                if call.blocking:
                    limit = min(filter(None, (call.deadline, give_up)), default=None)
                    wait([future], limit and min(max(0, limit - monotonic()), threading.TIMEOUT_MAX))
                else:
                    with suppress(TimeoutError):
                        async with asyncio.timeout(give_up and give_up - monotonic()):
                            await _event_for(future).wait()
                if not future.done():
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
