"""The channel from a front to the replicas of one version."""

import asyncio
import logging
import random
import secrets
import zlib
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, aclosing, contextmanager, nullcontext, suppress
from time import monotonic
from typing import Any
from weakref import WeakValueDictionary

from tensorgate.config.specs import Spec
from tensorgate.core.metrics.stats import Stats
from tensorgate.core.scheduling.queue import Job, JobQueue
from tensorgate.core.scheduling.sequences import INQUIRY
from tensorgate.core.scheduling.settings import QueueLimits
from tensorgate.core.servable import SequenceStep
from tensorgate.errors import Aborted, NotFound, ProcessLost, Unavailable, brief
from tensorgate.isolation.channel import Channel
from tensorgate.isolation.remote import RemoteCall, Report
from tensorgate.scaling.ray.placement import USUAL_RETRIES, ApplicationStatus, is_stateful
from tensorgate.scaling.ray.router import Route, Router

log = logging.getLogger(__name__)

OUTAGE_PATIENCE_S = 60.0
"""Calls wait for a replica to start, but new ones are refused once there has been none for this long.
A version that has scaled to zero gets as long to start one before that count begins."""
SETTLING_ROUNDS = 3
"""Replicas are asked for their reports this often after a call, and then left in peace."""
_NO_TURN = nullcontext()


