"""The parent keeps each worker's latest readings, and keeps counting them when it has died."""

import asyncio
import threading
from collections.abc import Hashable, Sequence
from contextlib import suppress
from itertools import starmap
from time import thread_time
from weakref import WeakKeyDictionary

from tensorgate.core.metrics.memory import Levels
from tensorgate.core.metrics.stats import Stats
from tensorgate.engine import ServerCore
from tensorgate.errors import Error
from tensorgate.isolation.link import Link
from tensorgate.repository.versions import REMEMBERED_VERSIONS
from tensorgate.scaling.workers.census import Census
from tensorgate.scaling.workers.readings import Reading, remains
from tensorgate.scaling.workers.threads import on_own_thread

PATIENCE_S = 2.0
"""A worker that does not send fresh readings in this time is counted by its last ones."""
REPORT_S = 1.0
"""How often a worker reports unasked, which bounds the counts that die with it."""
REPORT_SHARE = 0.01
"""Or less often, where that would take more than this share of its time."""

_DEAD = "dead"


class Sums:
    """In the parent. A worker is known by its process id."""

    def __init__(self, census: Census) -> None:
        self._census = census
        self._readings: dict[str, dict[int, dict[Hashable, Reading]]] = {}
        """By name, version and worker."""
        self._own: dict[tuple[str, int], Stats] = {}

    def own(self, name: str, version: int, kind: str) -> Stats:
        """For a servable in the parent."""
        return self._own.setdefault((name, version), Stats(name, version, kind))

    def remove(self, worker: int) -> None:
        for versions in self._readings.values():
            for version, parts in versions.items():
                if last := parts.pop(worker, None):
                    earlier = [parts.pop(_DEAD)] if _DEAD in parts else []
                    versions[version] = {_DEAD: remains([*earlier, last]), **parts}

    async def take(self, worker: int, readings: Sequence[Reading]) -> None:
        for reading in readings if worker in self._census.links else ():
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
                    self._census.memory[worker] = memory

        await asyncio.gather(*starmap(ask, self._census.links.items()))
        return [
            [*self._own_reading(each, version, _is_served(parts)), *parts.values()]
            for each, versions in self._readings.items()
            if name in (None, each)
            for version, parts in versions.items()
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

    def __init__(self, link: Link, engine: ServerCore, worker: int) -> None:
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
