"""The parent: decides what serves, starts the workers, replaces those that die, and stops them all."""

import asyncio
import logging
import math
import random
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from time import monotonic
from typing import Any, TypeVar

from tensorgate.config.specs import Source
from tensorgate.core.anonymous_file import anonymous_file
from tensorgate.core.headroom import SLOT_BYTES
from tensorgate.core.scheduling.threads import in_background, on_own_thread, promise
from tensorgate.core.servable import Call, Leased, StillLoading
from tensorgate.engine import ServerCore
from tensorgate.errors import ConfigError, Unavailable
from tensorgate.isolation.leases import LeaseService, RemoteLeaser
from tensorgate.isolation.supervisor import Process, keep_alive
from tensorgate.repository.repository import Repository
from tensorgate.repository.stores import Stores
from tensorgate.scaling.workers import ports
from tensorgate.scaling.workers.monitoring import LogMerger, MetricsCollector
from tensorgate.scaling.workers.pool import WorkerPool
from tensorgate.scaling.workers.worker import ParentApi, Worker, WorkerSettings
from tensorgate.server.lifecycle import CLOSE_WAIT_S, exit_with_work_in_progress, until_signalled
from tensorgate.server.tuning import tune_process

log = logging.getLogger(__name__)

R = TypeVar("R")


def serve(sources: Sequence[Source], stores: Stores, settings: WorkerSettings) -> None:
    """Serve until SIGTERM or SIGINT."""
    if sys.platform != "linux":
        raise ConfigError("--workers needs Linux, whose kernel spreads a port's connections over processes")
    if settings.server.shared_memory:
        raise ConfigError(
            "--shared-memory cannot be used with --workers, because only the worker that registered "
            "a region would know it; drop one of the two"
        )
    if settings.threads is not None and settings.threads < settings.workers:
        raise ConfigError(
            f"--threads {settings.threads} is shared by {settings.workers} workers, and each needs one; "
            "raise --threads or lower --workers"
        )
    engine = ServerCore(threads=settings.threads)  # never started: it holds only the models that are shared
    closed = False

    async def run(stop: asyncio.Future[None]) -> None:
        nonlocal closed
        with ExitStack() as reserved:
            http, grpc = (
                ports.reserve(each, reserved) for each in (settings.server.http, settings.server.grpc)
            )
            bound = replace(
                settings, server=replace(settings.server, http=http, grpc=grpc, one_of_several=True)
            )
            closed = await Parent(sources, stores, engine, bound).run(stop)

    if not (until_signalled(engine, run) and closed):
        exit_with_work_in_progress()


