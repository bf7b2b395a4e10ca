"""Runs the rows of many requests through one network, on the engine's workers."""

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from time import monotonic

import numpy as np

from tensorgate.backends.encoders.backlog import Backlog, Row
from tensorgate.backends.encoders.network import Network
from tensorgate.config.generative import GenerativeSpec
from tensorgate.core.metrics.stats import Stats
from tensorgate.core.scheduling.queue import WaitQueue
from tensorgate.core.scheduling.threads import ThreadPool
from tensorgate.core.scheduling.watchdog import ActiveRuns
from tensorgate.core.servable import Call
from tensorgate.core.tensors import Array
from tensorgate.errors import Internal, Unavailable


@dataclass(slots=True, eq=False)
class _Request:
    rows: Sequence[Array]
    vectors: Array
    missing: int
    started: float = 0.0
    done: Future[None] = field(default_factory=Future)


class Scheduler:
    """A free slot takes whatever waits, so a lone request never waits for company."""

    def __init__(
        self,
        network: Network,
        width: int,
        max_tokens: int,
        spec: GenerativeSpec,
        stats: Stats,
        pool: ThreadPool,
    ) -> None:
        """`width` is the size of a vector, and `max_tokens` that of a batch."""
        self._network = network
        self._width = width
        self._max_tokens = max_tokens
        self._stats = stats
        self._pool = pool
        self._waiting = WaitQueue(stats.name, spec.queue)
        self.runs = ActiveRuns(f"model {stats.name!r}", spec.hang_s, pool.watchdog, self._turn_away)
        self._backlog: Backlog[_Request] = Backlog()
        self._lock = stats.lock
        self._free_slots = network.runner.slots
        self._closing = False

    async def run(self, rows: Sequence[Array], call: Call) -> Array:
        """One vector for each row. A caller that leaves takes its waiting rows along."""
        arrived = monotonic()
        request = _Request(rows, np.empty((len(rows), self._width), np.float32), len(rows))
        with self._lock:
            self._backlog.add(request, [row.shape[1] for row in rows])
            if start := self._free_slots > 0:
                self._free_slots -= 1
                self._stats.busy_slots += 1
        try:
            if start:
                self._pool.submit(self._run_batch)
            held = sum(row.nbytes for row in rows) + request.vectors.nbytes
            await self._waiting.until(request.done, held, call)
        finally:
            with self._lock:
                self._backlog.withdraw(request)
        call.ran = (arrived, request.started, monotonic())
        if not np.isfinite(request.vectors).all():
            raise Internal(f"model {self._stats.name!r} gave numbers that are not finite")
        return request.vectors

    def close(self) -> None:
        """A run may outlast the caller that gave up on it. If one has, its worker closes the runner."""
        with self._lock:
            self._closing = True
            idle = self._free_slots == self._network.runner.slots
        if idle:
            self._network.runner.close()

    def _turn_away(self, stuck_runs: int) -> None:
        with self._lock:
            while stuck_runs >= self._network.runner.slots and (rows := self._backlog.take(0)):
                self._backlog.withdraw(request := rows[0].request)
                if not request.done.done():
                    reason = f"{self.runs.reason}, and holds up all others; retry later"
                    request.done.set_exception(Unavailable(reason))

    def _run_batch(self) -> bool:
        with self._pool.cores(self._network.runner.threads), self.runs:
            with self._lock:
                batch = self._backlog.take(self._max_tokens)
            if batch:
                self._answer(batch)
        with self._lock:
            if self._backlog:
                return True
            self._free_slots += 1
            self._stats.busy_slots -= 1
            last = self._closing and self._free_slots == self._network.runner.slots
        if last:
            self._network.runner.close()
        return False

    def _answer(self, batch: list[Row[_Request]]) -> None:
        started = monotonic()
        try:
            vectors = self._network.run([request.rows[place] for request, place in batch])
            for (request, place), vector in zip(batch, vectors, strict=True):
                request.vectors[place] = vector
        except Exception as error:
            self._fail(batch, error)
            return
        with self._lock:
            self._stats.batch_rows.add(len(batch))
            for request, _ in batch:
                request.started = request.started or started
                request.missing -= 1
                if not request.missing:
                    request.done.set_result(None)

    def _fail(self, batch: list[Row[_Request]], error: Exception) -> None:
        """One row must not fail its neighbours, so each is tried alone."""
        if len(batch) > 1:
            for row in batch:
                self._answer([row])
            return
        with self._lock:
            if not (done := batch[0].request.done).done():
                done.set_exception(error)
