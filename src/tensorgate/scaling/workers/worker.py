"""A worker process: a whole server, on the loop that also answers its parent and shows that it is alive."""

import asyncio
import logging
import os
from typing import Any

from tensorgate.core.metrics import tracing
from tensorgate.errors import ConfigError
from tensorgate.isolation.link import Link
from tensorgate.isolation.resident import Resident
from tensorgate.scaling.workers.decisions import Voice
from tensorgate.scaling.workers.member import Member, MemberEngine
from tensorgate.scaling.workers.plan import Plan
from tensorgate.scaling.workers.ports import deposit_listeners
from tensorgate.scaling.workers.sums import Reporter
from tensorgate.server.lifecycle import CLOSE_WAIT_S, Bound, serve_until
from tensorgate.server.tuning import tune_process


class Worker(Resident):
    def __init__(
        self,
        plan: Plan,
        seat: int,
        sources: int,
        deposit: int,
        formatter: logging.Formatter | None,
        link: Link,
    ) -> None:
        """`deposit` is an inherited descriptor. `formatter` shows `on_ready` the form of the log."""
        os.set_inheritable(deposit, False)
        logging.captureWarnings(True)
        logging.root.handlers[0].setFormatter(formatter)
        self._plan = plan
        self._deposit = deposit
        self._link = link
        self._loop = link.loop
        self._stop: asyncio.Future[None] = self._loop.create_future()
        self._ready: asyncio.Future[Bound] = self._loop.create_future()
        self._serving: asyncio.Task[None] | None = None
        try:
            self._engine = engine = MemberEngine(link, sources, **plan.options_of(seat))
        except ConfigError as error:
            raise ConfigError(f"in each of the {plan.workers} workers, {error}") from None
        self.member = Member(engine)
        self.voice = Voice(link, engine.rollouts)
        engine.rollouts = self.voice.forwarder
        self.reporter = Reporter(link, engine, os.getpid())

    async def start(self) -> None:
        """Returns once it is serving, or has been stopped."""
        self._serving = asyncio.create_task(self._serve())
        either: list[asyncio.Future[Any]] = [self._ready, self._serving]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if self._serving.done():
            self._serving.result()

    async def announce(self) -> None:
        self._plan.on_ready(self._engine, self._ready.result())

    def close(self) -> None:
        asyncio.run_coroutine_threadsafe(self._drain(), self._loop).result()
        self._engine.close(CLOSE_WAIT_S)

    async def _serve(self) -> None:
        chores = [
            asyncio.create_task(each) for each in (self.reporter.keep_reporting(), self.voice.keep_speaking())
        ]
        try:
            with tracing.from_environment() as self._engine.observer:
                await serve_until(self._engine, self._plan.settings, self._on_ready, self._stop, shared=True)
        finally:
            for chore in chores:
                chore.cancel()

    def _on_ready(self, bound: Bound) -> None:
        deposit_listeners(self._deposit, [*bound.http, *bound.grpc])
        tune_process()
        self._ready.set_result(bound)

    async def _drain(self) -> None:
        self._stop.set_result(None)
        if self._serving:
            await asyncio.wait([self._serving])