class Parent(ParentApi):
    """Keeps N workers alive, and runs the repository that they obey.

    Everything here runs on the main thread, to whose life Linux ties the workers'.
    """

    def __init__(
        self, sources: Sequence[Source], stores: Stores, engine: ServerCore, settings: WorkerSettings
    ) -> None:
        self._settings = settings
        self._pool = WorkerPool(
            settings.workers, engine.loader, lambda report: self._repository.count(report)
        )
        self._repository: Repository = Repository(sources, stores, self._pool, settings.poll_seconds)
        self._responses = engine.responses
        engine.requests.configure(settings.server.request_log)
        self._metrics = MetricsCollector(engine.catalog, engine.peers.metrics, engine.requests)
        self._leasers: dict[Process, RemoteLeaser] = {}
        self._first_worker: Future[None] = promise()
        engine.peers.lease = self._lease
        engine.peers.is_ready = lambda *model: self._leaser().link.call_blocking(
            LeaseService.is_ready, *model
        )
        engine.peers.load, engine.peers.unload = self._repository.load, self._repository.unload
        self._log = LogMerger()
        self._alive: dict[Process, ports.SpareSockets] = {}
        self._relays: set[asyncio.Task[None]] = set()
        self._claims = anonymous_file("tensorgate-claims")
        """The memory that each worker is about to take, which the others must not count as free."""
        self._claims.truncate(SLOT_BYTES * settings.workers)
        self._started = False
        """Whether a worker that ends is replaced. That holds before anyone can have read the announcement."""
        self._announced = False
        self._loaded = asyncio.Event()
        self._stopping = asyncio.Event()

    async def run(self, stop: asyncio.Future[None]) -> bool:
        """Serve until `stop`. Raises if the server cannot start, and returns whether all has closed."""
        workers = [asyncio.create_task(self._keep_alive(n + 1)) for n in range(self._settings.workers)]
        deciding = asyncio.create_task(self._decide())
        ended, _ = await asyncio.wait([stop, deciding, *workers], return_when=asyncio.FIRST_COMPLETED)
        self._stopping.set()
        for process, deposit in self._alive.items():
            deposit.close()  # or connections would queue in a socket that its worker has closed
            process.stop(self._settings.server.unready_s + self._settings.server.drain_s)
        await asyncio.gather(*workers, return_exceptions=True)
        deciding.cancel()
        self._pool.stop()
        closed = await on_own_thread(self._repository.close, CLOSE_WAIT_S)
        if self._relays:
            await asyncio.wait(self._relays, timeout=CLOSE_WAIT_S)
        for each in ended:
            each.result()
        return closed

    async def join(self, pid: int) -> list[str]:
        process = next(each for each in self._alive if each.pid == pid)
        if not (lacking := await self._pool.join(process.link)):
            self._leasers = {each: leaser for each, leaser in self._leasers.items() if each in self._alive}
            self._leasers[process] = RemoteLeaser(process.link)
            if not self._first_worker.done():
                self._first_worker.set_result(None)
        for copy in filter(self._pool.is_lost, lacking):  # or no worker could ever join again
            log.error("model %r version %d was lost with the workers that had it", copy.name, copy.version)
            in_background(partial(self._repository.withdraw, copy), "tensorgate-repository")
        if lacking and not self._settings.poll_seconds:  # nothing else would notice that they are mended
            await on_own_thread(self._repository.poll)
        await self._loaded.wait()  # a probe reaches any one worker, so none is ready before all have loaded
        return sorted({copy.name for copy in lacking})

    async def call_repository(
        self, method: Callable[..., R], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> R:
        return await on_own_thread(partial(method, self._repository, *args, **kwargs))

    def _lease(self, name: str, version: int | None = None, call: Call | None = None, /) -> Leased:
        return self._leaser()(name, version, call)

    def _leaser(self) -> RemoteLeaser:
        """A shared model calls others by way of a worker, since only those have them all."""
        if leasers := [each for each in self._leasers.copy().values() if not each.link.broken]:
            return random.choice(leasers)
        if self._first_worker.done():
            raise Unavailable("no worker is running; retry once one has restarted")
        raise StillLoading("the workers are still starting", self._first_worker)

    async def _decide(self) -> None:
        await on_own_thread(self._repository.start)
        if self._pool.disagreements:
            raise self._pool.disagreements[0]
        self._loaded.set()
        await self._pool.follow_trials()

    async def _keep_alive(self, number: int) -> None:
        """Raises if the server cannot start. After that it only ends when the server stops."""
        run = partial(self._run_worker, number)
        await keep_alive(f"worker {number}", run, lambda: self._started, self._stopping)

    async def _run_worker(self, number: int) -> tuple[str, float]:
        """What ended it, and for how long it had served."""
        process = self._spawn(number)
        fate, ready = "did not start", math.inf
        tasks: list[asyncio.Task[Any]] = []
        try:
            await process.start(math.inf)
            process.limit_silence(math.inf)  # a library may hold the interpreter for the whole of a load
            self._metrics.add(process.pid, partial(process.link.call, Worker.send_metrics))
            tasks = [
                watching := asyncio.create_task(process.watch()),
                starting := asyncio.create_task(self._start(number, process)),
            ]
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            if starting.done() and not self._stopping.is_set():
                ready = starting.result()
            fate = await watching
            return fate, monotonic() - ready
        finally:
            for task in tasks:
                task.cancel()
            await process.kill(f"worker {number} {fate}")
            await asyncio.gather(*tasks, return_exceptions=True)
            self._pool.remove(process.link)
            self._metrics.remove(process.pid)
            for connection in self._alive.pop(process).rescue():
                self._relays.add(relay := asyncio.create_task(ports.relay(connection)))
                relay.add_done_callback(self._relays.discard)

    def _spawn(self, number: int) -> Process:
        settings, deposit = self._settings, ports.SpareSockets()
        if self._started:  # the others can answer, so it takes no connection until it can too
            settings = replace(settings, server=replace(settings.server, listen_before_ready=False))
        formatter = next((handler.formatter for handler in logging.root.handlers), None)
        with deposit.slot as slot:
            build = partial(Worker, settings, number, slot.fileno(), self._claims.fileno(), formatter)
            name, write = f"worker {number}", partial(self._log.write, number)
            process = Process(
                name,
                build,
                self._pool.host,
                settings.hang_s,
                on_log=write,
                descriptors=[slot.fileno(), self._claims.fileno()],
            )
        process.link.serve(self._responses, self._metrics, self)
        self._alive[process] = deposit
        return process

    async def _start(self, number: int, process: Process) -> float:
        """Returns the time at which it began to serve."""
        await process.link.call(Worker.start)
        if self._stopping.is_set():
            return math.inf
        process.limit_silence(self._settings.hang_s)
        self._metrics.serving.add(process.pid)
        log.info("worker %d is serving in process %d", number, process.pid)
        if not self._announced and len(self._metrics.serving) == self._settings.workers:
            await self._announce(process)
        return monotonic()

    async def _announce(self, process: Process) -> None:
        """If that worker is lost before it answers, its successor announces the server again."""
        self._started = True
        try:
            await process.link.call(Worker.announce)
        except Exception:
            self._started = bool(process.link.broken)
            raise
        self._announced = True
        tune_process()
