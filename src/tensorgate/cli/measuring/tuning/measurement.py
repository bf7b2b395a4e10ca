"""One candidate, loaded in an engine of its own and called as a server calls it."""

import asyncio
import math
import time
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from tensorgate.cli.measuring.load import Done, Failure, with_callers
from tensorgate.config.specs import FixedSource, ModelSpec
from tensorgate.core.scheduling.model import Model
from tensorgate.core.servable import Call
from tensorgate.core.tasks import TENSORS, Task
from tensorgate.engine import ServerCore
from tensorgate.errors import ConfigError, code_of

PATIENCE_S = 600.0
HEADROOM = 0.9
"""Of the limit on p99, to aim at."""


class Goal(NamedTuple):
    """The highest rate with this many calls in flight, or with as many of them as keep p99 within a limit."""

    in_flight: int = 32
    p99_ms: float = math.inf

    def score(self, reading: "Measurement") -> float:
        # Squared, so that more calls in flight cannot buy back what they add to the wait.
        return reading.rate * min(1.0, self.p99_ms / reading.p99_ms) ** 2

    def next_in_flight(self, reading: "Measurement") -> int:
        """In a busy model, waits grow in step with the calls in flight."""
        suited = reading.in_flight * min(4.0, HEADROOM * self.p99_ms / reading.p99_ms)
        return self.in_flight if self.p99_ms == math.inf else max(1, min(self.in_flight, int(suited)))


class Measurement(NamedTuple):
    in_flight: int
    rate: float
    p50_ms: float
    p99_ms: float


def typical(readings: Sequence[Measurement]) -> Measurement:
    in_flight, *others = map(median, zip(*readings, strict=True))
    return Measurement(int(in_flight), *others)


class LoadedCandidate:
    """A model with one choice of settings, in a server of its own. Raises an `Error` if it cannot load."""

    task: Task[Any, Any] = TENSORS
    """What it is called for."""

    def __init__(self, spec: ModelSpec, cores: int) -> None:
        self._name = spec.name
        paths: dict[int, Path] = {}
        self._engine = ServerCore(
            FixedSource(spec),
            poll_seconds=0,
            threads=cores,
            warm_up=lambda _, path, __, stats: paths.update({stats.version: path or Path()}),
        )
        self._tasks: set[asyncio.Task[None]] = set()
        try:
            self._engine.start()
            if problems := self._engine.repository.problems():
                raise problems[0]
            with self._engine.lease(self._name) as lease:
                self.description, self.version = lease.description, lease.version
            self.path = paths[self.version]
            """The local copy of that version's file or folder."""
        except BaseException:
            self.close()
            raise

    @property
    def rows_are_independent(self) -> bool:
        """Whether automatic batching has its proof: the graph's, and merged runs that match solo ones."""
        with self._engine.lease(self._name) as lease:
            return isinstance(lease.servable, Model) and lease.servable.rows_are_independent

    def close(self) -> None:
        self._engine.close()

    async def alone(self, samples: Sequence[Any]) -> tuple[list[Any], float]:
        """The answers to one call at a time, and the median milliseconds that they took."""
        answers, moments = [], [time.perf_counter()]
        for sample in samples:
            answers.append(await self._infer(sample))
            moments.append(time.perf_counter())
        return answers, 1000 * median(end - start for start, end in pairwise(moments))

    async def together(self, samples: Sequence[Any], in_flight: int) -> list[Any]:
        """The answers to calls that overlap, and so may share runs."""
        limit = asyncio.Semaphore(in_flight)

        async def infer(sample: Any) -> Any:
            async with limit:
                return await self._infer(sample)

        outcomes = await asyncio.gather(*map(infer, samples), return_exceptions=True)
        for outcome in outcomes:
            if isinstance(outcome, BaseException):
                raise outcome
        return outcomes

    async def read(self, samples: Sequence[Any], in_flight: int, seconds: float) -> Measurement:
        async def call(number: int, done: Done) -> None:
            try:
                outcome: object = await self._infer(samples[number % len(samples)])
            except Exception as error:  # any call that did not end would be waited for
                outcome = Failure(code_of(error).name, str(error))
            done(outcome)

        def send(number: int, done: Done) -> None:
            self._tasks.add(task := asyncio.create_task(call(number, done)))
            task.add_done_callback(self._tasks.discard)

        run = await with_callers(send, in_flight, seconds, PATIENCE_S)
        for kind, message in run.examples.items():
            raise ConfigError(f"under load, {run.failures[kind]} calls failed with {kind}: {message}")
        return Measurement(in_flight, run.rate, run.latency_ms["p50"], run.latency_ms["p99"])

    async def _infer(self, request: Any) -> Any:
        with self._engine.lease(self._name, None, Call()) as lease:
            return await (lease.infer(request) if self.task is TENSORS else lease.run(self.task, request))