class RayChannel(Channel):
    """A channel to the Serve applications of one version, each through its router.

    A call whose replica is lost is sent again up to `retries` times. A stateful model has an application for
    each replica, and a sequence's id chooses one, the same in every front.
    """

    def __init__(self, spec: Spec, routers: Sequence[Router], stats: Stats) -> None:
        self.retries = USUAL_RETRIES
        self.running = 0
        """How many replicas take calls, or 0 while the version does not serve."""
        self._model = f"model {spec.name!r}"
        self._stateful = is_stateful(spec)
        self._chooses_ids = self._stateful and not spec.triton.sequences  # Triton leaves that to the client
        self._routers = routers
        self._stats = stats
        self._queue = JobQueue(spec.name, getattr(spec, "queue", QueueLimits()))
        self._turns: WeakValueDictionary[int | str, asyncio.Lock] = WeakValueDictionary()
        self._down_since: dict[int, float] = {}
        self._rounds_due = 1

    def observe(self, health: Sequence[ApplicationStatus]) -> None:
        """An application that has scaled to zero is complete, and is down only if a call cannot wake it."""
        down = {}
        for shard, (router, state) in enumerate(zip(self._routers, health, strict=True)):
            router.expected = state.running
            if not state.running:
                router.trouble = None
            since = router.wanted_since
            overdue = since is not None and monotonic() - since > OUTAGE_PATIENCE_S
            if not router.linked and (router.trouble or overdue or not (state.running or state.complete)):
                down[shard] = router.trouble or f"Ray Serve says: {state.message or 'nothing'}"
        was_broken, self.broken = self.broken, f"{self._model} has no running replica" if down else None
        if down and not was_broken:
            log.error("%s; %s", self.broken, next(iter(down.values())))
        self._down_since = {shard: self._down_since.get(shard, monotonic()) for shard in down}
        self._count(sum(router.linked for router in self._routers))

    async def reports(self, even_if_idle: bool) -> list[Report]:
        """From each replica. A count goes to the one front that asks next, so theirs add up."""
        busy = bool(even_if_idle or self._queue or self._rounds_due)
        self._rounds_due = max(0, self._rounds_due - 1)
        answers = await asyncio.gather(*(router.reports(busy) for router in self._routers))
        return [report for reports in answers for report in reports]

    def close(self) -> None:
        self._count(self.running)

    def _count(self, running: int) -> None:
        self.running = running if self._stats.available else 0
        with self._stats.lock:
            self._stats.gauges = self._stats.gauges | {"replicas": self.running}

    async def _call(self, method: str, arguments: tuple[Any, ...]) -> Any:
        request = _request_in(arguments)
        if (
            request
            and request.call.via == INQUIRY
            and not (request.call.sequence and request.call.sequence.id)
        ):
            for shard in range(1, len(self._routers)):  # it is about any sequence, so for every replica
                with suppress(NotFound):
                    await self._send(shard, None, method, arguments)
            return await self._send(0, None, method, arguments)
        shard, step = self._place(request)
        with self._admitted(request, shard):
            # Until the answer, or the steps that wait behind one could take all of their replica's room.
            async with self._turn(step):
                return await self._send(shard, step, method, arguments)

    async def _send(
        self, shard: int, step: SequenceStep | None, method: str, arguments: tuple[Any, ...]
    ) -> Any:
        retries, router = self.retries, self._routers[shard]
        while True:
            route = await router.acquire()
            try:
                return await route.link.call(method, *_stamped(arguments))
            except ProcessLost as error:
                retries = self._spend(retries, route, step, error)
            finally:
                router.release(route)

    async def _stream(
        self, method: str, arguments: tuple[Any, ...], feed: AsyncIterator[Any] | None
    ) -> AsyncGenerator[Any]:
        """It is retried only until its first item, and never if it has a feed."""
        shard, step = self._place(request := _request_in(arguments))
        retries, fed, router = 0 if feed else self.retries, [feed] if feed else [], self._routers[shard]
        with self._admitted(request, shard):
            while True:
                # Its answers may wait for later steps. It is sent before the next in turn gets to run.
                async with self._turn(step):
                    route = await router.acquire()
                try:
                    async with aclosing(route.link.stream(method, *_stamped(arguments), *fed)) as items:
                        async for item in items:
                            retries = 0
                            yield item
                    return
                except ProcessLost as error:
                    retries = self._spend(retries, route, step, error)
                finally:
                    router.release(route)

    def _place(self, request: RemoteCall | None) -> tuple[int, SequenceStep | None]:
        """The shard that a request is for, and the step that ties it to that one."""
        if not (request and self._stateful):
            return 0, None
        step = request.call.sequence
        while step and step.start and not step.id and self._chooses_ids:
            step.id = secrets.randbits(53)
        if step and step.id:
            return zlib.crc32(ascii(step.id).encode()) % len(self._routers), step
        # Any replica can refuse it, or run it as an iterative sequence of one request.
        return random.choice([shard for shard, each in enumerate(self._routers) if each.linked] or [0]), None

    def _turn(self, step: SequenceStep | None) -> AbstractAsyncContextManager[None]:
        """Without turns, a step could overtake one that had to wait for room."""
        return self._turns.setdefault(step.id, asyncio.Lock()) if step else _NO_TURN

    @contextmanager
    def _admitted(self, request: RemoteCall | None, shard: int) -> Iterator[None]:
        """The model's limits hold here too, for the calls that wait for room and those on their way."""
        since = self._down_since.get(shard)
        if since and (down_s := monotonic() - since) > OUTAGE_PATIENCE_S:
            raise Unavailable(f"{self._model} has had no running replica for {down_s:.0f} s")
        if request is None:
            yield
            return
        job = Job(None, request.call, size=request.call.task.size(request.content))
        with self._stats.lock:
            self._queue.add(job)
        try:
            yield
        finally:
            self._rounds_due = SETTLING_ROUNDS
            with self._stats.lock:
                self._queue.remove([job])

    def _spend(self, retries: int, route: Route, step: SequenceStep | None, error: ProcessLost) -> int:
        """The retries that are left after this one, or the error for a call that may or may not have run."""
        if not route.link.broken:  # the replica lives, and this is its answer about a runner of its own
            raise error
        if step:
            raise Aborted(
                f"sequence {brief(step.id)} was lost with the replica that held it; start a new one"
            ) from error
        if not retries:
            raise Unavailable(f"{self._model} lost the replica that had this call") from error
        with self._stats.lock:
            self._stats.counts["replica_retries", None] += 1
        return retries - 1


def _request_in(arguments: tuple[Any, ...]) -> RemoteCall | None:
    return arguments[0] if isinstance(arguments[0], RemoteCall) else None


def _stamped(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """With the time of this attempt, so that waiting for a turn or a retry does not put off a deadline."""
    request = _request_in(arguments)
    return (request._replace(sent=monotonic()),) if request else arguments
