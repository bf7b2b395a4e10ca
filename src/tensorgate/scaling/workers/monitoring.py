"""One set of metrics and one log for all workers. The parent gathers both."""

import asyncio
import logging
import os
import re
import threading
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from time import thread_time
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from tensorgate.core.metrics.custom import CustomMetrics
from tensorgate.core.metrics.lifecycle import Levels
from tensorgate.core.metrics.request_log import Record, RequestLog
from tensorgate.core.metrics.stats import Stats
from tensorgate.core.scheduling.threads import on_own_thread
from tensorgate.errors import Error
from tensorgate.isolation.link import Link
from tensorgate.isolation.supervisor import log_here
from tensorgate.repository.catalog import Catalog

if TYPE_CHECKING:
    from prometheus_client import Metric

PATIENCE_S = 2.0
"""A worker that does not send fresh counts in this time is counted by its last ones."""
REPORT_S = 1.0
"""How often a worker reports unasked, which bounds the counts that die with it."""
REPORT_SHARE = 0.01
"""Or less often, where that would take more than this share of its time."""
REPEAT_S = 60.0
"""For this long, the same line from another worker counts as the same event."""
MAX_LINES = 4096

_DURATION = re.compile(r"\d+\.\d+ s\b")
_DEAD = 0
"""In place of a process id, for all workers that have died."""

Reading = bytes
"""A snapshot of `Stats`, packed, so that the parent passes it on without the cost of reading it."""


class MetricsCollector:
    """In the parent: keeps each worker's latest readings, and goes on counting them when it has died.

    A worker is known by its process id. Readings are kept for as long as the parent's own catalog keeps the
    statistics of that version. It belongs to the event loop, and workers call its coroutines.
    """

    def __init__(self, catalog: Catalog, custom: CustomMetrics, requests: RequestLog) -> None:
        self._requests = requests
        self.serving: set[int] = set()
        self._custom = custom
        self._catalog = catalog
        self._workers: dict[int, Callable[[str | None], Awaitable[Levels | None]]] = {}
        self._readings: WeakKeyDictionary[Stats, dict[int, Reading]] = WeakKeyDictionary()
        self._memory: dict[int, Levels] = {}
        self._deaths = 0

    def add(self, worker: int, send_metrics: Callable[[str | None], Awaitable[Levels | None]]) -> None:
        self._workers[worker] = send_metrics

    def remove(self, worker: int) -> None:
        self._workers.pop(worker, None)
        self._memory.pop(worker, None)
        self.serving.discard(worker)
        self._deaths += 1
        for parts in self._readings.values():
            if last := parts.pop(worker, None):
                dead = summed([parts[_DEAD], last] if _DEAD in parts else [last])
                dead.clear_levels()
                parts[_DEAD] = dead.pack()

    async def take(self, worker: int, readings: Sequence[tuple[str, int, Reading]]) -> None:
        for name, version, reading in readings if worker in self._workers else ():
            if (entry := self._catalog.entries.get(name)) and (own := entry.stats.get(version)):
                self._readings.setdefault(own, {})[worker] = reading

    async def take_requests(self, records: Sequence[Record]) -> None:
        self._requests.add(records)

    async def recent_requests(self, model: str | None) -> list[Record]:
        return self._requests.recent(model)

    async def readings(self, name: str | None) -> list[list[Reading]]:
        """For each version of one name or of all, the readings to add up."""

        async def refresh(worker: int) -> None:
            with suppress(Error, TimeoutError):
                if memory := await asyncio.wait_for(self._workers[worker](name), PATIENCE_S):
                    self._memory[worker] = memory

        await asyncio.gather(*map(refresh, list(self._workers)), return_exceptions=True)
        found = []
        for own in self._catalog.stats():
            if name in (None, own.name):
                snapshot = own.snapshot()
                snapshot.loads = 0  # each worker has counted its load of a shared model
                found.append([*self._readings.get(own, {}).values(), snapshot.pack()])
        return found

    async def process_metrics(self) -> "list[Metric]":
        """The standard `process_*` metrics with the workers' descriptors added, and the number of workers."""
        from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

        from tensorgate.core.metrics.prometheus import level_families, process_families

        families = list(process_families())
        extra = dict.fromkeys((family.name for family in families), 0.0)
        for worker in self._workers:
            for family in process_families(worker):
                if family.name in extra and family.name != "process_start_time_seconds":
                    extra[family.name] += family.samples[0].value
        for family in families:
            family.samples = [each._replace(value=each.value + extra[family.name]) for each in family.samples]
        if self._memory:
            families += level_families(Levels(*map(sum, zip(*self._memory.values(), strict=True))))
        return [
            *families,
            *self._custom.families(),
            GaugeMetricFamily("tensorgate_workers", "Worker processes that serve.", len(self.serving)),
            CounterMetricFamily("tensorgate_worker_restarts", "Workers that died or hung.", self._deaths),
        ]


