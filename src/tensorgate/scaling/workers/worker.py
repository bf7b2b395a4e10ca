"""A worker process: a whole server, on the loop that also answers its parent and shows that it is alive."""

import asyncio
import logging
import os
import time
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, Protocol, TypeVar, TypeVarTuple

from tensorgate.config.server import ServerSettings
from tensorgate.core.expiring import Store
from tensorgate.core.headroom import headroom
from tensorgate.core.metrics import tracing
from tensorgate.core.metrics.lifecycle import Levels
from tensorgate.core.metrics.stats import Stats
from tensorgate.core.scheduling.steps import lasting
from tensorgate.core.scheduling.threads import core_budget, on_own_thread
from tensorgate.core.servable import Servable
from tensorgate.engine import ServerCore
from tensorgate.errors import ConfigError, DeadlineExceeded, Unavailable
from tensorgate.isolation.leases import LeaseService
from tensorgate.isolation.link import Link
from tensorgate.isolation.remote import connect
from tensorgate.isolation.resident import Resident
from tensorgate.isolation.supervisor import Backoff
from tensorgate.repository.repository import Controller, Repository
from tensorgate.repository.versions import Copy, LoadReport, Routing, TrialReport
from tensorgate.scaling.workers.monitoring import MetricsCollector, MetricsReporter, RequestReporter, summed
from tensorgate.scaling.workers.ports import deposit_listeners
from tensorgate.server.lifecycle import CLOSE_WAIT_S, Bound, serve_until
from tensorgate.server.tuning import tune_process

if TYPE_CHECKING:
    from prometheus_client import Metric

log = logging.getLogger(__name__)

A = TypeVarTuple("A")
P = ParamSpec("P")
R = TypeVar("R")

QUESTION_WAIT_S = 20.0
"""Scrapes keep coming, and without a limit would take every thread that requests also need."""


@dataclass(frozen=True, slots=True)
class WorkerSettings:
    """What a server of several workers is asked to be. It crosses to each, so all of it must be picklable."""

    workers: int
    server: ServerSettings
    on_ready: Callable[[ServerCore, Bound], None]
    """Runs once, in one worker, when all are ready. An error from it stops the start."""
    hang_s: float
    """A worker that has been ready is replaced when it is silent this long."""
    poll_seconds: float
    threads: int | None
    """For all workers together, like `memory_budget`."""
    memory_budget: int | None
    pinned: Collection[str]


