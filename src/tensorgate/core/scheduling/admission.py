"""The queue and the statistics of a servable that schedules its own work, as a language model does."""

from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic
from typing import Any

from tensorgate.core.metrics.stats import Stats
from tensorgate.core.scheduling.queue import Job, JobQueue
from tensorgate.core.scheduling.settings import QueueLimits
from tensorgate.core.servable import Call


class Admission:
    """Admits calls under the limits of any model's queue, and measures them as any model's are measured.

    A call is in the queue from `admit` until its ticket's `running`, and then holds a slot to the end.
    """

    def __init__(self, stats: Stats, limits: QueueLimits, slots: int) -> None:
        self._stats = stats
        self._queue = JobQueue(stats.name, limits)
        stats.add_queue(self._queue)
        stats.slots, stats.streams = slots, 1

    @contextmanager
    def admit(self, request: Any, call: Call) -> Iterator["Ticket"]:
        job, stats = Job(request, call, monotonic(), call.task.size(request)), self._stats
        with stats.lock:
            self._queue.add(job)
        ticket = Ticket(job, self._queue, stats)
        try:
            yield ticket
        finally:
            if ticket.started is not None:
                ticket.running()
            with stats.lock:
                self._queue.discard(job)
                stats.busy_slots -= ticket.started is not None


class Ticket:
    """One admitted call."""

    def __init__(self, job: Job, queue: JobQueue, stats: Stats) -> None:
        self.started: float | None = None
        self._job = job
        self._queue = queue
        self._stats = stats

    def running(self, since: float | None = None) -> None:
        """Say that its work has begun, and has gone on until now. Call it before each result of a stream."""
        now = monotonic()
        if self.started is None:
            self.started = since or now
            with self._stats.lock:
                self._queue.discard(self._job)
                self._stats.busy_slots += 1
                self._stats.batch_rows.add(1)
        self._job.call.ran = (self._job.arrived, self.started, now)