class MetricsReporter:
    """In a worker: sends the parent the readings that have changed."""

    def __init__(self, link: Link, catalog: Catalog) -> None:
        self._link = link
        self._catalog = catalog
        self._lock = threading.Lock()  # so that no reading overtakes a later one
        self._sent: WeakKeyDictionary[Stats, Reading] = WeakKeyDictionary()

    async def keep_sending(self) -> None:
        while True:
            spent_s = await on_own_thread(self.send, None)
            await asyncio.sleep(max(REPORT_S, spent_s / REPORT_SHARE))

    def send(self, name: str | None) -> float:
        """It blocks, and returns the processor time that it took."""
        with self._lock:
            began, news = thread_time(), []
            for stats in self._catalog.stats():
                if name in (None, stats.name) and self._sent.get(stats) != (now := stats.snapshot().pack()):
                    self._sent[stats] = now
                    news.append((stats.name, stats.version, now))
            if news:
                self._link.call_blocking(MetricsCollector.take, os.getpid(), news)
            return thread_time() - began


class RequestReporter(RequestLog):
    """In a worker: sends its records to the parent, which logs them and keeps the one list."""

    def __init__(self, ask: Callable[..., Any]) -> None:
        super().__init__()
        self._ask = ask

    def write(self, records: Sequence[Record]) -> None:
        with suppress(Error):  # the parent has gone
            self._ask(MetricsCollector.take_requests, records)

    def recent(self, model: str | None = None) -> list[Record]:
        records: list[Record] = self._ask(MetricsCollector.recent_requests, model)
        return records


def summed(readings: Sequence[Reading]) -> Stats:
    """Of one version. The last reading names its kind and its location."""
    *others, total = (Stats.unpack(reading) for reading in readings)
    for part in others:
        total.merge(part)
    return total


class LogMerger:
    """Writes the workers' log lines, and each event only once, although they fail and stop alike.

    Its `write` runs on the threads that read the links.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._recent: dict[int, tuple[float, Counter[int]]] = {}
        """By a line's hash, oldest first: when it was last written, and how often each worker has sent it."""

    def write(self, worker: int, record: logging.LogRecord) -> None:
        if self._is_news(worker, record):
            if record.levelno >= logging.WARNING:
                record.msg = f"worker {worker}: {record.msg}"
            log_here(record)

    def _is_news(self, worker: int, record: logging.LogRecord) -> bool:
        line = hash((record.name, record.levelno, _DURATION.sub("", record.msg), record.exc_text))
        with self._lock:
            written, counts = self._recent.pop(line, (0.0, Counter()))
            if record.created - written > REPEAT_S:
                counts.clear()
            is_news = counts[worker] == max(counts.values(), default=0)
            counts[worker] += 1
            self._recent[line] = record.created if is_news else written, counts
            if len(self._recent) > MAX_LINES:
                del self._recent[next(iter(self._recent))]
        return is_news
