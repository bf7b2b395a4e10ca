"""Makes a runtime's blocking `run` into a servable, with a bounded queue and batching."""

import asyncio
import math
import threading
from collections.abc import Mapping
from contextlib import suppress
from operator import attrgetter
from queue import Empty, SimpleQueue
from time import monotonic
from typing import Any

from tensorgate.core.metrics.stats import Stats
from tensorgate.core.scheduling.batching import Batcher
from tensorgate.core.scheduling.direct import CHEAP_S, DirectRuns, shapes_of
from tensorgate.core.scheduling.queue import Job, JobQueue, Outcome, WaitQueue
from tensorgate.core.scheduling.settings import HANG_S, QueueLimits
from tensorgate.core.scheduling.steps import LOOP_WAIT_S, Steps, lasting, run_on_loop
from tensorgate.core.scheduling.threads import ThreadPool
from tensorgate.core.scheduling.watchdog import ActiveRuns
from tensorgate.core.servable import NOT_YET_RUN, Call, Description, Runner, Servable
from tensorgate.core.tasks import TENSORS
from tensorgate.core.tensors import Tensors
from tensorgate.errors import DeadlineExceeded, Unavailable

LINGER = 0.1
"""Under heavy load, the share of the last run's time that a slot may wait for as many requests again."""
SPLIT_S = 0.005
"""A slot whose runs are shorter takes all that waits, since a second run would cost more than it saves."""
BEHIND_S = 1.0
"""For this long after a request with a deadline went unanswered, those with time to spare go first,
and newcomers that would have none are refused."""

_CALL = attrgetter("call")


