"""The parent keeps each worker's latest readings, and keeps counting them when it has died."""

import asyncio
import threading
from collections.abc import Hashable, Sequence
from contextlib import suppress
from itertools import starmap
from time import thread_time
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from tensorgate.engine import Engine
from tensorgate.errors import Error
from tensorgate.fleet.readings import Reading, remains
from tensorgate.fleet.threads import on_own_thread
from tensorgate.isolation.link import Link
from tensorgate.metrics.memory import Levels, level_families
from tensorgate.metrics.stats import Stats
from tensorgate.repository.versions import REMEMBERED_VERSIONS

if TYPE_CHECKING:
    from prometheus_client import Metric

PATIENCE_S = 2.0
"""A worker that does not send fresh readings in this time is counted by its last ones."""
REPORT_S = 1.0
"""How often a worker reports unasked, which bounds the counts that die with it."""
REPORT_SHARE = 0.01
"""Or less often, where that would take more than this share of its time."""

_DEAD = "dead"
_CPU = "process_cpu_seconds"


class Sums:
    """In the parent. A worker is known by its process id."""

    def __init__(self) -> None:
        self._links: dict[int, Link] = {}
        self._readings: dict[str, dict[int, dict[Hashable, Reading]]] = {}
        """By name, version and worker."""
        self._own: dict[tuple[str, int], Stats] = {}
        self._cpu_s: dict[int, float] = {}
        self._memory: dict[int, Levels] = {}
        self._dead_cpu_s = 0.0
        self._deaths = 0
        self.serving: set[int] = set()

    def own(self, name: str, version: int, kind: str) -> Stats:
        """For a servable in the parent."""
        return self._own.setdefault((name, version), Stats(name, version, kind))

    def add(self, worker: int, link: Link) -> None:
        self._links[worker] = link

    def remove(self, worker: int) -> None:
        self._links.pop(worker, None)
        self.serving.discard(worker)
        self._memory.pop(worker, None)
        self._deaths += 1
        self._dead_cpu_s += self._cpu_s.pop(worker, 0.0)
        for versions in self._readings.values():
            for version, parts in versions.items():
                if last := parts.pop(worker, None):
                    earlier = [parts.pop(_DEAD)] if _DEAD in parts else []
                    versions[version] = {_DEAD: remains([*earlier, last]), **parts}

    async def take(self, worker: int, readings: Sequence[Reading]) -> None:
        for reading in readings if worker in self._links else ():
            versions = self._readings.setdefault(reading.name, {})
            versions.setdefault(reading.version, {})[worker] = reading
            if len(versions) > REMEMBERED_VERSIONS:
                retired = [number for number, parts in versions.items() if not _is_served(parts)]
                for number in retired[:-REMEMBERED_VERSIONS]:
                    del versions[number]
                    self._own.pop((reading.name, number), None)

    async def gather(self, name: str | None) -> list[list[Reading]]:
        """For each version, the readings to add up."""

        async def ask(worker: int, link: Link) -> None:
            with suppress(Error, TimeoutError):
                if memory := await asyncio.wait_for(link.call("reporter.report", name), PATIENCE_S):
                    self._memory[worker] = memory

        await asyncio.gather(*starmap(ask, self._links.items()))
        return [
            [*self._own_reading(each, version, _is_served(parts)), *parts.values()]
            for each, versions in self._readings.items()
            if name in (None, each)
            for version, parts in versions.items()
        ]

    async def processes(self) -> "list[Metric]":
        """The standard `process_*` metrics over the parent and its workers, and the number of those."""
        from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

        from tensorgate.metrics.prometheus import process_families

        ours = list(process_families())
        extra = dict.fromkeys((family.name for family in ours), 0.0)
        for worker in self._links:
            for family in process_families(worker):
                if family.name == _CPU:
                    self._cpu_s[worker] = family.samples[0].value
                elif family.name in extra and family.name != "process_start_time_seconds":
                    extra[family.name] += family.samples[0].value
        extra[_CPU] = self._dead_cpu_s + sum(self._cpu_s.values())
        for family in ours:
            family.samples = [each._replace(value=each.value + extra[family.name]) for each in family.samples]
        return [
            *ours,
            *(
                level_families(Levels(*map(sum, zip(*self._memory.values(), strict=True))))
                if self._memory
                else ()
            ),
            GaugeMetricFamily("tensorgate_workers", "Worker processes that serve.", len(self.serving)),
            CounterMetricFamily("tensorgate_worker_restarts", "Workers that died or hung.", self._deaths),
        ]

    def _own_reading(self, name: str, version: int, is_served: bool) -> list[Reading]:
        if (name, version) not in self._own:
            return []
        snapshot = self._own[name, version].snapshot()
        if not is_served:
            snapshot.slots = snapshot.streams = 0
        return [Reading.of(snapshot)]


class Reporter:
    """In a worker: sends the parent the readings that have changed."""

    def __init__(self, link: Link, engine: Engine, worker: int) -> None:
        self._link = link
        self._engine = engine
        self._worker = worker
        self._lock = threading.Lock()  # so that no reading overtakes a later one
        self._sent: WeakKeyDictionary[Stats, Reading] = WeakKeyDictionary()

    async def report(self, name: str | None) -> Levels | None:
        await on_own_thread(self._report, name)
        return self._engine.residency.levels() if self._engine.residency else None

    async def keep_reporting(self) -> None:
        while True:
            spent_s = await on_own_thread(self._report, None)
            await asyncio.sleep(max(REPORT_S, spent_s / REPORT_SHARE))

    def _report(self, name: str | None) -> float:
        with self._lock:
            began, news = thread_time(), []
            for stats in self._engine.catalog.stats():
                if name in (None, stats.name) and self._sent.get(stats) != (
                    now := Reading.of(stats.snapshot())
                ):
                    self._sent[stats] = now
                    news.append(now)
            if news:
                self._link.call_blocking("sums.take", self._worker, news)
            return thread_time() - began


def _is_served(parts: dict[Hashable, Reading]) -> bool:
    return any(reading.available for reading in parts.values())
