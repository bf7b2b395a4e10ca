"""The parent: starts the workers, replaces those that die, and stops them all."""

import asyncio
import logging
import math
from collections.abc import Callable, Coroutine
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from time import monotonic
from typing import Any

from tensorgate.engine import ServerCore
from tensorgate.errors import ConfigError
from tensorgate.isolation.remote import ServableHost
from tensorgate.isolation.supervisor import Backoff, Process
from tensorgate.scaling.workers import ports
from tensorgate.scaling.workers.census import Census
from tensorgate.scaling.workers.changes import Changes
from tensorgate.scaling.workers.commons import Commons
from tensorgate.scaling.workers.decisions import Decisions
from tensorgate.scaling.workers.files import Files, Reader
from tensorgate.scaling.workers.holdings import Holder, Holding
from tensorgate.scaling.workers.logs import Log
from tensorgate.scaling.workers.plan import Plan
from tensorgate.scaling.workers.roster import Roster
from tensorgate.scaling.workers.sums import Sums
from tensorgate.scaling.workers.worker import Worker
from tensorgate.server.lifecycle import CLOSE_WAIT_S
from tensorgate.server.tuning import tune_process

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Desk:
    """All that one worker may call."""

    enlist: Callable[[], Coroutine[Any, Any, list[str]]]
    changes: Changes
    decisions: Decisions
    census: Census
    sums: Sums
    holder: Holder
    files: Files


class Parent:
    """Everything here runs on the main thread, to whose life Linux ties the workers'."""

    def __init__(self, engine: ServerCore, plan: Plan) -> None:
        self._engine = engine
        self._plan = plan
        self._reader = Reader(engine.repository.sources, engine.stores, plan.poll_s)
        self._roster = Roster(plan.workers)
        self._decisions = Decisions(self._roster)
        self._changes = Changes(self._roster, self._decisions, polls=plan.poll_s > 0)
        self._census = Census()
        self._sums = Sums(self._census)
        self._log = Log()
        self._host = ServableHost()
        self._holdings: list[Holding] = []
        self._alive: dict[Process, ports.Deposit] = {}
        self._relays: set[asyncio.Task[None]] = set()
        self._announced = False
        self._stopping = asyncio.Event()

    @classmethod
    async def run(cls, engine: ServerCore, plan: Plan, stop: asyncio.Future[None]) -> None:
        with ExitStack() as reserved:
            http, grpc = (ports.reserve(each, reserved) for each in (plan.settings.http, plan.settings.grpc))
            await cls(engine, replace(plan, settings=replace(plan.settings, http=http, grpc=grpc)))._run(stop)

    async def _run(self, stop: asyncio.Future[None]) -> None:
        seats = [asyncio.create_task(self._keep_filled(seat + 1)) for seat in range(self._plan.workers)]
        ended, _ = await asyncio.wait([stop, *seats], return_when=asyncio.FIRST_COMPLETED)
        self._stopping.set()
        for process, deposit in self._alive.items():
            deposit.close()  # or connections would queue in a socket that its worker has closed
            process.stop(self._plan.settings.unready_s + self._plan.settings.drain_s)
        await asyncio.gather(*seats, return_exceptions=True)
        if self._relays:
            await asyncio.wait(self._relays, timeout=CLOSE_WAIT_S)
        for each in ended:
            each.result()

    async def _keep_filled(self, seat: int) -> None:
        """Raises if the server cannot start. After that it only ends when the server stops."""
        backoff = Backoff()
        # What a dead worker held stays until its successor holds it too, so no sequence or LLM goes with it.
        holders: list[Holder] = []
        try:
            while not self._stopping.is_set():
                holders.append(Holder(self._holdings))
                try:
                    fate, served_s = await self._one_life(seat, holders)
                except Exception as error:
                    if not self._announced:
                        raise
                    fate, served_s = f"could not be restarted: {error}", 0.0
                if self._stopping.is_set():
                    return
                if not self._announced:
                    raise ConfigError(f"worker {seat} {fate} while the server was starting")
                log.error("worker %d %s; restarting it in %g s", seat, fate, delay := backoff.after(served_s))
                await _release(holders[1:-1])
                del holders[1:-1]
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._stopping.wait(), delay)
        finally:
            with suppress(TimeoutError):  # a load in progress cannot be stopped
                await asyncio.wait_for(_release(holders), CLOSE_WAIT_S)

    async def _one_life(self, seat: int, holders: list[Holder]) -> tuple[str, float]:
        """What ended it, and for how long it had served."""
        process = self._spawn(seat, holders[-1])
        fate, ready = "did not start", math.inf
        tasks: list[asyncio.Task[Any]] = []
        try:
            await process.start(math.inf)
            process.limit_silence(math.inf)  # a library may hold the interpreter for the whole of a load
            self._census.links[process.pid] = process.link
            tasks = [
                watching := asyncio.create_task(process.watch()),
                starting := asyncio.create_task(self._start(seat, process, holders)),
            ]
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            if starting.done() and not self._stopping.is_set():
                ready = starting.result()
            fate = await watching
            return fate, monotonic() - ready
        finally:
            for task in tasks:
                task.cancel()
            await process.kill(f"worker {seat} {fate}")
            self._roster.remove(process.link)
            await asyncio.gather(*tasks, return_exceptions=True)
            self._census.remove(process.pid)
            self._sums.remove(process.pid)
            for connection in self._alive.pop(process).rescue():
                self._relays.add(relay := asyncio.create_task(ports.relay(connection)))
                relay.add_done_callback(self._relays.discard)

    def _spawn(self, seat: int, holder: Holder) -> Process:
        plan, engine, deposit = self._plan, self._engine, ports.Deposit()
        if self._announced:  # the others can answer, so it takes no connection until it can too
            plan = replace(plan, settings=replace(plan.settings, listen_before_ready=False))
        formatter = next((handler.formatter for handler in logging.root.handlers), None)
        with deposit.slot as slot:
            build = partial(Worker, plan, seat, len(engine.repository.sources), slot.fileno(), formatter)
            write = partial(self._log.write, seat)
            process = Process(
                f"worker {seat}", build, None, plan.hang_s, lambda _: None, write, [slot.fileno()]
            )
        desk = Desk(
            partial(self._changes.enlist, process.link),
            self._changes,
            self._decisions,
            self._census,
            self._sums,
            holder,
            Files(self._reader, holder),
        )
        process.link.serve(self._host, holder, Commons(engine, holder, self._sums, self._host), desk)
        self._alive[process] = deposit
        return process

    async def _start(self, seat: int, process: Process, holders: list[Holder]) -> float:
        """Returns the time at which it began to serve."""
        await process.link.call("start")
        if self._stopping.is_set():
            return math.inf
        process.limit_silence(self._plan.hang_s)
        self._census.serving.add(process.pid)
        log.info("worker %d is serving in process %d", seat, process.pid)
        if not self._announced and len(self._census.serving) == self._plan.workers:
            await process.link.call("announce")
            self._announced = True
            tune_process()
        await _release(holders[:-1])
        del holders[:-1]
        return monotonic()


async def _release(holders: list[Holder]) -> None:
    for holder in holders:
        await holder.release_all()
