"""The servable as it lives in its child process."""

from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping
from contextlib import aclosing
from pathlib import Path
from time import monotonic
from typing import ClassVar, NamedTuple

from tensorgate.config.specs import Spec
from tensorgate.errors import Error
from tensorgate.isolation.calls import Answer, answer
from tensorgate.isolation.leases import Borrower
from tensorgate.isolation.link import Link
from tensorgate.isolation.resident import Resident
from tensorgate.metrics.stats import ROW_BOUNDS, Histogram, Stats
from tensorgate.scheduling.workers import Task, Workers
from tensorgate.servable import Call, Description, Leaser, Message, Servable, Via
from tensorgate.tensors import Tensors

BuilderClass = Callable[[Workers, Leaser], Callable[[Spec, Path | None, Stats], Servable]]


class Report(NamedTuple):
    """The measurements are those made since the last report."""

    description: Description | None
    """None if it has not changed."""
    notes: Mapping[str, str]
    slots: int
    streams: int
    busy_slots: int
    batch_rows: Histogram
    counts: dict[tuple[str, Via | None], int]
    histograms: dict[tuple[str, Via | None], Histogram]


class WatchedWorkers(Workers):
    running: ClassVar[dict[object, float]] = {}
    """When each run in progress began. A child has one tenant, which may make more pools of this class."""

    def submit(self, task: Task) -> None:
        def watched() -> bool:
            self.running[run := object()] = monotonic()
            try:
                return task()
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
        link: Link,
    ) -> None:
        self._stats = Stats(spec.name, version, type(spec).__name__)
        self._servable = builder_class(WatchedWorkers(budget), Borrower(link))(spec, path, self._stats)
        self._described: Description | None = None

    async def infer(self, inputs: Tensors, call: Call) -> Answer:
        outputs = await self._servable.infer(self._with_defaults(inputs, call), call)
        if call.outputs and self._servable.description.signature(call.signature).typed:
            outputs = {name: array for name, array in outputs.items() if name in call.outputs}
        return answer(call, outputs)

    async def stream(self, inputs: Tensors, call: Call) -> AsyncGenerator[Answer]:
        async with aclosing(self._servable.stream(self._with_defaults(inputs, call), call)) as answers:
            async for outputs in answers:
                yield answer(call, outputs)

    def session(
        self, messages: AsyncIterator[Message | Error], call: Call
    ) -> AsyncGenerator[Message | Error]:
        return self._servable.session(messages, call)

    def busy_s(self) -> float:
        now = monotonic()
        return now - min(WatchedWorkers.running.copy().values(), default=now)

    def report(self) -> Report:
        description, notes, stats = self._servable.description, self._servable.notes(), self._stats
        news, self._described = None if description is self._described else description, description
        with stats.lock:
            measured = stats.batch_rows, dict(stats.counts), dict(stats.histograms)
            stats.batch_rows = Histogram(ROW_BOUNDS)
            stats.counts.clear()
            stats.histograms.clear()
        return Report(news, notes, stats.slots, stats.streams, stats.busy_slots, *measured)

    def close(self) -> None:
        self._servable.close()

    def _with_defaults(self, inputs: Tensors, call: Call) -> Tensors:
        specs = self._servable.description.signature(call.signature).inputs
        return {name: spec.default for name, spec in specs.items() if spec.default is not None} | inputs