def share(total: int, among: int, number: int) -> int:
    """Workers are numbered from 1, and the first ones take the remainder."""
    return max(1, total // among + (number <= total % among))


class ParentApi(Protocol):
    """What a worker may ask of its parent."""

    async def join(self, pid: int) -> list[str]:
        """Have this worker load all that serves. Returns once it may serve, or else the names that failed."""

    async def call_repository(
        self, method: Callable[..., R], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> R:
        """Call a method of the parent's `Repository`."""


class Worker(Resident):
    """The server in one worker process. Its parent calls these coroutines to load and route versions."""

    def __init__(
        self,
        settings: WorkerSettings,
        number: int,
        deposit: int,
        claims: int,
        formatter: logging.Formatter | None,
        link: Link,
    ) -> None:
        """`deposit` and `claims` are inherited descriptors. `formatter` shows `on_ready` the log's form."""
        os.set_inheritable(deposit, False)
        headroom.share(claims, number - 1)
        os.close(claims)
        logging.captureWarnings(True)
        logging.root.handlers[0].setFormatter(formatter)
        self._settings = settings
        self._deposit = deposit
        self._link = link
        self._stop: asyncio.Future[None] = link.loop.create_future()
        self._ready: asyncio.Future[Bound] = link.loop.create_future()
        self._serving: asyncio.Task[None] | None = None
        try:
            self._engine = _WorkerCore(link, settings, number)
        except ConfigError as error:
            raise ConfigError(f"in each of the {settings.workers} workers, {error}") from None
        self._loader = self._engine.loader
        link.serve(LeaseService(self._engine.peers))
        self._reporter = MetricsReporter(link, self._engine.catalog)

    async def start(self) -> None:
        """Returns once it is serving, or has been stopped."""
        self._serving = asyncio.create_task(self._serve())
        either: list[asyncio.Future[Any]] = [self._ready, self._serving]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if self._serving.done():
            self._serving.result()

    async def announce(self) -> None:
        self._settings.on_ready(self._engine, self._ready.result())

    async def load(self, copy: Copy, check: bool, shared: int | None) -> LoadReport:
        """`shared` is the copy's key in the parent, if that is where it lives."""
        build = None if shared is None else partial(self._connect, shared)
        return await on_own_thread(self._loader.load, copy, check, build)

    async def publish(self, routings: Mapping[str, Routing | None]) -> None:
        self._loader.publish(routings)

    async def flush(self) -> None:
        """Calls are begun in order, so the answer to this one shows that what was published is in force."""

    async def unload(self, copy: Copy) -> None:
        """Returns once its calls have ended, and it is closed."""
        await asyncio.shield(asyncio.wrap_future(await on_own_thread(self._loader.unload, copy)))

    async def observe(self) -> tuple[list[TrialReport], Mapping[str, int]]:
        return self._loader.trial_reports(), self._loader.observe()

    async def send_metrics(self, name: str | None) -> Levels | None:
        await on_own_thread(self._reporter.send, name)
        return self._engine.residency.levels() if self._engine.residency else None

    def close(self) -> None:
        asyncio.run_coroutine_threadsafe(self._drain(), self._link.loop).result()
        self._engine.close(CLOSE_WAIT_S)

    def _connect(self, key: int, copy: Copy, stats: Stats) -> Servable:
        if self._engine.residency:
            log.warning("model %r serves all workers from one copy, outside the memory budget", copy.name)
        return connect(self._link, key, stats)

    async def _serve(self) -> None:
        reporting = asyncio.create_task(self._reporter.keep_sending())
        try:
            with tracing.from_environment() as self._engine.observer:
                await serve_until(
                    self._engine, self._settings.server, self._on_ready, self._stop, shared=True
                )
        except ConfigError:
            if self._ready.done():  # it has lost its port, and the parent will replace it
                os._exit(1)
            raise
        finally:
            reporting.cancel()

    def _on_ready(self, bound: Bound) -> None:
        deposit_listeners(self._deposit, bound.descriptors)
        tune_process()
        lasting.loop = asyncio.get_running_loop()
        self._ready.set_result(bound)

    async def _drain(self) -> None:
        self._stop.set_result(None)
        if self._serving:
            await asyncio.wait([self._serving])


class _WorkerCore(ServerCore):
    """A core that has its share of each budget, obeys the parent, and shows the metrics of all workers."""

    def __init__(self, link: Link, settings: WorkerSettings, number: int) -> None:
        self._link = link
        super().__init__(
            threads=share(settings.threads or core_budget(), settings.workers, number),
            memory_budget=settings.memory_budget and max(1, settings.memory_budget // settings.workers),
            pinned=settings.pinned,
            controller=_ParentRepository(link),
        )
        self.responses = _ParentStore(link)
        self.requests = RequestReporter(partial(_ask, link))

    def stats(self, name: str | None = None) -> list[Stats]:
        return [summed(readings) for readings in _ask(self._link, MetricsCollector.readings, name)]

    def process_metrics(self) -> "Iterable[Metric]":
        return _ask(self._link, MetricsCollector.process_metrics)

    def close(self, wait_s: float = 30.0) -> bool:
        """The parent retires nothing before its workers have gone, since they may still be answering."""
        self.loader.publish(dict.fromkeys(self.catalog.entries))
        for loaded in list(self.loader.copies.values()):
            self.loader.unload(loaded.copy)
        return super().close(wait_s)


class _ParentStore(Store):
    def __init__(self, link: Link) -> None:
        self._link = link

    async def put(self, key: str, value: bytes) -> bool:
        return await self._link.call(Store.put, key, value)

    async def get(self, key: str) -> bytes | None:
        return await self._link.call(Store.get, key)

    async def delete(self, key: str) -> bool:
        return await self._link.call(Store.delete, key)


def _in_parent(method: Callable[Concatenate[Repository, P], R]) -> Callable[Concatenate[Any, P], R]:
    def call(proxy: "_ParentRepository", /, *args: P.args, **kwargs: P.kwargs) -> R:
        return proxy.link.call_blocking(ParentApi.call_repository, method, args, kwargs)

    return call


class _ParentRepository(Controller):
    """The parent's `Repository`, as a worker's protocols see it."""

    only_source = _in_parent(Repository.only_source)
    sync = _in_parent(Repository.sync)
    load = _in_parent(Repository.load)
    unload = _in_parent(Repository.unload)
    command = _in_parent(Repository.command)
    problems = _in_parent(Repository.problems)
    count = _in_parent(Repository.count)
    withdraw = _in_parent(Repository.withdraw)

    def __init__(self, link: Link) -> None:
        self.link = link

    def start(self) -> None:
        backoff, logged = Backoff(), None
        while lacking := self.link.call_blocking(ParentApi.join, os.getpid()):
            if lacking != logged:
                log.error("not serving until it can load %r, as the other workers did", logged := lacking)
            time.sleep(backoff.after(0))

    def rollouts(self, name: str | None = None) -> list[dict[str, Any]]:
        return _ask(self.link, ParentApi.call_repository, Repository.rollouts, (name,), {})

    def close(self, wait_s: float) -> bool:
        return True


def _ask(link: Link, method: Callable[[Any, *A], Awaitable[R]], *arguments: *A) -> R:
    try:
        return link.call_blocking(method, *arguments, deadline=time.monotonic() + QUESTION_WAIT_S)
    except DeadlineExceeded:
        raise Unavailable(f"the workers' parent gave no answer in {QUESTION_WAIT_S:g} s") from None