class Model(Servable):
    """One loaded version of a model: its runner, with a bounded queue and a batch policy in front.

    It may be called from any thread and any event loop. Each run holds one of the runner's slots. A caller
    that finds one free runs the model itself if it may block, or if the run is cheap. Any other queues its
    request, and a thread of the pool takes all that fit in a batch.
    """

    can_block = True

    def __init__(
        self,
        runner: Runner,
        batcher: Batcher,
        pool: ThreadPool,
        limits: QueueLimits,
        stats: Stats,
        hang_s: float = HANG_S,
    ) -> None:
        self._runner = runner
        self._batcher = batcher
        self._pool = pool
        self._stats = stats
        self._limits = limits
        self._queue = JobQueue(stats.name, limits)
        stats.add_queue(self._queue)
        self._direct = DirectRuns(runner, batcher, self._claim_slot, self._release_slot)
        self._runs = ActiveRuns(f"model {stats.name!r}", hang_s, pool.watchdog, self._fail_waiting)
        self._lock = stats.lock  # shared, so that a run is counted under the lock that frees its slot
        self._changed = threading.Condition(self._lock)
        self._slots = runner.slots
        self._busy = 0
        self._running_jobs = self._last_batch = 0
        self._last_run_s = self._behind_until = 0.0
        self._under_load = self._closing = False
        self._loop: asyncio.AbstractEventLoop | None = None
        """The server's, if it can drive this model's runs."""

    @property
    def description(self) -> Description:
        return self._runner.description

    @property
    def rows_are_independent(self) -> bool:
        return self._batcher.proven

    def outage(self) -> str | None:
        return self._runs.outage() or self._runner.outage()

    def notes(self) -> Mapping[str, str]:
        return {**self.description.notes, "batching": self._batcher.status, **self._runner.notes()}

    async def infer(self, inputs: Any, call: Call) -> Any:
        if self._batcher.optional and call.task is TENSORS:
            direct = self._direct
            if call.blocking and call.deadline is None and self._claim_slot():
                with self._runs:
                    return direct.run(inputs, call)
            cost = direct.cheap.get(shapes := shapes_of(inputs))
            if cost and (outputs := await direct.run_cheap(inputs, call, shapes, cost)) is not None:
                call.cheap = True
                return outputs

        job, call.batch = self._batcher.job(inputs, call), NOT_YET_RUN
        try:
            outcome = self._block_on(job) if call.blocking else await self._wait_for(job)
        except BaseException:
            with self._lock:
                self._queue.discard(job)
                if call.deadline is not None:
                    self._behind_until = monotonic() + BEHIND_S
            if job.admitted:
                self._batcher.abandon(call)
            raise
        if isinstance(outcome, Exception):
            with self._lock:  # only a part of it may have run
                self._queue.discard(job)
            raise outcome
        return outcome

    def close(self) -> None:
        """A run may outlast the caller that gave up on it. If one has, its thread closes the runner."""
        with self._lock:
            self._closing = True
        self._close_if_idle()

    def _close_if_idle(self) -> None:
        with self._lock:
            if self._busy or not self._slots:
                return
            self._slots = 0
        self._runner.close()

    def _fail_waiting(self, stuck_runs: int, reason: str = "") -> None:
        """With every slot stuck, those who wait would never be answered. Another server may do better."""
        with self._lock:
            jobs = self._queue.clear() if stuck_runs >= self._slots else []
        for job in jobs:
            job.finish(Unavailable(f"{reason or self._runs.reason}, and holds up all others; retry later"))

    def _release_slot(self, *rows_of_runs: int) -> None:
        with self._lock:
            for rows in rows_of_runs:
                self._stats.batch_rows.add(rows)
            more = self._keep_slot()
        if more:
            self._pool.submit(self._run_batch)

    def _wait_for(self, job: Job) -> "asyncio.Future[Outcome]":
        loop = asyncio.get_running_loop()
        future: asyncio.Future[Outcome] = loop.create_future()

        def finish(outcome: Outcome) -> None:
            if lasting.loop is loop:
                _settle(future, outcome)
            else:
                with suppress(RuntimeError):  # the caller's loop has closed
                    loop.call_soon_threadsafe(_settle, future, outcome)

        job.finish = finish
        self._enqueue(job)
        if job.expires:  # a loop's timers may be a millisecond early
            timer = loop.call_later(job.expires - monotonic() + 0.002, self._expire)
            future.add_done_callback(lambda _: timer.cancel())
        return future

    def _block_on(self, job: Job) -> Outcome:
        outcomes: SimpleQueue[Outcome] = SimpleQueue()
        job.finish = outcomes.put
        self._enqueue(job)
        deadline = job.call.deadline
        try:
            return outcomes.get(
                timeout=None
                if deadline is None
                else min(max(0, deadline - monotonic()), threading.TIMEOUT_MAX)
            )
        except Empty:
            raise self._too_late() from None

    def _enqueue(self, job: Job) -> None:
        with self._lock:
            if job.arrived < self._behind_until and self._queue.would_be_late(
                job, self._last_run_s, max(1, self._last_batch * self._slots)
            ):
                raise DeadlineExceeded(f"model {self._stats.name!r} is too far behind to meet the deadline")
            self._queue.add(job)
            job.admitted = True
            self._choose_lanes()
            if self._batcher.max_wait_s or len(self._queue) == self._last_batch:
                self._changed.notify_all()
        if not self._claim_slot():
            return
        if self._runner.steps and (loop := lasting.loop) and not job.call.blocking:
            self._loop = loop
            loop.call_soon(self._use_slot)  # by when the other requests of this turn are in the queue
        else:
            self._pool.submit(self._run_batch)

    def _use_slot(self) -> None:
        """Begin the next run in another process from this thread's loop, if nothing must be waited for."""
        if not self._suits_loop():
            self._pool.submit(self._run_batch)
        elif loop := lasting.loop:
            run_on_loop(self._batch_steps(), loop, self._pool, self._use_slot)
        elif not self._hand_to_loop():
            self._pool.submit(self._run_batch)

    def _suits_loop(self) -> bool:
        return self._batcher.optional and not self._splits() and self._pool.has_cores(self._cores())

    def _splits(self) -> bool:
        """Whether to share the load evenly among the slots, or one batch would leave the other cores idle."""
        if not self._under_load or 0 < self._last_run_s < SPLIT_S:
            return False
        merges_freely = self._batcher.merges and not self._limits.preferred_rows
        return self._runner.in_lanes or (merges_freely and self._runner.threads > 0)

    def _hand_to_loop(self) -> bool:
        """From a thread, give the loop a slot that has more to do. A thread would contend for the GIL."""
        if self._loop and self._last_run_s < LOOP_WAIT_S and self._suits_loop():
            with suppress(RuntimeError):  # it has closed
                self._loop.call_soon_threadsafe(self._use_slot)
                return True
        return False

    def _cores(self) -> int:
        return 1 if self._runner.in_lanes else self._runner.threads

    def _batch_steps(self) -> Steps[bool]:
        with self._pool.cores(self._cores(), wait=False, expected_s=self._last_run_s):
            jobs, started = self._take_batch(), monotonic()
            try:
                outcomes = (yield from self._batcher.steps(jobs)) if jobs else []
            except Exception as error:
                outcomes = [error] * len(jobs)
        more = self._finish(jobs, outcomes, started)
        if self._closing:
            yield None
            self._close_if_idle()
        return more

    def _run_batch(self) -> bool:
        """One step of a slot's loop, on the thread pool. True if the slot has more to do."""
        if self._batcher.max_wait_s:
            self._wait_for_full_batch()
        elif self._splits():
            with self._lock:  # those just answered tend to ask again at once; the first should not run alone
                self._changed.wait_for(
                    lambda: len(self._queue) >= self._last_batch, self._last_run_s * LINGER
                )
        with self._pool.cores(self._cores(), expected_s=self._last_run_s), self._runs:
            jobs = self._take_batch()
            started = monotonic()
            try:
                with self._pool.working_for(map(_CALL, jobs), self._fail_waiting):
                    outcomes = self._batcher.run(jobs) if jobs else []
            except Exception as error:  # a fault of ours must not leave the callers waiting
                outcomes = [error] * len(jobs)
        more = self._finish(jobs, outcomes, started)
        if self._closing:
            self._close_if_idle()
        return more and not self._hand_to_loop()

    def _finish(self, jobs: list[Job], outcomes: list[Outcome], started: float) -> bool:
        """Answer a run's callers. True if its slot has more to do."""
        finished = monotonic()
        with self._lock:
            if rows := [job.rows for job in jobs if job.call.via.infers]:  # a rollout's replays do not count
                self._stats.batch_rows.add(sum(rows))
            self._running_jobs -= len(jobs)
            if jobs:
                self._last_batch, self._last_run_s = len(jobs), finished - started
            self._choose_lanes()
            more = self._keep_slot()
        # A pool thread's time includes waiting for the GIL, so it can show a shape cheap but not costly.
        cheap = self._batcher.optional and self._runner.traits.fixed_work and finished - started <= CHEAP_S
        for job, outcome in zip(jobs, outcomes, strict=True):
            job.call.ran = (job.arrived, started, finished)
            if cheap and job.call.task is TENSORS and not isinstance(outcome, Exception):
                self._direct.cheap.observe(shapes_of(job.inputs), finished - started)
            job.finish(outcome)
        if self._direct.cheap.demoted:
            self._direct.cheap.retry_demoted(finished)
        return more

    def _wait_for_full_batch(self) -> None:
        with self._lock:
            while True:
                batch, has_room = self._queue.next_batch(self._batcher.max_rows)
                if not has_room:
                    return
                left = min(job.arrived for job in batch) + self._batcher.max_wait_s - monotonic()
                if left <= 0:
                    return
                self._changed.wait(left)

    def _expire(self) -> None:
        with self._lock:
            jobs = self._queue.expire(monotonic())
        for job in jobs:
            job.finish(Unavailable(f"Request timeout expired in the queue of model {self._stats.name!r}"))

    def _take_batch(self) -> list[Job]:
        if self._queue.next_expiry < math.inf:
            self._expire()
        with self._lock:
            now = monotonic()
            start = self._queue.first_in_time(now + self._last_run_s) if now < self._behind_until else 0
            share = None
            if self._splits() and self._batcher.optional:  # leave the other slots their shares
                share = math.ceil((len(self._queue) + self._running_jobs) / self._slots)
            jobs = self._batcher.take(self._queue, start, share)
        live = []
        for job in jobs:  # a busy event loop may not yet have withdrawn those that expired
            if job.call.deadline is not None and job.call.deadline <= now:
                self._behind_until = now + BEHIND_S
                job.finish(self._too_late())
            else:
                live.append(job)
        batch = len(live), sum([job.rows for job in live]), now
        for job in live:
            job.call.batch = batch
        with self._lock:
            self._running_jobs += len(live)
        return live

    def _choose_lanes(self) -> None:
        """With the lock held: give each core a run of its own while there is work enough for all of them."""
        runner = self._runner
        if (width := runner.lanes or runner.slots) > 1:
            demand = len(self._queue) + self._running_jobs
            self._under_load = demand >= (width if self._under_load else 2 * width)
            if runner.lanes:
                runner.in_lanes = self._under_load
                self._slots = width if self._under_load else runner.slots

    def _claim_slot(self) -> bool:
        with self._lock:
            if self._busy >= self._slots:
                return False
            self._busy += 1
            self._stats.busy_slots += 1
            return True

    def _keep_slot(self) -> bool:
        """With the lock held: keep a slot if requests are waiting for it, and free it if not."""
        if self._queue and self._busy <= self._slots:
            return True
        self._busy -= 1
        self._stats.busy_slots -= 1
        return False

    def _too_late(self) -> DeadlineExceeded:
        return DeadlineExceeded(f"the deadline passed before model {self._stats.name!r} answered")


def _settle(future: "asyncio.Future[Outcome]", outcome: Outcome) -> None:
    if not future.done():
        future.set_result(outcome)


class ModelWrapper(Servable):
    """The base of a servable that does something of its own before it calls one `Model`."""

    can_block = True

    def __init__(self, model: Servable) -> None:
        self._model = model

    @property
    def description(self) -> Description:
        return self._model.description

    def outage(self) -> str | None:
        return self._model.outage()

    def notes(self) -> Mapping[str, str]:
        return self._model.notes()

    def close(self) -> None:
        self._model.close()


class CompileFirst(ModelWrapper):
    """Keeps a request out of a model's slots while the model is being compiled for its shape."""

    def __init__(self, model: Servable, runner: Runner, waiting: WaitQueue) -> None:
        super().__init__(model)
        self._runner = runner
        self._waiting = waiting

    async def infer(self, inputs: Tensors, call: Call) -> Any:
        prepared = self._runner.prepare(inputs)  # held until the run ends, which keeps what it made
        if prepared is not None:
            began = monotonic()
            await self._waiting.until(prepared, call.task.size(inputs), call)
            call.load_s += monotonic() - began
        return await self._model.infer(inputs, call)
