"""The servable as it lives in its child process."""

from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping
from contextlib import aclosing
from pathlib import Path
from time import monotonic
from typing import ClassVar, NamedTuple

from tensorgate.config.specs import Spec
from tensorgate.core.metrics.stats import OPEN_RUNS, ROW_BOUNDS, Histogram, Stats
from tensorgate.core.scheduling.threads import ThreadPool, Work
from tensorgate.core.servable import Call, Description, Leaser, Message, Servable, Via
from tensorgate.core.tensors import Tensors
from tensorgate.errors import Error
from tensorgate.isolation.calls import Answer, answer, answered, with_defaults
from tensorgate.isolation.resident import Resident

BuilderClass = Callable[[ThreadPool, Leaser], Callable[[Spec, Path | None, Stats], Servable]]


class Report(NamedTuple):
    """The measurements are those made since the last report."""

    description: Description | None
    """None if it has not changed."""
    notes: Mapping[str, str]
    slots: int
    streams: int
    busy_slots: int
    open_runs: int
    batch_rows: Histogram
    counts: dict[tuple[str, Via | None], int]
    histograms: dict[tuple[str, Via | None], Histogram]

    def add_to(self, stats: Stats) -> None:
        """The caller holds the lock of `stats`."""
        stats.batch_rows.merge(self.batch_rows)
        for key, count in self.counts.items():
            stats.counts[key] += count
        for key, histogram in self.histograms.items():
            stats.histograms.setdefault(key, Histogram(histogram.bounds)).merge(histogram)


class WatchedThreadPool(ThreadPool):
    running: ClassVar[dict[object, float]] = {}
    """When each run in progress began. A child has one tenant, which may make more pools of this class."""

    def submit(self, work: Work) -> None:
        def watched() -> bool:
            self.running[run := object()] = monotonic()
            try:
                return work()
            finally:
                del self.running[run]

        super().submit(watched)


class Tenant(Resident):
    def __init__(
        self,
        builder_class: BuilderClass,
        spec: Spec,
        path: Path | None,
        version: int,
        budget: int,
        lease: Leaser,
    ) -> None:
        self.stats = Stats(spec.name, version, type(spec).__name__)
        self.servable = builder_class(WatchedThreadPool(budget), lease)(spec, path, self.stats)
        self._described: Description | None = None

    async def infer(self, inputs: Tensors, call: Call) -> Answer:
        return await answered(self.servable, inputs, call)

    async def stream(self, inputs: Tensors, call: Call) -> AsyncGenerator[Answer]:
        async with aclosing(
            self.servable.stream(with_defaults(self.servable.description, inputs, call), call)
        ) as answers:
            async for outputs in answers:
                yield answer(call, outputs)

    def session(
        self, messages: AsyncIterator[Message | Error], call: Call
    ) -> AsyncGenerator[Message | Error]:
        return self.servable.session(messages, call)

    def busy_s(self) -> float:
        now = monotonic()
        return now - min(WatchedThreadPool.running.copy().values(), default=now)

    def report(self) -> Report:
        description, notes, stats = self.servable.description, self.servable.notes(), self.stats
        news, self._described = None if description is self._described else description, description
        with stats.lock:
            open_runs = stats.counts.pop(OPEN_RUNS, 0)
            measured = stats.batch_rows, dict(stats.counts), dict(stats.histograms)
            stats.batch_rows = Histogram(ROW_BOUNDS)
            stats.counts.clear()
            stats.counts[OPEN_RUNS] = open_runs
            stats.histograms.clear()
        return Report(news, notes, stats.slots, stats.streams, stats.busy_slots, open_runs, *measured)

    def close(self) -> None:
        self.servable.close()
